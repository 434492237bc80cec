"""The one node type that every stage shares, and the tools that work on it."""
