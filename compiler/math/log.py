"""The logarithms. Each writes its argument as m * 2^e, with m near 1, and adds e ln 2 to log m."""

import math
from decimal import Decimal

from compiler.dtypes import FLOAT32
from compiler.ir.control import cond, cond_each
from compiler.ir.machine import bitcast, copysign, eq, fma, lookup, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, const, to_bits
from compiler.math.coefficients.exp import LN2
from compiler.math.coefficients.log import (
    ATANH,
    LOG1P,
    LOG_CUBIC,
    LOG_HEADS,
    LOG_TAILS,
    RECIPROCALS,
    TABLE_START,
)
from compiler.math.floats import bits_of, is_positive_normal, split_exponent
from compiler.math.polynomial import polynomial
from compiler.math.wide import Wide, fast_fma, fast_two_sum, times_wide, two_product

# With 3/4 <= m < 3/2, log1p finds m - 1 from its argument without rounding.
_START = 0.75


def _combine(f: Value, exponent: Value) -> Value:
    """log(1 + f) + exponent * ln 2, for -1/4 <= f <= 1/2."""
    if f.dtype is FLOAT32:
        return fma(exponent, math.log(2), fma(f * f, polynomial(f, LOG1P[f.dtype]), f))
    # A division is cheaper than 22 terms. log(1 + f) = 2 atanh s, and 2 s = f - s f.
    s = f / (f + 2)
    doubled = [2 * coefficient for coefficient in ATANH[f.dtype]]
    # ln 2 rounds badly to one float64. Its words have one sign, so an infinite exponent survives.
    head, tail = LN2[f.dtype]
    rest = fma(s, fma(s * s, polynomial(s * s, doubled), -f), exponent * tail)
    return fma(exponent, head, f + rest)


def _outside_domain(x: Value) -> Value:
    """The logarithm of an x that is not both positive and finite."""
    return select(eq(x, 0), -math.inf, select(x < 0, math.nan, x))


def _split_subnormal(x: Value, start: float) -> tuple[Value, Value]:
    mantissa, exponent = split_exponent(x * (1 / x.dtype.epsilon), start)
    return mantissa, exponent - x.dtype.fraction_bits


@primitive("stablehlo.log")
def log(x: Value) -> Value:
    """A minimax polynomial in m - 1, or in float64 in (m - 1) / (m + 1). Within 1.2 ulp.

    A special result enters as the exponent, so the rare path needs no polynomial of its own.
    """
    mantissa, exponent = _split_subnormal(x, _START)
    exponent = select((x > 0) & (x < math.inf), exponent, _outside_domain(x))
    mantissa, exponent = cond_each(
        ~is_positive_normal(x), (mantissa, exponent), split_exponent(x, _START)
    )
    return _combine(mantissa - 1, exponent)


def log1p_finite(x: Value, doubled: Value | None = None) -> Value:
    """log(1 + x) for finite x > -1, or log(2 + 2 x) where `doubled`. A zero loses its sign."""
    dtype = x.dtype
    mantissa, exponent = split_exponent(x + 1, _START)
    exponent_field = bits_of(x + 1) - bits_of(mantissa)
    # m - 1 = x 2^-e + (2^-e - 1). The factor of 4 keeps 2^-e normal for the largest x.
    scaled = bitcast(bits_of(x) - exponent_field, dtype)
    four_scaled = bitcast(to_bits(4.0, dtype) - exponent_field, dtype)
    if doubled is not None:
        exponent = select(doubled, exponent + 1, exponent)
    return _combine(scaled + fma(four_scaled, 0.25, -1), exponent)


def log1p_fraction(x: Value) -> Value:
    """log(1 + x) for 0 <= x <= 1, where e is 0 or 1."""
    exponent = select(x > 2 * _START - 1, const(1, x.dtype), 0)
    return _combine(select(x > 2 * _START - 1, fma(x, 0.5, -0.5), x), exponent)


@primitive("stablehlo.log_plus_one")
def log1p(x: Value) -> Value:
    """As `log`, with m - 1 taken from x and not from the rounded 1 + x. Within 1.4 ulp."""
    usual = copysign(log1p_finite(x), x)
    return cond(~is_positive_normal(x + 1), _outside_domain(x + 1), usual)


def _log1p_small(r: Value) -> Wide:
    """r - r^2 / 2 + r^3 P(r), for |r| < 1/16."""
    series = polynomial(r, LOG_CUBIC[r.dtype])
    if r.dtype is FLOAT32:
        quadratic = fast_fma(r, r * -0.5, r)
        return Wide(quadratic.hi, fma(r * r * r, series, quadratic.lo))
    # A power magnifies this error by up to 745, so the cubic term is not rounded either.
    square, slope = two_product(r, r), fast_fma(r, series, -0.5)
    total = fast_fma(square.hi, slope.hi, r)
    return Wide(total.hi, fma(square.hi, slope.lo, fma(square.lo, slope.hi, total.lo)))


def log_wide(x: Value) -> Wide:
    """log x for finite x > 0, within 2^-9 ulp; for any other x, some finite number.

    A table gives c near 1 / m for which r = m c - 1 is exact, and log m = log(1 + r) - log c.
    """
    dtype = x.dtype
    start = TABLE_START[dtype]
    mantissa, exponent = cond_each(
        x < dtype.smallest_normal, _split_subnormal(x, start), split_exponent(x, start)
    )
    index_bits = len(RECIPROCALS[dtype]).bit_length() - 1
    index = (bits_of(mantissa) - to_bits(start, dtype)) >> dtype.fraction_bits - index_bits
    r = fma(mantissa, lookup(RECIPROCALS[dtype], dtype, index), -1)

    near_one = _log1p_small(r)
    ln2_head, ln2_tail = LN2[dtype]
    head = fma(exponent, ln2_head, lookup(LOG_HEADS[dtype], dtype, index))
    tail = fma(exponent, ln2_tail, lookup(LOG_TAILS[dtype], dtype, index))
    total = fast_two_sum(head, near_one.hi)
    return fast_two_sum(total.hi, total.lo + (tail + near_one.lo))


def _log_in(base: int, x: Value) -> Value:
    """Two words times two words, rounded once: a whole power of the base gives a whole number."""
    factor = 1 / Decimal(base).ln()
    head = const(float(factor), x.dtype)
    tail = const(float(factor - Decimal(head.number)), x.dtype)
    usual = times_wide(log_wide(x), Wide(head, tail)).rounded()
    return select((x > 0) & (x < math.inf), usual, _outside_domain(x))


@primitive(lambda x: log(x) * (1 / math.log(2)))
def log2(x: Value) -> Value:
    """Within 0.51 ulp."""
    return _log_in(2, x)


@primitive(lambda x: log(x) * (1 / math.log(10)))
def log10(x: Value) -> Value:
    """Within 0.51 ulp."""
    return _log_in(10, x)
