"""The Hurwitz zeta function and the polygamma functions, both sums of (q + k)^-(n + 1).

Both formats are summed in float64: float32 in plain steps, float64 with its powers in two words.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from compiler.dtypes import FLOAT32, FLOAT64, DType
from compiler.ir.control import cond, repeat
from compiler.ir.machine import convert, eq, floor, fma, is_finite, is_inf, lookup, rint, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, const
from compiler.math.coefficients.zeta import BERNOULLI, START_SLOPE
from compiler.math.exp import exp, exp_wide
from compiler.math.floats import at_most, nearest_whole
from compiler.math.gamma import digamma, stirling_remainder
from compiler.math.log import log, log_wide
from compiler.math.wide import Wide, fast_two_sum, plus, times, two_sum

# By then the Euler-Maclaurin formula applies, or the terms have shrunk past mattering.
_MOST_TERMS = 48
# From this order up every power is 0, 1 or infinite, and products with it stay finite.
_HIGHEST_ORDER = 2.0**64
_FACTORIALS = [float(math.factorial(n)) for n in range(16)]


class _Series(NamedTuple):
    """The sum over k >= 0 of weight * power(q + k) / (q + k), for power(a) = c a^-n."""

    n: Value
    weight: Value
    power: Callable[[Wide], Value]
    precision: DType


def _powers(n: Value, log_factor: Wide | None, precision: DType) -> Callable[[Wide], Value]:
    """a -> factor * a^-n, as one exponential, since either part alone may be out of range."""

    def plain(a: Wide) -> Value:
        return exp(fma(-n, log(a.hi), log_factor.hi) if log_factor else -n * log(a.hi))

    def wide(a: Wide) -> Value:
        logarithm = log_wide(a.hi)
        exponent = times(fast_two_sum(logarithm.hi, logarithm.lo + a.lo / a.hi), -n)
        if log_factor:
            exponent = two_sum(*plus(exponent, log_factor))
        return exp_wide(exponent)

    return plain if precision is FLOAT32 else wide


def _sum_from(base: Value, offset: Value, series: _Series) -> Value:
    """The series at q = base + offset > 0: term by term until the rest is negligible or the
    Euler-Maclaurin formula gives it.
    """
    n, weight, power, precision = series
    bernoulli = BERNOULLI[precision]
    start = START_SLOPE[precision] * (n + len(bernoulli))

    def step(trip: Value, a: Value, _: Value, term: Value, total: Value) -> list[Value]:
        following = two_sum(base, offset + convert(trip, FLOAT64))
        raised = power(following)
        return [following.hi, raised, raised * (weight / following.hi), total + term]

    def going(a: Value, _: Value, term: Value, total: Value) -> Value:
        matters = term * fma(a, 1 / n, 1) > total * (precision.epsilon / 8)
        return eq(a, 0) | ((a < start) & matters)

    a, raised, term, total = repeat(_MOST_TERMS, [const(0, FLOAT64)] * 4, step, going)

    inverse = 1 / a
    correction = const(bernoulli[-1], FLOAT64)
    for j in reversed(range(1, len(bernoulli))):
        middle = (n + (2 * j + 0.5)) * inverse
        growth = fma(middle, middle, -0.25 * (inverse * inverse))
        correction = fma(correction, growth, bernoulli[j - 1])
    rest = fma(raised, weight / n, term * fma(correction, (n + 1) * inverse, 0.5))
    return total + select(a >= start, rest, term)


def _sum(q: Value, series: _Series, odd_power: Value) -> Value:
    """The series for any q but a pole; below zero its power n + 1 must be whole.

    There it is the two sums that run outwards from r = q - rint(q), less the terms left of q.
    """
    negative = q < 0
    r = q - rint(q)
    cancels = negative & odd_power & eq(abs(r), 0.5)
    mirrored = negative & odd_power & (r < 0)

    def step(_: Value, part: Value, total: Value) -> list[Value]:
        nearest, opposite = eq(part, 0), eq(part, 1)
        base = select(nearest, select(negative, abs(r), q), select(opposite, -abs(r), -q))
        value = _sum_from(base, at_most(part, 1), series)
        subtracts = (nearest & mirrored) | (opposite & (odd_power ^ mirrored))
        subtracts |= (part > 1) & ~odd_power
        # The first sum is the largest, so its infinity stands.
        skips = is_inf(total) | (cancels & (part < 2))
        return [part + 1, select(skips, total, total + select(subtracts, -value, value))]

    start = [const(0, FLOAT64)] * 2
    _, total = repeat(3, start, step, lambda part, _: negative | eq(part, 0))
    return select(eq(q, math.inf), 0, total)


def _is_whole(x: Value) -> Value:
    return eq(x, floor(x))


@primitive("chlo.zeta")
def zeta(x: Value, q: Value) -> Value:
    """At most 48 terms and an Euler-Maclaurin tail, three times over for q < 0.

    For q > 0, within 1 ulp in float32 and 8 in float64.
    """
    n = at_most(convert(x, FLOAT64) - 1, _HIGHEST_ORDER)
    series = _Series(n, const(1, FLOAT64), _powers(n, None, x.dtype), x.dtype)
    even = _is_whole(x * 0.5)
    value = convert(_sum(convert(q, FLOAT64), series, ~even), x.dtype)

    pole = (q <= 0) & _is_whole(q)
    defined = (q > 0) | ((q <= 0) & _is_whole(x) & (~pole | (even & is_finite(x))))
    value = select((x > 1) & defined, select(pole, math.inf, value), math.nan)
    return select(eq(x, 1) & eq(q, q), math.inf, value)


def _log_gamma_of_whole(n: Value) -> Wide:
    """log (n - 1)!, for whole n >= 1."""
    tabled = n <= len(_FACTORIALS)
    factorial = lookup(_FACTORIALS, FLOAT64, nearest_whole(n, 1, -1).bits)
    logarithm = log_wide(select(tabled, factorial, n))
    less_one = fast_two_sum(logarithm.hi, -1)
    product = times(Wide(less_one.hi, less_one.lo + logarithm.lo), n - 0.5)
    stirling = fast_two_sum(product.hi, product.lo + stirling_remainder(n))
    return Wide(*(select(tabled, *words) for words in zip(logarithm, stirling, strict=True)))


@primitive("chlo.polygamma")
def polygamma(n: Value, x: Value) -> Value:
    """(-1)^(n + 1) n! zeta(n + 1, x), with the factorial inside each power.

    For x > 0 and n <= 15, within 2 ulps in float32 and 8 in float64.
    """
    order, q = convert(n, FLOAT64), convert(x, FLOAT64)
    capped = at_most(order, _HIGHEST_ORDER)
    series = _Series(capped, capped, _powers(capped, _log_gamma_of_whole(capped), x.dtype), x.dtype)
    even = _is_whole(n * 0.5)
    value = _sum(q, series, even)
    # Past the cap the result is (n / (e x))^n, near enough.
    value = select((order > _HIGHEST_ORDER) & (q > 0) & (q < order / math.e), math.inf, value)
    value = convert(select(even, -value, value), x.dtype)

    pole = (x <= 0) & _is_whole(x)
    value = select(pole, select(even, math.nan, const(math.inf, x.dtype)), value)
    valid = (n > 0) & _is_whole(n) & is_finite(n) & eq(x, x)
    return cond(eq(n, 0), digamma(x), select(valid, value, math.nan))
