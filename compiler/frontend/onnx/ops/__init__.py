"""ONNX's ops as compositions of ours, a file for each family. Importing them fills the table."""

from compiler.frontend.onnx.ops import (
    activations,  # noqa: F401
    attention,  # noqa: F401
    control,  # noqa: F401
    detection,  # noqa: F401
    elementwise,  # noqa: F401
    fourier,  # noqa: F401
    indexing,  # noqa: F401
    making,  # noqa: F401
    moving,  # noqa: F401
    normalisation,  # noqa: F401
    pooling,  # noqa: F401
    products,  # noqa: F401
    qlinear,  # noqa: F401
    quantisation,  # noqa: F401
    random,  # noqa: F401
    recurrent,  # noqa: F401
    reductions,  # noqa: F401
    resizing,  # noqa: F401
    rotary,  # noqa: F401
    sampling,  # noqa: F401
    sequences,  # noqa: F401
)
from compiler.frontend.onnx.ops.extensions import attention as fused_attention  # noqa: F401
from compiler.frontend.onnx.ops.extensions import packed_weights as codes  # noqa: F401
from compiler.frontend.onnx.ops.extensions import products as fused  # noqa: F401
from compiler.frontend.onnx.ops.table import EXTENSION_OPS, FIRST_OPSET, LAST_OPSET, ONNX_OPS

__all__ = ["EXTENSION_OPS", "FIRST_OPSET", "LAST_OPSET", "ONNX_OPS"]
