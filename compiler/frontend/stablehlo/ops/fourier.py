"""Fourier transforms, as small matrix products."""

import math
from collections.abc import Sequence

from compiler.dtypes import FLOAT64, INT64, sized
from compiler.frontend.arrays.tracing import op
from compiler.frontend.stablehlo.ops.elementwise import conj, real
from compiler.frontend.stablehlo.table import rule
from compiler.frontend.stablehlo.tensors import (
    cast,
    iota,
    padded_along,
    reshape,
    scalar,
    sliced_along,
    swapped,
    transpose,
)
from compiler.ir.value import Value

# A transform up to this long is one matrix product. Longer ones split into such factors.
_LONGEST_DIRECT = 64


@rule("fft")
def fft(x: Value, *, fft_type: str, fft_length: Sequence[int]) -> Value:
    rank, sign = len(x.shape), 1 if fft_type.startswith("I") else -1
    last, length = rank - 1, fft_length[-1]
    x = cast(x, sized("complex", 2 * x.dtype.part.bits))
    if fft_type == "RFFT":
        x = sliced_along(_transform(x, sign), last, 0, length // 2 + 1)
    for axis in range(rank - len(fft_length), rank - fft_type.endswith("RFFT")):
        order = [{axis: last, last: axis}.get(at, at) for at in range(rank)]
        x = transpose(_transform(transpose(x, order), sign), order)
    if fft_type == "IRFFT":
        mirror = op("ReverseV2", conj(sliced_along(x, last, 1, (length + 1) // 2)), axis=last)
        x = real(_transform(op("ConcatV2", x, mirror, axis=last), sign))
    return op("Mul", x, 1 / max(1, math.prod(fft_length))) if sign > 0 else x


def _transform(x: Value, sign: int) -> Value:
    """Along the last axis, unscaled, by Cooley and Tukey's splitting."""
    *batch, size = x.shape
    if size <= _LONGEST_DIRECT:
        return op("MatMul", x, _twiddles(x, size, size, sign, size)) if size > 1 else x
    factors = (n for n in range(_LONGEST_DIRECT // 4, 1, -1) if size % n == 0)
    if (first := next(factors, None)) is None:
        return _by_convolution(x, sign)
    rest = size // first
    grid = reshape(x, [math.prod(batch), first, rest])
    grid = op("MatMul", _twiddles(x, first, first, sign, first), grid)
    grid = _transform(op("Mul", grid, _twiddles(x, first, rest, sign, size)), sign)
    return reshape(swapped(grid), x.shape)


def _by_convolution(x: Value, sign: int) -> Value:
    """Bluestein's form, for a length with no small factor: a convolution at a power of two."""
    size, last = x.shape[-1], len(x.shape) - 1
    longer = 1 << (2 * size - 2).bit_length()
    places = iota([longer], 0, INT64)
    distances = op("Minimum", places, op("Sub", longer, places))
    chirp = _turned(x, op("Square", distances), sign, 2 * size)
    near = sliced_along(chirp, 0, 0, size)
    signal = padded_along(op("Mul", x, near), scalar(0, x.dtype), last, 0, longer - size)
    spectrum = op("Mul", _transform(signal, -1), _transform(conj(chirp), -1))
    convolved = sliced_along(_transform(spectrum, 1), last, 0, size)
    return op("Mul", op("Mul", convolved, near), 1 / longer)


def _twiddles(like: Value, rows: int, columns: int, sign: int, period: int) -> Value:
    steps = op("Mul", iota([rows, 1], 0, INT64), iota([columns], 0, INT64))
    return _turned(like, steps, sign, period)


def _turned(like: Value, steps: Value, sign: int, period: int) -> Value:
    """exp(2 pi i sign steps / period), from angles in float64."""
    turns = cast(op("TruncateMod", steps, period), FLOAT64)
    angles = op("Mul", turns, sign * 2 * math.pi / period)
    return cast(op("Complex", op("Cos", angles), op("Sin", angles)), like.dtype)
