"""e^z and e^z - 1."""

from math import inf

from compiler.ir.machine import eq, fma, is_finite, is_inf, make_complex, select
from compiler.ir.primitive import complex_rule
from compiler.ir.value import Value, const
from compiler.math.complex.parts import parts
from compiler.math.exp import exp, exp_unscaled, expm1, saturation
from compiler.math.floats import scale, scale_tiny
from compiler.math.trig import cos, sin
from compiler.math.wide import Wide


def polar(
    x: Wide, y: Value, y_lo: Value | None = None, halved: bool = False
) -> tuple[Value, Value]:
    """e^x cos y and e^x sin y. 2^n comes last, so a part can be finite where e^x is not."""
    power, n = exp_unscaled(x)
    has_phase = is_finite(y) | ~is_inf(x.hi)
    cosine, sine = select(has_phase, cos(y), 1), select(is_finite(y) | (x.hi > -inf), sin(y), 0)
    re_lo, im_lo = cosine * power.lo, sine * power.lo
    if y_lo is not None:
        rotation = y_lo * power.rounded()
        re_lo, im_lo = fma(-sine, rotation, re_lo), fma(cosine, rotation, im_lo)
    growth = select(x.hi > saturation(y.dtype), inf, const(1, y.dtype))
    exponent = n.bits - 1 if halved else n.bits
    re = scale(fma(cosine, power.hi, re_lo), exponent) * growth
    im = scale_tiny(fma(sine, power.hi, im_lo), exponent) * growth
    return re, select(eq(y, 0), y, im)


def exactly(x: Value) -> Wide:
    return Wide(x, const(0, x.dtype))


@complex_rule(exp)
def _exp(z: Value) -> Value:
    """Within 3 ulps."""
    x, y = parts(z)
    return make_complex(*polar(exactly(x), y))


@complex_rule(expm1)
def _expm1(z: Value) -> Value:
    """Near the imaginary axis the real part is expm1(x) cos y + (cos y - 1). Within 4 ulps."""
    x, y = parts(z)
    re, im = polar(exactly(x), y)
    cosine, sine = cos(y), sin(y)
    less_one = select(cosine > 0.5, -(sine * sine) / (1 + cosine), cosine - 1)
    return make_complex(select(abs(x) < 2, fma(expm1(x), cosine, less_one), re - 1), im)
