"""Fourier transforms, in float64. ONNX keeps the parts of complex numbers along a last axis."""

from compiler.dtypes import COMPLEX128, FLOAT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.indexing import slice_axis
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import both, equal, known_number, less, mul
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import iota, reshaped, select
from compiler.frontend.tracing import op
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axis


def _signal(x: Value) -> Value:
    """Real or complex numbers, from a last axis of one part or of both."""
    if x.shape[-1] not in (1, 2):
        raise ProgramError(f"the last axis of {list(x.shape)} must have size 1 or 2")
    x, last = implicit_cast(x, FLOAT64), len(x.shape) - 1
    parts = [reshaped(slice_axis(x, last, at, at + 1), x.shape[:-1]) for at in range(x.shape[-1])]
    return op("Complex", *parts) if parts[1:] else parts[0]


def _forward(signal: Value, axis: int, length: int, onesided: int) -> Value:
    if onesided and signal.dtype.kind == "float":
        return op("RFFT", signal, axis=axis, fft_length=length)
    y = op("FFT", implicit_cast(signal, COMPLEX128), axis=axis, fft_length=length)
    return slice_axis(y, axis, None, length // 2 + 1) if onesided else y


def _as_parts(y: Value, like: Value) -> Value:
    parts = [op("Real", y), op("Imag", y)] if y.dtype.kind == "complex" else [y]
    return implicit_cast(op("Pack", *parts, axis=-1), like.dtype)


@onnx_op("DFT")
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    at = resolve_axis(-2 if axis is None else int(known_number(axis, "the axis")), len(x.shape))
    length = None if dft_length is None else known_number(dft_length, "the length")
    if length is None and x.shape[at] == 0 and not onesided:
        return _as_parts(
            implicit_cast(_signal(x), COMPLEX128), x
        )  # No samples have no frequencies.
    if inverse:
        name = "IRFFT" if onesided else "IFFT"
        return _as_parts(
            op(name, implicit_cast(_signal(x), COMPLEX128), axis=at, fft_length=length), x
        )
    return _as_parts(
        _forward(_signal(x), at, x.shape[at] if length is None else length, onesided), x
    )


@onnx_op("STFT")
def stft(
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    # PyTorch exports a real signal with no axis of parts.
    signal = _signal(x) if len(x.shape) == 3 else implicit_cast(x, FLOAT64)
    length = signal.shape[1] if window is None else window.size
    length = length if frame_length is None else known_number(frame_length, "the frame's length")
    step = known_number(frame_step, "the frames' step")
    frames = op("ExtractWindows", signal, window=(1, length), strides=(1, step))
    frames = reshaped(frames, (*frames.shape[:2], length))
    frames = frames if window is None else mul(frames, implicit_cast(window, frames.dtype))
    y = _forward(frames, 2, length, onesided)
    is_rounded = signal.dtype.kind == "float" and int(length).bit_count() != 1
    return _as_parts(_with_phase_pi(y) if is_rounded else y, x)


def _with_phase_pi(y: Value) -> Value:
    """Gives a negative first bin the least normal float32 as its imaginary part, in place of 0.

    The bin lies on the branch cut of `atan2`. PyTorch gives the phase pi there, but exports a
    formula that gives -pi for an exact 0. ONNX Runtime gives pi too, by the sign of its rounding
    error, unless the length is a power of two. A vocoder that is fed the phase sounds different for
    the two.
    """
    real = op("Real", y)
    is_on_cut = both(equal(iota(y.shape[-1]), 0), less(real, 0))
    return op("Complex", real, select(is_on_cut, 2.0**-126, op("Imag", y)))
