"""Loops and branches that stay in the graph: their bodies, and the state that they carry."""
