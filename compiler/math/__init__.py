"""Every function that is not a machine instruction, written from IEEE-exact steps."""
