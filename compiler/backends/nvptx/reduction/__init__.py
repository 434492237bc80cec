"""Reductions on the GPU."""
