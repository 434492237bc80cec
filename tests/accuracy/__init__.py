"""Measured errors: `python -m tests.accuracy --help`."""
