"""The expression language: a formula in Python's syntax, to a graph of ops."""
