"""Reading a command's words as a program, its inputs and their types."""
