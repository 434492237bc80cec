"""The passes that simplify loops and branches, and choose how each one runs."""
