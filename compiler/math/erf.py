"""The error function, its complement, and their inverses."""

import math

from compiler.ir.control import cond
from compiler.ir.machine import copysign, eq, fma, select, sqrt
from compiler.ir.primitive import primitive
from compiler.ir.value import Value
from compiler.math.coefficients.erf import (
    ERF_SERIES,
    ERFC_ROOT,
    INVERSE,
    INVERSE_CENTRE,
    INVERSE_LIMIT,
    INVERSE_TAIL,
    PIECES_START,
    SATURATION,
    SCALED_ERFC,
    SERIES_LIMIT,
)
from compiler.math.exp import exp_wide
from compiler.math.floats import at_most
from compiler.math.log import log
from compiler.math.piecewise import piecewise
from compiler.math.polynomial import polynomial
from compiler.math.wide import two_product

# erfc is zero from here on, in both formats.
_ERFC_UNDERFLOW = 28


@primitive("chlo.erf")
def erf(x: Value) -> Value:
    """x + x P(x^2) below 9/8, and 1 - Q(|x|)^4 above. Within 1.4 ulp for every x.

    Q fits the fourth root of erfc, which is far nearer a polynomial than erfc and needs no exp.
    """
    dtype = x.dtype
    near_zero = fma(x, polynomial(x * x, ERF_SERIES[dtype]), x)
    root = polynomial(at_most(abs(x), SATURATION[dtype]) - SERIES_LIMIT[dtype], ERFC_ROOT[dtype])
    square = root * root
    return select(abs(x) < SERIES_LIMIT[dtype], near_zero, copysign(fma(-square, square, 1), x))


@primitive("chlo.erfc")
def erfc(x: Value) -> Value:
    """A piecewise polynomial times e^(-x^2), with x^2 in two words. Within 2.5 ulps for every x."""
    size = at_most(abs(x), _ERFC_UNDERFLOW)
    scaled = piecewise(size, SCALED_ERFC[x.dtype], PIECES_START[x.dtype])
    tail = exp_wide(two_product(-size, size), scaled)
    return select(x < 0, 2 - tail, tail)


def _scaled_inverse(factor: float, scaled_x: Value, gap: Value) -> Value:
    """factor * erfinv x, from factor * x and gap = 1 - x^2.

    As in Giles's method, it is x times a polynomial in w = -log(gap), or in the tails a function
    of sqrt(w). The tails reach the smallest subnormal gap.
    """
    dtype = gap.dtype
    w = -log(gap)
    central = scaled_x * polynomial(w - INVERSE_CENTRE[dtype], INVERSE[dtype])
    tail = select(eq(gap, 0), math.inf, piecewise(sqrt(w), INVERSE_TAIL[dtype]) * factor)
    return cond(w > INVERSE_LIMIT[dtype], copysign(tail, scaled_x), central)


@primitive("chlo.erf_inv")
def erfinv(x: Value) -> Value:
    """Within 3 ulps on [-1, 1]."""
    return _scaled_inverse(1, x, fma(-x, x, 1))


@primitive(lambda p: math.sqrt(2) * erfinv(2 * p - 1))
def ndtri(p: Value) -> Value:
    """sqrt(2) erfinv(x), with 1 - x^2 = 4 p (1 - p) taken from p. Within 4 ulps on [0, 1]."""
    root = math.sqrt(2)
    return _scaled_inverse(root, fma(p, 2 * root, -root), fma(-4 * p, p, 4 * p))
