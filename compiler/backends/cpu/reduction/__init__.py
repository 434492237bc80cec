"""Reductions on the host."""
