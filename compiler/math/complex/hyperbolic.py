"""The hyperbolic functions, the sigmoid, and the circular functions as hyperbolic ones of i z."""

import math
from collections.abc import Callable
from typing import NamedTuple

from compiler.ir.control import cond_each
from compiler.ir.machine import copysign, eq, fma, is_finite, is_inf, make_complex, select
from compiler.ir.primitive import complex_rule
from compiler.ir.value import Value
from compiler.math.activations import sigmoid
from compiler.math.complex.exponential import exactly, polar
from compiler.math.complex.parts import parts, with_sign_of
from compiler.math.exp import exp_unscaled, expm1
from compiler.math.floats import scale_tiny
from compiler.math.hyperbolic import cosh, sinh, tanh
from compiler.math.trig import cos, sin, tan
from compiler.math.wide import Wide, fast_two_sum, over, plus, times, times_wide, two_product


def _products(x: Value, y: Value, of_cos: Value, of_sin: Value) -> tuple[Value, ...]:
    """of_cos * cos y and of_sin * sin y, where one factor is sinh |x| and the other cosh x.

    A zero factor gives zero even beside a NaN, as C99 has it.
    """
    usual = [
        select(eq(factor, 0) & ~is_finite(y), 0, factor * wave)
        for factor, wave in ((of_cos, cos(y)), (of_sin, sin(y)))
    ]
    is_moderate = abs(x) < x.dtype.exponent_bias * math.log(2)
    return cond_each(~is_moderate, polar(exactly(abs(x)), y, halved=True), usual)


@complex_rule(sinh)
def _sinh(z: Value) -> Value:
    """sinh x cos y + i cosh x sin y, within 4 ulps."""
    x, y = parts(z)
    re, im = _products(x, y, sinh(abs(x)), cosh(abs(x)))
    return make_complex(re * with_sign_of(x, 1), im)


@complex_rule(cosh)
def _cosh(z: Value) -> Value:
    """cosh x cos y + i sinh x sin y, within 4 ulps."""
    x, y = parts(z)
    re, im = _products(x, y, cosh(abs(x)), sinh(abs(x)))
    return make_complex(re, im * with_sign_of(x, 1))


class _Fraction(NamedTuple):
    """The terms of a quotient by (p cos t + i m sin t), for m, p = 1 - e^-d, 1 + e^-d.

    Numerator and denominator are both of degree two in sin t and cos t, so only the error in their
    ratio counts. Nothing cancels, even at a pole, and nothing can overflow.
    """

    m: Value
    p: Wide
    p_cos2: Wide
    m_sin2: Wide
    norm: Wide
    # e^-d sin 2t / norm
    imaginary: Value

    @classmethod
    def of(cls, d: Value, t: Value) -> "_Fraction":
        t = select(is_inf(d) & ~is_finite(t), 0, t)
        sine, cosine = sin(t), cos(t)
        m = -expm1(-d)
        p = fast_two_sum(2, -m)
        p_cos2 = times_wide(two_product(cosine, cosine), p)
        m_sin2 = times(two_product(sine, sine), m)
        norm = plus(times_wide(p_cos2, p), times(m_sin2, m))
        doubled = over(two_product(sine + sine, cosine), norm).rounded()
        return cls(m, p, p_cos2, m_sin2, norm, select(eq(t, 0), t, _decayed(doubled, d)))


def _decayed(value: Value, d: Value) -> Value:
    """value * e^-d"""
    power, n = exp_unscaled(exactly(-d))
    return scale_tiny(fma(value, power.hi, value * power.lo), n.bits)


@complex_rule(tanh)
def _tanh(z: Value) -> Value:
    """(m cos y + i p sin y) / (p cos y + i m sin y) for d = 2 |x|, within 3.5 ulps."""
    x, y = parts(z)
    # Only a true infinity may double to one: it alone has a limit whatever y is.
    d = select(abs(x) > x.dtype.exponent_bias, abs(x), abs(x) * 2)
    m, p, p_cos2, m_sin2, norm, imaginary = _Fraction.of(d, y)
    re = over(plus(times(p_cos2, m), times_wide(m_sin2, p)), norm).rounded()
    return make_complex(select(eq(x, 0), x, copysign(re, x)), imaginary + imaginary)


@complex_rule(sigmoid)
def _sigmoid(z: Value) -> Value:
    """e^(z/2) / (2 cosh(z/2)), with d = |x| and t = y / 2. Within 4 ulps."""
    x, y = parts(z)
    fraction = _Fraction.of(abs(x), y * 0.5)
    signed = Wide(*(select(x < 0, -word, word) for word in fraction.m_sin2))
    re = over(plus(fraction.p_cos2, signed), fraction.norm).rounded()
    return make_complex(select(x < 0, _decayed(re, abs(x)), re), fraction.imaginary)


def _times_i(z: Value) -> Value:
    x, y = parts(z)
    return make_complex(-y, x)


def _circular(odd: Callable[[Value], Value], z: Value) -> Value:
    """The circular function for an odd hyperbolic one: -i odd(i z)."""
    re, im = parts(odd(_times_i(z)))
    return make_complex(im, -re)


@complex_rule(sin)
def _sin(z: Value) -> Value:
    return _circular(_sinh, z)


@complex_rule(cos)
def _cos(z: Value) -> Value:
    return _cosh(_times_i(z))


@complex_rule(tan)
def _tan(z: Value) -> Value:
    return _circular(_tanh, z)
