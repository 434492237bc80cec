"""ATen's ops, written in the expression language. `rules.py` says how they are used.

A loop over axes runs over `list(range(...))` or `list(enumerate(...))`. A loop over a list is
always unrolled, so its variable is a plain number and its tensors may change shape.
"""

from kernelmill.pytorch.library import (  # noqa: F401 (each fills the table)
    attention,
    convolution,
    elementwise,
    fourier,
    indexing,
    layers,
    linear_algebra,
    making,
    moving,
    normalisation,
    ordering,
    pooling,
    products,
    reductions,
    resizing,
    selecting,
)
