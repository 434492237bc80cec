"""The hyperbolic functions and their inverses."""

import math

from compiler.ir.machine import bitcast, copysign, eq, fma, maximum, select, sqrt
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, to_bits
from compiler.math.coefficients.exp import COSH, EXP, SINH, TANH, TANH_SERIES_LIMIT
from compiler.math.exp import count_doublings, remainder
from compiler.math.floats import at_most, power_of_two
from compiler.math.log import log1p_finite
from compiler.math.polynomial import polynomial


def _half_sinh_cosh(size: Value) -> tuple[Value, Value]:
    """The addition formulas for n ln 2 + r, with no division. Halved, so that 2^n stays finite."""
    dtype = size.dtype
    size = at_most(size, (dtype.exponent_bias + 2.25) * math.log(2))
    n = count_doublings(size, dtype.exponent_bias - 2)
    r = remainder(size, n)
    square = r * r
    sinh_r = fma(r * square, polynomial(square, SINH[dtype]), r)
    cosh_r_less_one = square * polynomial(square, COSH[dtype])

    rising = power_of_two(n.bits, dtype)
    falling_bits = 2 * to_bits(0.25, dtype) - bitcast(rising, dtype.signed)
    falling = bitcast(maximum(falling_bits, 0), dtype)
    odd, even = rising - falling, rising + falling
    return (
        odd + fma(even, sinh_r, odd * cosh_r_less_one),
        even + fma(odd, sinh_r, even * cosh_r_less_one),
    )


@primitive("chlo.sinh")
def sinh(x: Value) -> Value:
    """Within 2.2 ulp for every x."""
    half = _half_sinh_cosh(abs(x))[0]
    return select(abs(x) < x.dtype.epsilon, x, copysign(half + half, x))


@primitive("chlo.cosh")
def cosh(x: Value) -> Value:
    """Within 2.2 ulp for every x."""
    half = _half_sinh_cosh(abs(x))[1]
    return half + half


@primitive("stablehlo.tanh")
def tanh(x: Value) -> Value:
    """An odd polynomial near 0, else 1 - 2 / (e^2x + 1), which cannot pass 1. Within 1.4 ulp."""
    dtype, size = x.dtype, abs(x)
    near_zero = fma(size * (x * x), polynomial(x * x, TANH[dtype]), size)

    # The sum is 2^n (e^r - 1) + (2^n + 1), so that e^r itself is never rounded.
    doubled = at_most(size + size, dtype.fraction_bits)
    n = count_doublings(doubled, dtype.exponent_bias - 1)
    r = fma(n.value, -math.log(2), doubled)
    half_power = power_of_two(n.bits, dtype)
    half_sum = fma(half_power, fma(r * r, polynomial(r, EXP[dtype]), r), half_power + 0.5)
    near_one = 1 - 1 / half_sum
    # Choosing by the quotient spares a GPU from saving the choice across its division.
    return copysign(select(near_one < math.tanh(TANH_SERIES_LIMIT[dtype]), near_zero, near_one), x)


def _is_large(x: Value) -> Value:
    """Whether asinh x and acosh x are log 2x to the last place; x^2 may overflow."""
    return x > 2 / x.dtype.epsilon


@primitive("chlo.asinh")
def asinh(x: Value) -> Value:
    """log1p(x + x^2 / (1 + sqrt(1 + x^2))). Within 2.2 ulp."""
    size = abs(x)
    excess = fma(size, size / (1 + sqrt(fma(x, x, 1))), size)
    finite = log1p_finite(select(_is_large(size), size, excess), _is_large(size))
    return select(size < math.inf, copysign(finite, x), x)


@primitive("chlo.acosh")
def acosh(x: Value) -> Value:
    """log1p(t + sqrt(2 t + t^2)), for t = x - 1. Within 2.4 ulp."""
    t = x - 1
    finite = log1p_finite(select(_is_large(x), x, t + sqrt(fma(t, t, t + t))), _is_large(x))
    return select(x < 1, math.nan, select(x < math.inf, finite, x))


@primitive("chlo.atanh")
def atanh(x: Value) -> Value:
    """log1p(2 x + 2 x^2 / (1 - x)) / 2. Within 2.2 ulp."""
    size = abs(x)
    inside = log1p_finite(fma(size + size, size / (1 - size), size + size)) * 0.5
    outside = select(eq(size, 1), size * math.inf, math.nan)
    return copysign(select(size < 1, inside, outside), x)
