"""Sums, products, quotients and equality."""

from math import inf

from compiler.ir.control import cond_each
from compiler.ir.machine import eq, is_finite, is_nan, make_complex, ne, select
from compiler.ir.primitive import complex_rule
from compiler.ir.value import Value, const
from compiler.math.complex.parts import (
    direction,
    dot,
    is_infinite,
    near_one,
    parts,
    two_to,
    with_sign_of,
)


@complex_rule("add")
def _add(z: Value, w: Value) -> Value:
    (a, b), (c, d) = parts(z), parts(w)
    return make_complex(a + c, b + d)


@complex_rule("sub")
def _sub(z: Value, w: Value) -> Value:
    (a, b), (c, d) = parts(z), parts(w)
    return make_complex(a - c, b - d)


@complex_rule("neg")
def _neg(z: Value) -> Value:
    a, b = parts(z)
    return make_complex(-a, -b)


@complex_rule("eq")
def _eq(z: Value, w: Value) -> Value:
    (a, b), (c, d) = parts(z), parts(w)
    return eq(a, c) & eq(b, d)


@complex_rule("ne")
def _ne(z: Value, w: Value) -> Value:
    (a, b), (c, d) = parts(z), parts(w)
    return ne(a, c) | ne(b, d)


def plain_product(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    """The parts of (a + bi)(c + di). Unfused, so that it commutes and z * conj(z) is real."""
    return a * c - b * d, a * d + b * c


@complex_rule("mul")
def _mul(z: Value, w: Value) -> Value:
    """The schoolbook product, within 2.3 ulps; redone if it overflows or meets an infinity."""
    (a, b), (c, d) = parts(z), parts(w)
    re, im = plain_product(a, b, c, d)

    z_infinite, w_infinite = is_infinite(a, b), is_infinite(c, d)
    infinite = z_infinite | w_infinite
    headroom = const(2.0 ** (a.dtype.exponent_bias // 2 + 2), a.dtype)

    def tamed(part: Value, of_infinity: Value) -> Value:
        beside_infinity = select(of_infinity, direction(part), part)
        return select(infinite, beside_infinity, part * (1 / headroom.number))

    tame = plain_product(
        tamed(a, z_infinite), tamed(b, z_infinite), tamed(c, w_infinite), tamed(d, w_infinite)
    )
    growth = select(infinite, inf, headroom)
    lost = is_nan(re) & is_nan(im)
    redone = [
        select(lost | ~(infinite | is_finite(part)), again * growth * growth, part)
        for part, again in zip((re, im), tame, strict=True)
    ]
    return make_complex(*cond_each(~is_finite(re + im), redone, (re, im)))


def _quotient_terms(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value, Value]:
    """The parts of z * conj(w), and |w|^2."""
    return dot(a, c, b, d), dot(b, c, -a, d), dot(c, c, d, d)


def _scaled_quotient(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Any quotient: both operands are brought near 1, and the result is scaled back."""
    *z, z_exponent = near_one(a, b)
    *w, w_exponent = near_one(c, d)
    re, im, norm = _quotient_terms(*z, *w)
    exponent = z_exponent - w_exponent
    first = select(is_infinite(a, b), inf, two_to(exponent >> 1))
    second = select(is_infinite(c, d), 0, two_to(exponent - (exponent >> 1)))
    return [
        select(eq(norm, 0), with_sign_of(c, inf) * part, term / norm * first * second)
        for part, term in ((a, re), (b, im))
    ]


@complex_rule("div")
def _div(z: Value, w: Value) -> Value:
    """z * conj(w) / |w|^2, within 4 ulps, and scaled if a term leaves the normal range."""
    (a, b), (c, d) = parts(z), parts(w)
    re, im, norm = _quotient_terms(a, b, c, d)
    size = abs(re) + abs(im)
    least = a.dtype.smallest_normal / a.dtype.epsilon
    exact_zero = eq(abs(a) + abs(b), 0)
    in_range = ((size > least) | exact_zero) & (norm > least) & (size + norm < inf)
    return make_complex(*cond_each(~in_range, _scaled_quotient(a, b, c, d), (re / norm, im / norm)))
