"""The routes, one module to a subject."""
