"""The modified Bessel functions of the first kind, scaled by e^-|x|."""

import functools
import math
import operator
from collections.abc import Sequence

from compiler.ir.control import cond
from compiler.ir.machine import copysign, select, sqrt
from compiler.ir.primitive import primitive
from compiler.ir.value import Value
from compiler.math.coefficients.bessel import (
    ASYMPTOTIC_START,
    I0E,
    I0E_ASYMPTOTIC,
    I1E,
    I1E_ASYMPTOTIC,
    PIECES_START,
)
from compiler.math.exp import exp
from compiler.math.piecewise import piecewise
from compiler.math.polynomial import polynomial

_MIDPOINTS = 25


def _is_far(size: Value) -> Value:
    # The test is on the sum that picks the piece, which can round up out of the table.
    start = PIECES_START[size.dtype]
    return size + start >= ASYMPTOTIC_START[size.dtype] + start


def _asymptotic(size: Value, coefficients: Sequence[float]) -> Value:
    return polynomial(1 / size, coefficients) / sqrt(size)


def _i0e_formula(x: Value) -> Value:
    """CHLO has no i0e. It is the mean of e^(-2 |x| sin^2 t), on which the midpoint rule is exact
    to rounding until the asymptotic form takes over.
    """
    size = abs(x)
    angles = [(i + 0.5) * math.pi / (2 * _MIDPOINTS) for i in range(_MIDPOINTS)]
    samples = [exp(size * (-2 * math.sin(angle) ** 2)) for angle in angles]
    mean = functools.reduce(operator.add, samples) / _MIDPOINTS
    return select(_is_far(size), _asymptotic(size, I0E_ASYMPTOTIC[x.dtype]), mean)


@primitive(_i0e_formula)
def bessel_i0e(x: Value) -> Value:
    """A piecewise polynomial below 30, and P(1 / x) / sqrt(x) above. Within 3 ulps for every x."""
    size, dtype = abs(x), x.dtype
    near = piecewise(size, I0E[dtype], PIECES_START[dtype])
    return cond(_is_far(size), _asymptotic(size, I0E_ASYMPTOTIC[dtype]), near)


@primitive("chlo.bessel_i1e")
def bessel_i1e(x: Value) -> Value:
    """As `bessel_i0e`, with the pieces fitted to i1e(x) / x. Within 3 ulps for every x."""
    size, dtype = abs(x), x.dtype
    near = x * piecewise(size, I1E[dtype], PIECES_START[dtype])
    return cond(_is_far(size), copysign(_asymptotic(size, I1E_ASYMPTOTIC[dtype]), x), near)
