"""Attention on the host."""
