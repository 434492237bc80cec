"""Taking floats apart and putting them together."""

from typing import NamedTuple

from compiler.dtypes import DType
from compiler.ir.machine import bitcast, fma, select
from compiler.ir.value import Value, const, to_bits


def bits_of(x: Value) -> Value:
    return bitcast(x, x.dtype.unsigned)


def sign_mask(dtype: DType) -> int:
    return 1 << dtype.bits - 1


def has_sign_bit(x: Value) -> Value:
    """True for -0 too. It differs between devices for a NaN."""
    return bitcast(x, x.dtype.signed) < 0


def flip_sign(x: Value, bits: Value) -> Value:
    """-x where the top one of `bits` is set."""
    return bitcast(bits_of(x) ^ (bits & sign_mask(x.dtype)), x.dtype)


def at_most(x: Value, limit: float) -> Value:
    """The lesser of x and a limit. It keeps NaN, and is cheaper than `minimum`."""
    return select(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return select(x < limit, limit, x)


class Whole(NamedTuple):
    """A whole number as a float, and as the low bits of an unsigned integer."""

    value: Value
    bits: Value


def nearest_whole(x: Value, factor: float, offset: int = 0) -> Whole:
    """x * factor rounded to a whole number, with `offset` added to its `bits` only.

    Adding a large constant leaves no room for a fraction, which is cheaper than a conversion and
    has no undefined case. The product must be below a quarter of 1 / epsilon.
    """
    shifter = 1.5 / x.dtype.epsilon + offset
    shifted = fma(x, factor, shifter)
    return Whole(shifted - shifter, bits_of(shifted))


def power_of_two(biased: Value, dtype: DType) -> Value:
    """The float whose exponent field is the low bits of `biased`."""
    return bitcast(biased << dtype.fraction_bits, dtype)


def scale(x: Value, twice_biased: Value) -> Value:
    """x * 2^n, given n + 2 * bias in the low bits, for |n| < 2 * bias - 1.

    Two factors reach the subnormals and infinity; for x near 1 only the second one rounds.
    """
    first, second = _two_factors(twice_biased, x.dtype)
    return x * first * second


def scale_tiny(x: Value, twice_biased: Value) -> Value:
    """As `scale`, for an x that may be so small that both products round.

    The other order of the factors hides it from `scaled_by`. One instruction would round only
    once, and so give other bits than the devices that lack it.
    """
    first, second = _two_factors(twice_biased, x.dtype)
    return x * second * first


def _two_factors(twice_biased: Value, dtype: DType) -> tuple[Value, Value]:
    first = twice_biased >> 1 << dtype.fraction_bits
    second = (twice_biased << dtype.fraction_bits) - first
    return bitcast(first, dtype), bitcast(second, dtype)


def scaled_by(product: Value) -> tuple[Value, Value] | None:
    """Recognises `scale` by the bits of a `nearest_whole`. Gives its x, and its n as a float."""
    match product.args:
        case Value("mul", (x, _)), Value("bitcast", (Value("sub", (Value("shl", (bits, _)), _)),)):
            shifter = const(1.5 / x.dtype.epsilon + 2 * x.dtype.exponent_bias, x.dtype)
            match bits:
                case Value("bitcast", (Value("fma") as shifted,)) if shifted.args[2] is shifter:
                    return (x, shifted - shifter) if scale(x, bits) is product else None
    return None


def is_positive_normal(x: Value) -> Value:
    smallest = to_bits(x.dtype.smallest_normal, x.dtype)
    return bits_of(x) - smallest <= to_bits(x.dtype.largest, x.dtype) - smallest


def split_exponent(x: Value, start: float) -> tuple[Value, Value]:
    """The floats m and e with x = m * 2^e and start <= m < 2 * start, for 1/2 < start <= 1.

    They are finite for any x, and right for a positive normal one.
    """
    dtype = x.dtype
    start_bits = to_bits(start, dtype)
    moved = bits_of(x) + (to_bits(1.0, dtype) - start_bits)
    mantissa = bitcast((moved & (1 << dtype.fraction_bits) - 1) + start_bits, dtype)
    shifter = 1 / dtype.epsilon
    shifted = bitcast(moved >> dtype.fraction_bits | to_bits(shifter, dtype), dtype)
    return mantissa, shifted - (shifter + dtype.exponent_bias)
