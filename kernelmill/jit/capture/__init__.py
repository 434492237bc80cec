"""What a function reads and assigns besides its arguments: globals, closures and objects."""
