"""Compiling a function's loops and branches from its source, as a trace could only unroll them."""
