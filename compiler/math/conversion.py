"""Cast between any two dtypes, with one rounding."""

from compiler.dtypes import BFLOAT16, BOOLEAN, FLOAT32, FLOAT64, HALF, INT32, UINT32, DType
from compiler.ir.hlo.tensor import cast
from compiler.ir.machine import bitcast, convert, imag, is_nan, make_complex, ne, real, select
from compiler.ir.value import Value, const


def expand_cast(x: Value, dtype: DType) -> Value:
    if x.dtype in HALF:
        return cast(convert(x, FLOAT32), dtype)
    if dtype is BOOLEAN:
        return ne(x, 0)
    if dtype.kind == "complex":
        re, im = (real(x), imag(x)) if x.dtype.kind == "complex" else (x, const(0, dtype.part))
        return make_complex(cast(re, dtype.part), cast(im, dtype.part))
    if x.dtype.kind == "complex":
        return cast(real(x), dtype)
    if dtype in HALF:
        return convert(_float32_that_rounds_alike(x, dtype), dtype)
    if x.dtype.kind == "float" and dtype.is_integer:
        return _saturate(x, dtype)
    return convert(x, dtype)


def _saturate(x: Value, dtype: DType) -> Value:
    if dtype.bits < 32:
        clamped = select(x < dtype.max, x, dtype.max)
        clamped = select(clamped > dtype.min, clamped, dtype.min)
        return convert(convert(select(is_nan(x), 0, clamped), INT32), dtype)
    below = select(is_nan(x), 0, const(dtype.min, dtype))
    return select(x >= dtype.max + 1, dtype.max, select(x > dtype.min, convert(x, dtype), below))


def _float32_that_rounds_alike(x: Value, half: DType) -> Value:
    """A float32 that rounds to the same half as x does.

    Rounding to odd keeps in the last bit whether anything was lost, so it never makes a tie.
    """
    # Integers that float32 must round overflow float16 anyway.
    if x.dtype.is_integer and x.dtype.bits >= 32 and half is BFLOAT16:
        x = _shortened_to_odd(x)
    if x.dtype is not FLOAT64:
        return convert(x, FLOAT32)
    nearest = convert(x, FLOAT32)
    back, bits = convert(nearest, FLOAT64), bitcast(nearest, UINT32)
    truncated = select(abs(back) > abs(x), bits - 1, bits)
    return bitcast(select(ne(back, x), truncated | 1, truncated), FLOAT32)


def _shortened_to_odd(x: Value) -> Value:
    """An integer that is too long for float32 keeps between 11 and 24 bits."""
    magnitude = x ^ x >> x.dtype.bits - 1 if x.dtype.kind == "signed" else x
    low = const(0, x.dtype)
    for length in range(24, x.dtype.bits, 14):
        low = select(magnitude >= 2**length, const(2 ** (length - 10) - 1, x.dtype), low)
    return (x | (x & low) + low) & ~low


def round_to_bfloat16(x: Value) -> Value:
    """float32 to bfloat16 in integers, for targets whose own instruction is absent or flushes."""
    bits = bitcast(x, UINT32)
    rounded = select(is_nan(x), bits | 0x40_0000, bits + 0x7FFF + (bits >> 16 & 1))
    return bitcast(convert(rounded >> 16, BFLOAT16.unsigned), BFLOAT16)


def widen_bfloat16(x: Value) -> Value:
    return bitcast(convert(bitcast(x, BFLOAT16.unsigned), UINT32) << 16, FLOAT32)
