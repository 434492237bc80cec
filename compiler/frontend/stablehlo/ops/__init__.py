"""One function for each op, in a file for each family. Importing this fills the table."""

from compiler.frontend.stablehlo.ops import (  # noqa: F401
    control,
    elementwise,
    fourier,
    indexing,
    linear_algebra,
    moving,
    products,
    random,
    reductions,
    sorting,
    windows,
)
