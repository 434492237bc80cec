"""Reading an ONNX file into a `graph.Graph` and weights, which happens once for each model."""
