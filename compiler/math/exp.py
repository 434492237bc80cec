"""The exponentials. Each writes x = n ln 2 + r, with |r| <= ln 2 / 2, and scales e^r by 2^n."""

import math

from compiler.dtypes import DType
from compiler.ir.machine import fma, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value
from compiler.math.coefficients.exp import EXP, EXPM1, LN2
from compiler.math.floats import (
    Whole,
    at_least,
    at_most,
    bits_of,
    nearest_whole,
    power_of_two,
    scale,
)
from compiler.math.polynomial import horner, polynomial
from compiler.math.wide import Wide, fast_two_sum


def count_doublings(x: Value, offset: int) -> Whole:
    """The n of x = n ln 2 + r, with `offset` added to its bits."""
    return nearest_whole(x, 1 / math.log(2), offset)


def remainder(x: Value, n: Whole) -> Value:
    """The r of x = n ln 2 + r, rounded once."""
    head, tail = LN2[x.dtype]
    return fma(n.value, -tail, fma(n.value, -head, x))


def saturation(dtype: DType) -> float:
    """A size of x at which e^x has long overflowed or underflowed, but that `scale` can take."""
    return 1.35 * dtype.exponent_bias


def _saturated(x: Value) -> Value:
    return at_least(at_most(x, saturation(x.dtype)), -saturation(x.dtype))


def _exp_unclamped(x: Value) -> Value:
    n = count_doublings(x, 2 * x.dtype.exponent_bias)
    r = remainder(x, n)
    return scale(horner(r, [1, 1, polynomial(r, EXP[x.dtype])]), n.bits)


@primitive("stablehlo.exponential")
def exp(x: Value) -> Value:
    """A minimax polynomial in r, with no branch. Within 1 ulp for every x."""
    return _exp_unclamped(_saturated(x))


@primitive(lambda x: exp(x * math.log(2)))
def exp2(x: Value) -> Value:
    """e^(f ln 2) 2^n, where x = n + f, so that a whole x gives an exact result. Within 1.3 ulp."""
    bias, (head, tail) = x.dtype.exponent_bias, LN2[x.dtype]
    x = at_least(at_most(x, 1.5 * bias), -1.5 * bias)
    n = nearest_whole(x, 1, 2 * bias)
    r = fma(x - n.value, head, (x - n.value) * tail)
    return scale(horner(r, [1, 1, polynomial(r, EXP[x.dtype])]), n.bits)


def exp_decay(x: Value) -> Value:
    """exp(-|x|), which needs one clamp less."""
    return _exp_unclamped(at_least(-abs(x), -saturation(x.dtype)))


def exp_weight(x: Value, halvings: Value) -> Value:
    """exp(x) / 2^halvings within 1 ulp, for x <= 0. What would be nearly subnormal is 0."""
    dtype = x.dtype
    shifter = (1.5 / dtype.epsilon + dtype.exponent_bias) - halvings
    shifted = fma(x, 1 / math.log(2), shifter)
    n = Whole(shifted - shifter, bits_of(shifted))
    r = remainder(x, n)
    power = horner(r, [1, 1, polynomial(r, EXP[dtype])]) * power_of_two(n.bits, dtype)
    return select(x < (halvings + (2 - dtype.exponent_bias)) * math.log(2), 0, power)


def gaussian(x: Value, factor: Value) -> Value:
    """factor * e^(-x^2 / 2) within 1.3 ulp, for x^2 / 2 up to `saturation`. x^2 is not rounded."""
    dtype = x.dtype
    n = nearest_whole(x * x, -0.5 / math.log(2), 2 * dtype.exponent_bias)
    head, tail = LN2[dtype]
    r = fma(n.value, -tail, fma(x * -0.5, x, n.value * -head))
    return scale(fma(factor, fma(r * r, polynomial(r, EXP[dtype]), r), factor), n.bits)


def exp_remainder(x: Wide, n: Whole) -> Wide:
    """e^r within 0.3 ulp, as 1 + r and the rest. x.lo may be a few last places of x.hi."""
    dtype = x.hi.dtype
    head, tail = LN2[dtype]
    r = Wide(fma(n.value, -head, x.hi), fma(n.value, -tail, x.lo))
    near = r.rounded()
    linear = fast_two_sum(1, r.hi)
    return Wide(linear.hi, fma(near * near, polynomial(near, EXP[dtype]), r.lo + linear.lo))


def exp_unscaled(x: Wide) -> tuple[Wide, Whole]:
    """e^r, and n with its bits ready for `scale`. Past `saturation` x.lo may even be NaN."""
    dtype = x.hi.dtype
    x = Wide(_saturated(x.hi), select(abs(x.hi) < saturation(dtype), x.lo, 0))
    n = count_doublings(x.hi, 2 * dtype.exponent_bias)
    return exp_remainder(x, n), n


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
