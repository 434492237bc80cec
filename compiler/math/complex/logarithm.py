"""log z and log(1 + z). The squared magnitude is kept in two words, for its distance from 1."""

import math

from compiler.ir.machine import convert, eq, fma, make_complex, select
from compiler.ir.primitive import complex_rule
from compiler.ir.value import Value
from compiler.math.complex.parts import dot, is_infinite, parts, shared_exponent, two_to
from compiler.math.inverse_trig import atan2
from compiler.math.log import log, log1p
from compiler.math.wide import Wide, fast_two_sum, two_sum


def scaled_norm(x: Value, y: Value, x_lo: Value | None = None) -> tuple[Wide, Value]:
    """|z|^2 / 4^e and the float e, which is 0 unless the squares would leave the range."""
    exponent = shared_exponent(x, y)
    exponent = select(abs(exponent) < x.dtype.exponent_bias // 4, 0, exponent)
    shrink = two_to(-exponent)
    a, b = x * shrink, y * shrink
    norm = dot(a, a, b, b)
    lo = norm.lo if x_lo is None else fma(a + a, x_lo * shrink, norm.lo)
    return fast_two_sum(norm.hi, lo), convert(exponent, x.dtype)


def _log_of(x: Value, y: Value, x_lo: Value | None = None) -> Value:
    norm, exponent = scaled_norm(x, y, x_lo)
    doubled = log(norm.hi) + select(eq(norm.hi, 0), 0, norm.lo / norm.hi)
    re = select(is_infinite(x, y), math.inf, fma(exponent, math.log(2), doubled * 0.5))
    return make_complex(re, atan2(y, x))


@complex_rule(log)
def _log(z: Value) -> Value:
    """Within 3 ulps."""
    return _log_of(*parts(z))


@complex_rule(log1p)
def _log1p(z: Value) -> Value:
    """With 1 + x in two words. Within 3.5 ulps."""
    x, y = parts(z)
    shifted = two_sum(1, x)
    return _log_of(shifted.hi, y, shifted.lo)
