"""Double-word arithmetic: a number as the unrounded sum of two floats.

Nothing here survives an infinity or an overflow, which turn the low word into NaN.
"""

from typing import NamedTuple

from compiler.ir.machine import fma
from compiler.ir.value import Value, ValueLike, unify


class Wide(NamedTuple):
    hi: Value
    lo: Value

    def rounded(self) -> Value:
        return self.hi + self.lo


def fast_two_sum(larger: ValueLike, smaller: ValueLike) -> Wide:
    """The exact sum, if `larger` is a multiple of the last place of `smaller`."""
    a, b = unify(larger, smaller)
    hi = a + b
    return Wide(hi, (a - hi) + b)


def two_sum(x: ValueLike, y: ValueLike) -> Wide:
    """The exact sum, whichever is larger."""
    a, b = unify(x, y)
    hi = a + b
    from_b = hi - a
    return Wide(hi, (a - (hi - from_b)) + (b - from_b))


def two_product(x: ValueLike, y: ValueLike) -> Wide:
    """The exact product, unless the low word underflows."""
    a, b = unify(x, y)
    hi = a * b
    return Wide(hi, fma(a, b, -hi))


def fast_fma(x: ValueLike, y: ValueLike, larger: ValueLike) -> Wide:
    """x * y + larger to twice the precision, for |x * y| <= |larger| / 2."""
    hi = fma(x, y, larger)
    return Wide(hi, fma(x, y, larger - hi))


def times(x: Wide, factor: ValueLike) -> Wide:
    product = two_product(x.hi, factor)
    return Wide(product.hi, fma(x.lo, factor, product.lo))


def plus(x: Wide, y: Wide) -> Wide:
    """After cancellation the low word can be the larger; `two_sum` of the words mends that."""
    total = two_sum(x.hi, y.hi)
    return Wide(total.hi, total.lo + (x.lo + y.lo))


def times_wide(x: Wide, y: Wide) -> Wide:
    product = times(x, y.hi)
    return Wide(product.hi, fma(x.hi, y.lo, product.lo))


def over(x: Wide, y: Wide) -> Wide:
    """x / y. It multiplies by a reciprocal, so quotients with one divisor share one division."""
    inverse = 1 / y.hi
    hi = x.hi * inverse
    return Wide(hi, fma(-hi, y.lo, fma(-hi, y.hi, x.hi) + x.lo) * inverse)
