"""ATen's ops, written in the expression language. `rules.py` says how they are used."""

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
