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
from compiler.math.power import rsqrt


def _length(x: Value, y: Value) -> Value:
    return sqrt(fma(x, x, y * y))


@complex_rule("abs")
def _abs(z: Value) -> Value:
    """The length of z scaled near 1 by a power of two, within 1.5 ulps."""
    x, y = parts(z)
    exponent = shared_exponent(x, y)
    shrink = two_to(-exponent)
    return select(is_infinite(x, y), inf, _length(x * shrink, y * shrink) * two_to(exponent))


def _in_first_quadrant(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """|x| / 4^e and |y| / 4^e, which are near 1, and e."""
    half = shared_exponent(x, y) >> 1
    shrink = two_to(-(half + half))
    return abs(x) * shrink, abs(y) * shrink, half


def _root(x: Value, y: Value, larger: Value, smaller: Value) -> Value:
    """The root in the right half-plane, on the side of the real axis that y's sign gives."""
    left = x < 0
    return make_complex(
        select(left, smaller, larger), with_sign_of(y, select(left, larger, smaller))
    )


@complex_rule("sqrt")
def _sqrt(z: Value) -> Value:
    """The larger part is t = sqrt((|x| + |z|) / 2) and the other |y| / 2t, within 3 ulps."""
    x, y = parts(z)
    a, b, half = _in_first_quadrant(x, y)
    larger = select(is_infinite(x, y), inf, sqrt(0.5 * (a + _length(a, b))) * two_to(half))
    smaller = select(is_inf(y) | eq(larger, 0), abs(y), abs(y) / (larger + larger))
    return _root(x, y, larger, smaller)


@complex_rule(rsqrt)
def _rsqrt(z: Value) -> Value:
    """conj(sqrt z) / |z|, with the division under the root. Within 3.5 ulps."""
    x, y = parts(z)
    a, b, half = _in_first_quadrant(x, y)
    norm = fma(a, a, b * b)
    unscaled = sqrt((a + sqrt(norm)) / (norm + norm))
    larger, smaller = (part * two_to(-half) for part in (unscaled, b / (unscaled * (norm + norm))))
    infinite, zero = is_infinite(x, y), eq(norm, 0)
    larger = select(infinite, 0, select(zero, inf, larger))
    return _root(x, -y, larger, select(infinite | zero, 0, smaller))


@complex_rule(sign)
def _sign(z: Value) -> Value:
    """z / |z| within 2.5 ulps. A zero stays, and an infinity gives its direction."""
    x, y = parts(z)
    a, b, _ = near_one(x, y)
    length = select(is_nan(x) | is_nan(y), nan, _length(a, b))
    divisor = select(eq(length, 0), 1, length)
    return make_complex(a / divisor, b / divisor)
