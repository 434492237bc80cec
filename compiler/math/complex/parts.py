"""Looking at a complex number's two parts together: their class, their scale, their products."""

from compiler.dtypes import sized
from compiler.ir.machine import (
    bitcast,
    copysign,
    imag,
    is_inf,
    is_nan,
    maximum,
    minimum,
    real,
    select,
)
from compiler.ir.value import Value, ValueLike, const
from compiler.math.floats import power_of_two
from compiler.math.wide import Wide, plus, two_product


def parts(z: Value) -> tuple[Value, Value]:
    return real(z), imag(z)


def is_infinite(x: Value, y: Value) -> Value:
    """In C99 one infinite part makes an infinity, even beside a NaN."""
    return is_inf(x) | is_inf(y)


def direction(part: Value) -> Value:
    """One part of the finite number that points the same way as an infinity."""
    return with_sign_of(part, select(is_inf(part), const(1, part.dtype), 0))


def with_sign_of(sign: Value, magnitude: ValueLike) -> Value:
    """`copysign` that reads a NaN as positive, since its sign differs between devices."""
    return copysign(magnitude, select(is_nan(sign), 0, sign))


def shared_exponent(x: Value, y: Value) -> Value:
    """The larger part's binary exponent, kept so that 2^e and 2^-e are both normal."""
    dtype = x.dtype
    field = maximum(bitcast(abs(x), dtype.signed), bitcast(abs(y), dtype.signed))
    biased = minimum(maximum(field >> dtype.fraction_bits, 1), 2 * dtype.exponent_bias - 1)
    return biased - dtype.exponent_bias


def two_to(exponent: Value) -> Value:
    dtype = sized("float", exponent.dtype.bits)
    return power_of_two(exponent + dtype.exponent_bias, dtype)


def near_one(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """The parts over 2^e, or an infinity's direction, and e. Their squares stay in range."""
    exponent, infinite = shared_exponent(x, y), is_infinite(x, y)
    a, b = (select(infinite, direction(part), part * two_to(-exponent)) for part in (x, y))
    return a, b, exponent


def dot(a: Value, b: Value, c: Value, d: Value) -> Wide:
    """a * b + c * d."""
    return plus(two_product(a, b), two_product(c, d))
