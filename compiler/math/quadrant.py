"""Reducing an angle to n pi/2 + r, with |r| about pi/4 at most."""

import math
from typing import NamedTuple

from compiler.ir.control import cond_each
from compiler.ir.machine import bitcast, convert, fma, lookup, mul_high, select
from compiler.ir.value import Value
from compiler.math.coefficients.trig import HALF_PI, HUGE_EXPONENT, TWO_OVER_PI_WORDS
from compiler.math.floats import bits_of, nearest_whole
from compiler.math.wide import Wide, fast_two_sum, times


class Reduced(NamedTuple):
    """An angle as n pi/2 + r. Only the two low bits of n count."""

    quadrant: Value
    r: Wide


def reduce_angle(size: Value) -> Reduced:
    """For an angle that is not negative; r is good to 1/8 ulp, and NaN if the angle is not finite.

    Where r nearly cancels, its low word can be above the last place of its high word.
    """
    huge, usual = _payne_hanek(size), _cody_waite(size)
    quadrant, hi, lo = cond_each(
        size >= 2.0 ** HUGE_EXPONENT[size.dtype],
        (huge.quadrant, *huge.r),
        (usual.quadrant, *usual.r),
    )
    return Reduced(quadrant, Wide(hi, lo))


def _cody_waite(size: Value) -> Reduced:
    """Subtract n times three words of pi/2: the first exactly, the second keeping its error."""
    first, second, third = HALF_PI[size.dtype]
    n = nearest_whole(size, 2 / math.pi)
    rough = fma(n.value, -first, size)
    hi = rough - n.value * second
    return Reduced(n.bits, Wide(hi, fma(n.value, -third, fma(n.value, -second, rough - hi))))


def _payne_hanek(size: Value) -> Reduced:
    """Multiply the mantissa by the three words of 2/pi that matter at this exponent, modulo 4."""
    dtype, width = size.dtype, size.dtype.bits
    leading_one = 1 << dtype.fraction_bits
    mantissa = bits_of(size) & leading_one - 1 | leading_one
    high, middle, low = _window(size)
    partial = mantissa * middle
    second = partial + mul_high(mantissa, low)
    first = mantissa * high + mul_high(mantissa, middle)
    first = select(second < partial, first + 1, first)

    # Read as signed, the bits after the two of the quadrant are the distance from the nearest one.
    quadrant = (first + (1 << width - 3)) >> width - 2
    fraction = _to_floats(first << 2 | second >> width - 2, second << 2, size)
    r = times(fraction, HALF_PI[dtype][0])
    lo = fma(fraction.hi, HALF_PI[dtype][1], r.lo)
    return Reduced(quadrant, Wide(r.hi + (size - size), lo))


def _window(size: Value) -> list[Value]:
    dtype, width = size.dtype, size.dtype.bits
    words = TWO_OVER_PI_WORDS[dtype]
    skipped = (bits_of(size) >> dtype.fraction_bits) - (dtype.exponent_bias + HUGE_EXPONENT[dtype])
    index, shift = skipped >> width.bit_length() - 1, skipped & width - 1
    aligned = [lookup(words[i : len(words) - 3 + i], dtype.unsigned, index) for i in range(4)]
    return [aligned[i] << shift | aligned[i + 1] >> 1 >> (shift ^ width - 1) for i in range(3)]


def _to_floats(high: Value, low: Value, like: Value) -> Wide:
    """A signed fraction of two integer words, cut into three pieces that each convert exactly."""
    dtype, width = like.dtype, like.dtype.bits
    spare = width - dtype.fraction_bits - 1

    def piece(bits: Value, places: int) -> Value:
        return convert(bitcast(bits, dtype.signed), dtype) * 2.0**-places

    spare_mask = (1 << spare) - 1
    middle = (high & spare_mask) << width - 2 * spare | low >> 2 * spare
    total = fast_two_sum(piece(high & ~spare_mask, width), piece(middle, 2 * (width - spare)))
    return Wide(total.hi, total.lo + piece(low & (1 << 2 * spare) - 1, 2 * width))
