"""Numbers beyond a float's range, as a float and a power of two."""

import functools
from collections.abc import Sequence

from compiler.ir.control import cond
from compiler.ir.machine import bitcast, convert, maximum, minimum, ne
from compiler.ir.value import Value
from compiler.math.floats import bits_of, power_of_two, scale


def normalised(parts: Sequence[Value]) -> tuple[list[Value], Value]:
    """A real or complex number's parts divided by 2^n, and the integer n.

    The larger part ends up between epsilon and 4, unless it is 0, infinite or NaN.
    """
    dtype, bias = parts[0].dtype, parts[0].dtype.exponent_bias
    fields = (bits_of(abs(part)) >> dtype.fraction_bits for part in parts)
    field = minimum(maximum(functools.reduce(maximum, fields), 1), 2 * bias)
    factor = power_of_two(2 * bias + 1 - field, dtype)
    return [part * factor for part in parts], bitcast(field, dtype.signed) - (bias + 1)


def ldexp(x: Value, exponent: Value) -> Value:
    """x * 2^exponent, rounded once, where the exponent is usually 0."""
    return cond(ne(exponent, 0), times_power_of_two(x, exponent), x)


def times_power_of_two(x: Value, exponent: Value) -> Value:
    (significand,), own = normalised([x])
    twice_bias = 2 * x.dtype.exponent_bias
    total = clamped(own + clamped(exponent, 2 * twice_bias), twice_bias - 2)
    return scale(significand, convert(total + twice_bias, x.dtype.unsigned))


def clamped(integer: Value, magnitude: int) -> Value:
    return minimum(maximum(integer, -magnitude), magnitude)
