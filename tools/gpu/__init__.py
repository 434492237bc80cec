"""Tools for a GPU machine that has no network, and that is at hand for a few minutes only."""
