"""The text that a trace becomes: its lines, their names, and the numbers in them."""
