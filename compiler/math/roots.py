"""Roots whose last step corrects by an exact residual, so that a representable result is exact."""

import math

from compiler.ir.machine import copysign, eq, fma, is_finite, select, sqrt
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, const
from compiler.math.complex.parts import dot, is_infinite, shared_exponent, two_to
from compiler.math.exp import exp
from compiler.math.log import log
from compiler.math.wide import two_product


@primitive("stablehlo.cbrt")
def cbrt(x: Value) -> Value:
    """One step of Newton's method from exp(log |x| / 3). Within 0.51 ulp."""
    # Scaled by a cube, so that the residual neither overflows nor underflows.
    is_small = abs(x) < 1
    size = abs(x) * select(is_small, const(2.0**96, x.dtype), 2.0**-48)
    guess = exp(log(size) * (1 / 3))
    square = two_product(guess, guess)
    excess = fma(square.lo, guess, fma(square.hi, guess, -size))
    root = (guess - excess / (3 * square.hi)) * select(is_small, const(2.0**-32, x.dtype), 2.0**16)
    return select(is_finite(x) & ~eq(x, 0), copysign(root, x), x)


@primitive()
def hypot(x: Value, y: Value) -> Value:
    """sqrt(x^2 + y^2), from sides scaled near 1. Within 0.51 ulp, unless it is subnormal."""
    exponent = shared_exponent(x, y)
    a, b = x * two_to(-exponent), y * two_to(-exponent)
    squares = dot(a, a, b, b)
    guess = sqrt(squares.hi)
    length = guess + (fma(-guess, guess, squares.hi) + squares.lo) / (guess + guess)
    return select(is_infinite(x, y), math.inf, select(eq(guess, 0), 0, length * two_to(exponent)))
