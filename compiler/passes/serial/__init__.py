"""From `hlo` to a serial nest: a kernel that holds a whole loop, and writes in place."""
