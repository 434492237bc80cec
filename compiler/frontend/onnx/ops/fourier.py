"""Fourier transforms, as products with matrices of roots of unity, in complex128."""

import math

from compiler.dtypes import COMPLEX128, FLOAT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.conversion import iota, reshaped
from compiler.frontend.arrays.indexing import along
from compiler.frontend.arrays.tracing import op
from compiler.frontend.functions.moving import flip, matrix_transpose, moveaxis
from compiler.frontend.onnx.ops.common import cast, div, mul, number_of
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axis

# A longer transform is split in two, if its length has factors.
_LONGEST_DIRECT = 64


def _roots(rows: int, columns: int, length: int, sign: int) -> Value:
    turns = op("FloorMod", mul(reshaped(iota(rows), (rows, 1)), iota(columns)), length)
    angle = mul(cast(turns, FLOAT64), sign * 2 * math.pi / length)
    return op("Complex", op("Cos", angle), op("Sin", angle))


def _transform(x: Value, sign: int) -> Value:
    """Along the last axis, by Cooley and Tukey's splitting."""
    batch, length = x.shape[:-1], int(x.shape[-1])
    factors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    if length <= _LONGEST_DIRECT or not factors:
        return op("MatMul", x, _roots(length, length, length, sign))
    short, long = factors[-1], length // factors[-1]
    inner = _transform(matrix_transpose(reshaped(x, (-1, short, long))), sign)
    outer = _transform(matrix_transpose(mul(inner, _roots(long, short, length, sign))), sign)
    return reshaped(matrix_transpose(outer), (*batch, length))


def _as_complex(x: Value) -> Value:
    """From a last axis of one real part, or of both parts."""
    if x.shape[-1] not in (1, 2):
        raise ProgramError(f"the last axis of {list(x.shape)} must have size 1 or 2")
    last = len(x.shape) - 1
    parts = [cast(along(x, last, at, at + 1), FLOAT64) for at in range(x.shape[-1])]
    return reshaped(
        op("Complex", *parts) if parts[1:] else cast(parts[0], COMPLEX128), x.shape[:-1]
    )


def _with_length(x: Value, length: int) -> Value:
    return op("Pad", x, paddings=[*[(0, 0)] * (len(x.shape) - 1), (0, length - x.shape[-1])])


def _parts(x: Value, like: Value) -> Value:
    return cast(op("Pack", op("Real", x), op("Imag", x), axis=-1), like.dtype)


@onnx_op("DFT")
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    at = resolve_axis(-2 if axis is None else int(number_of(axis, "the axis")), len(x.shape))
    signal, last = moveaxis(_as_complex(x), (at,), (-1,)), len(x.shape) - 2
    is_to_real = inverse and onesided
    length = 2 * (x.shape[at] - 1) if is_to_real else x.shape[at]
    length = length if dft_length is None else number_of(dft_length, "the length")
    if is_to_real:
        half = _with_length(signal, length // 2 + 1)
        mirrored = op("Conj", flip(along(half, last, 1, (length + 1) // 2), (last,)))
        signal = op("ConcatV2", half, mirrored, axis=-1)
    y = _transform(_with_length(signal, length), 1 if inverse else -1)
    y = div(y, int(length)) if inverse else _with_length(y, length // 2 + 1) if onesided else y
    parts = _parts(moveaxis(y, (-1,), (at,)), x)
    return along(parts, last + 1, None, 1) if is_to_real else parts


@onnx_op("STFT")
def stft(
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    signal = _as_complex(x) if len(x.shape) == 3 else cast(x, COMPLEX128)  # As PyTorch exports it.
    length = signal.shape[1] if window is None else window.size
    length = length if frame_length is None else number_of(frame_length, "the frame's length")
    step = number_of(frame_step, "the frames' step")
    frames = op("ExtractWindows", signal, window=(1, length), strides=(1, step))
    frames = reshaped(frames, (*frames.shape[:2], length))
    y = _transform(frames if window is None else mul(frames, cast(window, COMPLEX128)), -1)
    return _parts(_with_length(y, length // 2 + 1) if onesided else y, x)
