"""What each op should give, worked out with Python integers, NumPy, SciPy and mpmath.

Nothing here imports the compiler. Importing this package fills `REFERENCES`.
"""

from tests.reference import (
    complex_functions,
    elementary,
    exact,
    formulas,
    fourier,
    linear_algebra,
    movement,
    ordering,
    special,
    structured,
)
from tests.reference.registry import REFERENCES, STRUCTURED

__all__ = [
    "REFERENCES",
    "STRUCTURED",
    "complex_functions",
    "elementary",
    "exact",
    "formulas",
    "fourier",
    "linear_algebra",
    "movement",
    "ordering",
    "special",
    "structured",
]
