"""ONNX's ops as compositions of ours, a file for each family. Importing them fills the table."""

from compiler.frontend.onnx.ops import (  # noqa: F401
    activations,
    attention,
    control,
    detection,
    elementwise,
    extensions,
    fourier,
    indexing,
    making,
    moving,
    normalisation,
    pooling,
    products,
    qlinear,
    quantisation,
    random,
    recurrent,
    reductions,
    resizing,
    rotary,
    sampling,
    sequences,
)
from compiler.frontend.onnx.ops.table import EXTENSION_OPS, FIRST_OPSET, LAST_OPSET, ONNX_OPS

__all__ = ["EXTENSION_OPS", "FIRST_OPSET", "LAST_OPSET", "ONNX_OPS"]
