"""z^w = e^(w log z), with the logarithm and the product in two words."""

import math

from compiler.ir.control import cond_each
from compiler.ir.machine import eq, fma, is_finite, is_nan, lookup, make_complex, select
from compiler.ir.primitive import complex_rule
from compiler.ir.value import Value, const
from compiler.math.coefficients.angle import ATAN_HEADS, ATAN_NEAR_ZERO, ATAN_STEPS, ATAN_TAILS
from compiler.math.coefficients.exp import LN2
from compiler.math.coefficients.trig import HALF_PI
from compiler.math.complex.exponential import polar
from compiler.math.complex.logarithm import scaled_norm
from compiler.math.complex.parts import is_infinite, near_one, parts, with_sign_of
from compiler.math.floats import has_sign_bit, nearest_whole
from compiler.math.log import log_wide
from compiler.math.polynomial import polynomial
from compiler.math.power import power
from compiler.math.wide import Wide, fast_fma, fast_two_sum, over, plus, times, two_product, two_sum


def _log_magnitude(x: Value, y: Value) -> Wide:
    """log |z|, for finite z other than 0."""
    norm, exponent = scaled_norm(x, y)
    doubled, (head, tail) = log_wide(norm.hi), LN2[x.dtype]
    scaled = Wide(doubled.hi * 0.5, (doubled.lo + norm.lo / norm.hi) * 0.5)
    return plus(scaled, Wide(exponent * head, exponent * tail))


def _argument(x: Value, y: Value) -> Wide:
    """atan2(y, x) within 2^-7 ulp. The first octant is rotated back by the nearest tabled angle."""
    dtype = x.dtype
    a, b, _ = near_one(x, y)
    steep = abs(b) > abs(a)
    rise, run = select(steep, abs(a), abs(b)), select(steep, abs(b), abs(a))
    run = select(eq(run, 0), 1, run)
    steps = nearest_whole(rise / run, ATAN_STEPS[dtype])
    slope = steps.value * (1 / ATAN_STEPS[dtype])
    lowered = two_product(-slope, run)
    w = over(two_sum(rise + lowered.hi, lowered.lo), fast_fma(slope, rise, run))
    square = w.hi * w.hi
    rest = fma(w.hi * square, polynomial(square, ATAN_NEAR_ZERO[dtype]), w.lo)
    tabled = Wide(*(lookup(table[dtype], dtype, steps.bits) for table in (ATAN_HEADS, ATAN_TAILS)))
    octant = plus(tabled, Wide(w.hi, rest))

    left = has_sign_bit(x)
    right_angles = select(steep, 1, select(left, 2, const(0, dtype)))
    signed = Wide(*(select(steep ^ left, -word, word) for word in octant))
    angle = plus(Wide(*(right_angles * word for word in HALF_PI[dtype][:2])), signed)
    return Wide(*(word * with_sign_of(y, 1) for word in fast_two_sum(*angle)))


def _absorbing_product(x: Value, y: Value) -> Value:
    return select(eq(x, 0) | eq(y, 0), 0, x * y)


@complex_rule(power)
def _power(z: Value, w: Value) -> Value:
    """Within 3 ulps, times |w log z| / 16 where that is above 1. z^1 is z, and z^2 is z * z."""
    (x, y), (a, b) = parts(z), parts(w)
    shortcuts = {1: z, 2: z * z}
    if a.op == b.op == "const" and b.number == 0 and a.number in shortcuts:
        return shortcuts[a.number]

    size, angle = _log_magnitude(x, y), _argument(x, y)
    growth = two_sum(*plus(times(size, a), times(angle, -b)))
    phase = two_sum(*plus(times(size, b), times(angle, a)))

    # Where z is 0 or something is not finite, plain products in which a zero always wins.
    limit = select(eq(x, 0) & eq(y, 0), -math.inf, size.hi)
    limit = select(is_infinite(x, y), math.inf, select(is_nan(x) | is_nan(y), math.nan, limit))
    plain = (
        _absorbing_product(a, limit) - _absorbing_product(b, angle.hi),
        _absorbing_product(b, limit) + _absorbing_product(a, angle.hi),
    )
    zero = const(0, x.dtype)
    growth_hi, growth_lo, phase_hi, phase_lo = cond_each(
        ~is_finite(growth.hi + phase.hi), (plain[0], zero, plain[1], zero), (*growth, *phase)
    )
    # The low word corrects the phase to first order only, so it must be small to be of use.
    phase_lo = select(abs(phase_lo) < math.sqrt(x.dtype.epsilon), phase_lo, 0)
    result = make_complex(*polar(Wide(growth_hi, growth_lo), phase_hi, phase_lo))
    for exponent, shortcut in shortcuts.items():
        result = select(eq(a, exponent) & eq(b, 0), shortcut, result)
    return result
