"""Sums, products, quotients and equality."""

from math import inf

from compiler.ir.control import cond_each
from compiler.ir.machine import copysign, eq, is_finite, is_nan, make_complex, ne, select
from compiler.ir.primitive import complex_rule
from compiler.ir.value import Value, const
from compiler.math.complex.parts import direction, dot, is_infinite, near_one, parts, two_to
from compiler.math.wide import Wide, over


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


def _rescaled(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """The parts of both operands brought near 1, and two factors that restore the quotient."""
    by_zero = eq(c, 0) & eq(d, 0)
    *z, z_exponent = near_one(*(select(by_zero & is_nan(part), 0, part) for part in (a, b)))
    c_near, d_near, w_exponent = near_one(c, d)
    exponent = z_exponent - w_exponent
    first = select(is_infinite(a, b) | by_zero, inf, two_to(exponent >> 1))
    second = select(is_infinite(c, d), 0, two_to(exponent - (exponent >> 1)))
    return [*z, select(by_zero, copysign(1, c), c_near), d_near, first, second]


@complex_rule("div")
def _div(z: Value, w: Value) -> Value:
    """z * conj(w) / |w|^2 in two words, within 1 ulp. Extreme operands are scaled first."""
    (a, b), (c, d) = parts(z), parts(w)
    limit, one = 2.0 ** (a.dtype.exponent_bias // 3), const(1, a.dtype)
    z_size, w_size = abs(a) + abs(b), abs(c) + abs(d)
    is_moderate = ((z_size > 1 / limit) | eq(z_size, 0)) & (w_size > 1 / limit)
    is_moderate &= z_size + w_size < limit
    a, b, c, d, first, second = cond_each(
        ~is_moderate, _rescaled(a, b, c, d), (a, b, c, d, one, one)
    )

    def part(numerator: Wide) -> Value:
        hi, lo = over(numerator, dot(c, c, d, d))
        # Adding a zero could lose the sign of one, which chooses the side of a branch cut.
        return select(eq(lo, 0), hi, hi + lo) * first * second

    return make_complex(part(dot(a, c, b, d)), part(dot(b, c, -a, d)))


def plain_times(z: Value, w: Value) -> Value:
    """A product with no care for infinities, for a term of a sum, which would lose them anyway."""
    if z.dtype.kind != "complex":
        return z * w
    return make_complex(*plain_product(*parts(z), *parts(w)))
