"""Polynomial evaluation."""

from collections.abc import Sequence

from compiler.ir.machine import fma
from compiler.ir.value import Value, ValueLike, unify

_LONGEST_CHAIN = 9


def horner(x: Value, coefficients: Sequence[ValueLike]) -> Value:
    """The sum of coefficients[k] * x^k, in one chain: the fewest steps and the least error."""
    total = unify(x, coefficients[-1])[1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def polynomial(x: Value, coefficients: Sequence[ValueLike]) -> Value:
    """As `horner`, but a long polynomial's small terms go in two chains that run side by side."""
    if len(coefficients) <= _LONGEST_CHAIN:
        return horner(x, coefficients)
    leading = len(coefficients) // 5
    even, odd = (horner(x * x, coefficients[start::2]) for start in (leading, leading + 1))
    return horner(x, [*coefficients[:leading], even, odd])
