"""ONNX models.

`importer.py` reads a file once, with the modules in `reading/`, and leaves the plain data of
`graph.py`. For each plan, `tracing.py` then maps that onto our ops with the functions in `ops/`.
"""
