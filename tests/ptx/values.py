"""PTX types as NumPy types. A register is an array with one element per lane, or one for all.

A float32 array is always the result of arithmetic; whatever only moves data keeps it as bits.
So a NaN can take the GPU's one bit pattern late, when its bits are first looked at.
"""

import functools

import ml_dtypes
import numpy as np

from tests.ptx.errors import UnsupportedError

WARP = 32

PRED = np.dtype(bool)
U8, U16, U32, U64 = map(np.dtype, ("u1", "u2", "u4", "u8"))
F16, BF16, F32, F64 = map(np.dtype, ("f2", ml_dtypes.bfloat16, "f4", "f8"))
UNSIGNED = {dtype.itemsize: dtype for dtype in (U8, U16, U32, U64)}

TYPES = {
    "pred": PRED,
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "f64": F64,
    **{f"{kind}{8 * size}": dtype for size, dtype in UNSIGNED.items() for kind in "bu"},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
}

# A NaN in every float type, so that it shows in whatever is computed from it.
POISON = 0xFF


def bits_type(dtype):
    return dtype if dtype is PRED else UNSIGNED[dtype.itemsize]


def poisoned(count, dtype):
    if dtype is PRED:
        return np.ones(count, PRED)
    return np.full(count * dtype.itemsize, POISON, U8).view(dtype)


def reinterpret(value, dtype):
    """The same bits as another type. A narrower one takes the low bits, as `st` and `cvt` do."""
    if value.dtype is dtype:
        return value
    if value.dtype is F32:
        value = np.where(value != value, 0x7FFFFFFF, value.view(U32))
    if value.itemsize > dtype.itemsize:
        value = value.view(bits_type(value.dtype)).astype(bits_type(dtype))
    elif value.itemsize < dtype.itemsize:
        raise UnsupportedError(f"a register of {value.itemsize} bytes is read as {dtype}")
    return value.view(dtype)


def extended(value, register):
    """An integer in a wider register, with its sign if it has one."""
    return value if value.itemsize == register.itemsize else value.astype(register)


@functools.lru_cache(maxsize=1 << 14)
def immediate(text, dtype):
    number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.removesuffix("U"), 0)
    if dtype is PRED:
        return np.array([number != 0])
    return np.array([number % (1 << 8 * dtype.itemsize)], bits_type(dtype)).view(dtype)
