"""Rewrites of matrix products and convolutions, and of the quantised ops around them."""
