"""Elementwise nests on the host."""
