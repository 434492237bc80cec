"""The magnitude, and the functions built on it."""

from math import inf, nan

from compiler.ir.machine import eq, fma, is_inf, is_nan, make_complex, select, sqrt
from compiler.ir.primitive import complex_rule
from compiler.ir.value import Value
from compiler.math.complex.parts import (
    is_infinite,
    near_one,
    parts,
    shared_exponent,
    two_to,
    with_sign_of,
)
from compiler.math.exact import sign


def _length(x: Value, y: Value) -> Value:
    return sqrt(fma(x, x, y * y))


@complex_rule("abs")
def _abs(z: Value) -> Value:
    """The length of z scaled near 1 by a power of two, within 1.5 ulps."""
    x, y = parts(z)
    exponent = shared_exponent(x, y)
    shrink = two_to(-exponent)
    return select(is_infinite(x, y), inf, _length(x * shrink, y * shrink) * two_to(exponent))


@complex_rule("sqrt")
def _sqrt(z: Value) -> Value:
    """The larger part is t = sqrt((|x| + |z|) / 2) and the other |y| / 2t, within 3 ulps."""
    x, y = parts(z)
    half = shared_exponent(x, y) >> 1
    shrink = two_to(-(half + half))
    a, b = abs(x) * shrink, y * shrink
    larger = select(is_infinite(x, y), inf, sqrt(0.5 * (a + _length(a, b))) * two_to(half))
    smaller = select(is_inf(y) | eq(larger, 0), abs(y), abs(y) / (larger + larger))
    left = x < 0
    return make_complex(
        select(left, smaller, larger), with_sign_of(y, select(left, larger, smaller))
    )


@complex_rule(sign)
def _sign(z: Value) -> Value:
    """z / |z| within 2.5 ulps. A zero stays, and an infinity gives its direction."""
    x, y = parts(z)
    a, b, _ = near_one(x, y)
    length = select(is_nan(x) | is_nan(y), nan, _length(a, b))
    divisor = select(eq(length, 0), 1, length)
    return make_complex(a / divisor, b / divisor)
