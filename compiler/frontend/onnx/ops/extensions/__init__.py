"""The ops that ONNX Runtime adds to ONNX, which it calls contrib ops.

Its optimiser and its model builders write them. Most are several standard ops fused into one node,
so we write them out and let our own passes fuse them again. An extension that is a variant of a
standard op stands beside that op instead.
"""

from compiler.frontend.onnx.ops.extensions import (  # noqa: F401
    activations,
    attention,
    normalisation,
    packed_weights,
    products,
)
