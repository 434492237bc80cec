"""`jit`: a NumPy function, traced into the expression language and run by a client or an engine."""
