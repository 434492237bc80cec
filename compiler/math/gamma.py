"""log |gamma(x)| and its derivative. The tables cover 1/2 <= x < 8, with the zeros divided out."""

import math

from compiler.ir.control import cond
from compiler.ir.machine import eq, fma, is_finite, is_inf, rint, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value
from compiler.math.coefficients.gamma import (
    ASYMPTOTIC_START,
    COT,
    DIGAMMA,
    DIGAMMA_ASYMPTOTIC,
    DIGAMMA_ZERO,
    LGAMMA,
    SINC,
    STIRLING,
    STIRLING_CONSTANT,
)
from compiler.math.log import log
from compiler.math.piecewise import piecewise
from compiler.math.polynomial import polynomial
from compiler.math.wide import Wide, fast_fma


def stirling_remainder(x: Value) -> Value:
    """lgamma(x) - (x - 1/2) (log x - 1), for x >= 8."""
    inverse = 1 / x
    series = polynomial(inverse * inverse, STIRLING[x.dtype])
    return fma(inverse, series, STIRLING_CONSTANT[x.dtype])


@primitive("chlo.lgamma")
def lgamma(x: Value) -> Value:
    """(x - 1) (x - 2) P(x) up to 8, Stirling's series above, and lgamma(1 + x) - log |x| within
    1/2 of zero. Within 3.5 ulps; below -1/2, of the largest term of the reflection formula.
    """
    dtype, size = x.dtype, abs(x)
    logarithm = log(size)
    near_zero = size < 0.5
    past_one = select(near_zero, x, size - 1)
    ratio = piecewise(select(near_zero, 1 + x, size), LGAMMA[dtype])
    tabled = fma(fma(past_one, past_one, -past_one), ratio, select(near_zero, -logarithm, 0))
    stirling = fma(size - 0.5, logarithm - 1, stirling_remainder(size))
    direct = select(size < ASYMPTOTIC_START[dtype], tabled, stirling)

    # gamma(x) gamma(-x) = -pi / (x sin(pi x))
    r = x - rint(x)
    linear = abs(x * r)
    sine = fma(linear * (r * r), polynomial(r * r, SINC[dtype]), linear)
    reflected = select(eq(r, 0) | is_inf(x), math.inf, -log(sine) - direct)
    return cond(x <= -0.5, reflected, direct)


def _pi_cot_pi(r: Value) -> Wide:
    """pi cot(pi r) for |r| <= 1/2, as (1 / r - 4 r) (1 + z P(z)), which keeps the zeros exact."""
    inverse = 1 / r
    poles = fast_fma(r, -4, inverse)
    lo = fma(fma(-inverse, r, 1), inverse, poles.lo)
    excess = r * r * polynomial(r * r, COT[r.dtype])
    lo = fma(poles.hi + lo, excess, lo)
    return Wide(poles.hi, select(is_finite(inverse), lo, 0))


@primitive("chlo.digamma")
def digamma(x: Value) -> Value:
    """(x - zero) P(x) up to 8, the asymptotic series above, and digamma(1 + x) - 1 / x below 1/2.

    Within 3.5 ulps; below 0, of the larger term of digamma(1 - x) - pi cot(pi x).
    """
    dtype, size = x.dtype, abs(x)
    shifted = x < 0.5
    y = select(shifted, size + 1, x)
    inverse = 1 / select(x < 0, y, x)

    zero_hi, zero_lo = DIGAMMA_ZERO[dtype]
    ratio = piecewise(y, DIGAMMA[dtype])
    tabled = fma(select(shifted, size - (zero_hi - 1), x - zero_hi), ratio, ratio * -zero_lo)
    series = polynomial(inverse * inverse, DIGAMMA_ASYMPTOTIC[dtype])
    asymptotic = fma(-inverse, fma(inverse, series, 0.5), log(y))
    at_y = select(y < ASYMPTOTIC_START[dtype], tabled, asymptotic)

    r = x - rint(x)
    cotangent = _pi_cot_pi(r)
    reflected = select(eq(r, 0), math.nan, (at_y - cotangent.lo) - cotangent.hi)
    return cond(x < 0, reflected, select(shifted, at_y - inverse, at_y))
