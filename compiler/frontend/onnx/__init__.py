"""ONNX models. `importer` reads a file once, and `tracing` maps it onto our ops for each plan."""
