"""Models: reading their files, their signatures, and those that are loaded into an engine."""
