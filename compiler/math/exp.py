"""The exponentials. Each writes x = n ln 2 + r, with |r| <= ln 2 / 2, and scales e^r by 2^n."""

import math

from compiler.ir.machine import fma, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value
from compiler.math.coefficients.exp import EXP, EXPM1, LN2
from compiler.math.floats import Whole, at_least, at_most, nearest_whole, power_of_two, scale
from compiler.math.polynomial import horner, polynomial
from compiler.math.wide import Wide, fast_two_sum

# Times the exponent bias: far past overflow and underflow, and still in the range of `scale`.
_SATURATION = 1.35


def count_doublings(x: Value, offset: int) -> Whole:
    """n, with `offset` added to its bits."""
    return nearest_whole(x, 1 / math.log(2), offset)


def remainder(x: Value, n: Whole) -> Value:
    """r, rounded once."""
    head, tail = LN2[x.dtype]
    return fma(n.value, -tail, fma(n.value, -head, x))


def _saturated(x: Value) -> Value:
    limit = _SATURATION * x.dtype.exponent_bias
    return at_least(at_most(x, limit), -limit)


@primitive("stablehlo.exponential")
def exp(x: Value) -> Value:
    """A minimax polynomial in r, with no branch. Within 1.1 ulp for every x."""
    x = _saturated(x)
    n = count_doublings(x, 2 * x.dtype.exponent_bias)
    r = remainder(x, n)
    return scale(horner(r, [1, 1, polynomial(r, EXP[x.dtype])]), n.bits)


def exp_unscaled(x: Wide) -> tuple[Wide, Whole]:
    """e^r within 0.3 ulp, as 1 + r and the rest, and n with its bits ready for `scale`.

    hi may be anything, and lo a few of its last places. Far past overflow or underflow hi is
    clamped and lo ignored, even if it is NaN.
    """
    dtype = x.hi.dtype
    hi = _saturated(x.hi)
    lo = select(abs(x.hi) < _SATURATION * dtype.exponent_bias, x.lo, 0)
    n = count_doublings(hi, 2 * dtype.exponent_bias)
    head, tail = LN2[dtype]
    r = Wide(fma(n.value, -head, hi), fma(n.value, -tail, lo))
    near = r.rounded()
    linear = fast_two_sum(1, r.hi)
    rest = fma(near * near, polynomial(near, EXP[dtype]), r.lo + linear.lo)
    return Wide(linear.hi, rest), n


def exp_wide(x: Wide, factor: Value | None = None) -> Value:
    """factor * e^x within 0.9 ulp. For a factor within 2^±60, only the result can overflow."""
    power, n = exp_unscaled(x)
    mantissa = power.rounded() if factor is None else fma(factor, power.hi, factor * power.lo)
    return scale(mantissa, n.bits)


def half_expm1_terms(x: Value) -> tuple[Value, Value, Value]:
    """a, b and c with (e^x - 1) / 2 = a * b + c, where c is the large part, and mostly exact.

    Halved, because 2^n itself overflows just before e^x does.
    """
    dtype = x.dtype
    lowest, highest = -(dtype.fraction_bits + 4), dtype.exponent_bias + 1.25
    x = at_least(at_most(x, highest * math.log(2)), lowest * math.log(2))
    n = count_doublings(x, dtype.exponent_bias - 1)
    head, tail = LN2[dtype]
    r = Wide(fma(n.value, -head, x), n.value * -tail)
    near = r.rounded()
    rest = fma(near * near, polynomial(near, EXPM1[dtype]), r.lo)
    half_power = power_of_two(n.bits, dtype)
    return half_power, rest, fma(half_power, r.hi, half_power - 0.5)


@primitive("stablehlo.exponential_minus_one")
def expm1(x: Value) -> Value:
    """(2^n - 1 + 2^n r) + 2^n (e^r - 1 - r), with r in two words. Within 1.4 ulp for every x."""
    half = fma(*half_expm1_terms(x))
    return select(abs(x) < x.dtype.epsilon / 4, x, half + half)
