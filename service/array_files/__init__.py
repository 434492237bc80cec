"""Readers of the files that people keep arrays in. They know nothing of commands or requests."""
