"""The dtypes by NumPy's names, with rounding and spacing on each float format's grid."""

import ml_dtypes
import numpy as np

GROUPS = {
    "B": ("bool",),
    "I": ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    "F": ("float16", "bfloat16", "float32", "float64"),
    "C": ("complex64", "complex128"),
}
HALVES = GROUPS["F"][:2]


def dtype_names(groups):
    """The dtypes that a string such as "I F" or "float32 float64" stands for."""
    return [name for word in groups.split() for name in GROUPS.get(word, (word,))]


ALL = dtype_names("B I F C")


def numpy_dtype(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def group_of(dtype):
    return next(group for group, names in GROUPS.items() if numpy_dtype(dtype).name in names)


def finfo(dtype):
    return ml_dtypes.finfo(numpy_dtype(dtype))


def part_of(dtype):
    return finfo(dtype).dtype


def carrier_of(dtype):
    dtype = numpy_dtype(dtype)
    return np.dtype(np.float32) if dtype.name in HALVES else dtype


def widened(x):
    """`x` with 11 or more spare bits, and room for the square of any value."""
    wider = {"float64": np.longdouble, "complex64": np.complex128, "complex128": np.clongdouble}
    with np.errstate(invalid="ignore"):
        return x.astype(wider.get(x.dtype.name, np.float64))


def join(real, imag):
    """real + i imag, without the multiplication that spoils infinities and signed zeros."""
    real, imag = np.broadcast_arrays(real, imag)
    z = np.empty(real.shape, np.result_type(real, imag, np.complex64))
    z.real, z.imag = real, imag
    return z


def spacing(x, dtype):
    """The gap between values of `dtype` at the magnitude of the wider `x`, were there no top."""
    info = finfo(dtype)
    _, exponent = np.frexp(np.fmax(abs(x), float(info.smallest_normal)))
    return np.ldexp(np.ones_like(x), exponent - 1 - info.nmant)


def round_to(x, dtype):
    """The nearest value of `dtype`, ties to even. Library casts to the halves can round twice."""
    x, dtype = np.asarray(x), numpy_dtype(dtype)
    with np.errstate(all="ignore"):
        if dtype.name in HALVES:
            step = spacing(x, dtype)
            x = np.where(np.isfinite(x), np.rint(x / step) * step, x).astype(np.float32)
        return x.astype(dtype)


def bits(x):
    return x.view(f"u{x.itemsize}")


def ordinal(x):
    """Each float's place among its format's values, with both zeros at 0."""
    signed = x.view(f"i{x.itemsize}").astype(np.int64)
    return np.where(signed < 0, -(signed & (1 << 8 * x.itemsize - 1) - 1), signed)


def stepped(x, steps):
    """`x` moved by a number of representable values, stopping at the infinities."""
    top = ordinal(np.array(np.inf, x.dtype))
    place = np.clip(ordinal(x) + steps, -top, top)
    magnitude = abs(place).astype(f"u{x.itemsize}").view(x.dtype)
    return np.where(place < 0, -magnitude, magnitude)


def same_bits(a, b):
    """Lane by lane, NaN payloads aside."""
    if a.dtype.kind == "c":
        return same_bits(a.real, b.real) & same_bits(a.imag, b.imag)
    with np.errstate(invalid="ignore"):
        return (bits(a) == bits(b)) | ((a != a) & (b != b))
