"""A program as a C library for any size, with no Python and no service."""
