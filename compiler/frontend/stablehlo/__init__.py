"""StableHLO and CHLO modules, as JAX, TensorFlow and our own `hlo` stage write them.

`importer.py` reads a file once, and leaves the plain data of `module.py`. For each plan,
`tracing.py` then maps that onto our ops with the functions in `ops/`.
"""
