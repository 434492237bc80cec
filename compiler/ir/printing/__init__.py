"""Each stage as text, and sizes as code."""
