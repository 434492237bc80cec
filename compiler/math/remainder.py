"""The exact remainder of a truncating division, for any quotient."""

from compiler.ir.control import cond, repeat
from compiler.ir.machine import bitcast, copysign, fma, is_finite, select, trunc
from compiler.ir.primitive import primitive
from compiler.ir.value import Value
from compiler.math.exact import divide


@primitive("stablehlo.remainder")
def remainder(x: Value, y: Value) -> Value:
    if x.dtype.is_integer:
        return x - divide(x, y) * y
    dividend, divisor = abs(x), abs(y)
    is_huge = (dividend / divisor >= 1 / x.dtype.epsilon) & is_finite(x) & (divisor > 0)
    rest = cond(is_huge, _long_division(dividend, divisor, is_huge), _step(dividend, divisor))
    return select(dividend < divisor, x, copysign(rest, x))


def _step(x: Value, y: Value) -> Value:
    """x mod y, exact while the quotient is below 1 / epsilon.

    The rounded quotient is then right or one too high, and either way the fma does not round.
    """
    rest = fma(-trunc(x / y), y, x)
    return select(rest < 0, rest + y, rest)


def _long_division(x: Value, y: Value, wanted: Value) -> Value:
    """Reduce x by y times a power of two, most of a significand at a time."""
    dtype, unsigned = x.dtype, x.dtype.unsigned
    bits_per_trip = dtype.fraction_bits - 2
    fraction_mask = (1 << dtype.fraction_bits) - 1
    normal = select(y < dtype.smallest_normal, y / dtype.epsilon, y)
    fraction = bitcast(normal, unsigned) & fraction_mask

    def reduce(_trip: Value, rest: Value) -> list[Value]:
        floored = select(rest < dtype.smallest_normal, dtype.smallest_normal, rest)
        aligned = bitcast(bitcast(floored, unsigned) & ~fraction_mask | fraction, dtype)
        multiple = aligned * 2.0**-bits_per_trip
        return [_step(rest, select(multiple > y, multiple, y))]

    trips = (2 * dtype.exponent_bias + dtype.fraction_bits) // bits_per_trip + 2
    return repeat(trips, [x], reduce, lambda rest: wanted & (rest >= y))[0]
