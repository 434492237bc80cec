"""Discrete Fourier transforms along one axis."""

import functools
import math
from collections.abc import Callable

from compiler.dtypes import COMPLEX, FLOAT, FLOAT64, HALF
from compiler.errors import LimitError, ProgramError
from compiler.ir.hlo.movement import Span, pad, take_span
from compiler.ir.hlo.tensor import count, reshape
from compiler.ir.machine import convert, sqrt
from compiler.ir.value import Value, const
from compiler.math import fourier
from compiler.ops.attributes import Axis, Norm, OptionalWhole, resolve_axis
from compiler.ops.table import op

# Squares of positions must fit int64.
_LONGEST = 2**30

fourier_op = functools.partial(op, max_ulps=None, elementwise=False)


@fourier_op("FFT", COMPLEX)
def fft(
    input: Value, *, axis: Axis = -1, fft_length: OptionalWhole = None, norm: Norm = "backward"
) -> Value:
    """The discrete Fourier transform of the input, which is first cut or padded to fft_length."""
    length = _length(input, axis, fft_length)
    result = _along(input, axis, length, lambda x: fourier.transform(x, -1))
    return _normalised(result, length, norm, "forward")


@fourier_op("IFFT", COMPLEX)
def inverse_fft(
    input: Value, *, axis: Axis = -1, fft_length: OptionalWhole = None, norm: Norm = "backward"
) -> Value:
    """The inverse of FFT."""
    length = _length(input, axis, fft_length)
    result = _along(input, axis, length, lambda x: fourier.transform(x, 1))
    return _normalised(result, length, norm, "backward")


@fourier_op("RFFT", FLOAT - HALF)
def real_fft(
    input: Value, *, axis: Axis = -1, fft_length: OptionalWhole = None, norm: Norm = "backward"
) -> Value:
    """The first fft_length // 2 + 1 frequencies of FFT, for a real input."""
    length = _length(input, axis, fft_length)
    return _normalised(_along(input, axis, length, fourier.real_transform), length, norm, "forward")


@fourier_op("IRFFT", COMPLEX)
def inverse_real_fft(
    input: Value, *, axis: Axis = -1, fft_length: OptionalWhole = None, norm: Norm = "backward"
) -> Value:
    """The inverse of RFFT. For m frequencies, fft_length is by default 2 * (m - 1)."""
    if fft_length is None:
        fft_length = 2 * (input.shape[resolve_axis(axis, len(input.shape))] - 1)
    length = _length(input, axis, fft_length)
    result = _along(input, axis, length // 2 + 1, lambda x: fourier.transform_to_real(x, length))
    return _normalised(result, length, norm, "backward")


def _length(x: Value, axis: int, given: int | None) -> int:
    """The passes depend on its factors, so each length has a plan of its own."""
    at = resolve_axis(axis, len(x.shape))
    length = int(x.shape[at] if given is None else given)
    if length < 1:
        raise ProgramError(f"a Fourier transform needs a length of at least 1, not {length}")
    if length > _LONGEST:
        raise LimitError(f"a Fourier transform's length of {length} is over the limit of 2^30")
    return length


def _along(x: Value, axis: int, size: int, transform: Callable[[Value], Value]) -> Value:
    """Apply a transform to an axis that is cut, or padded with zeros, to this size."""
    at = resolve_axis(axis, len(x.shape))
    before, own, after = x.shape[:at], x.shape[at], x.shape[at + 1 :]
    x = reshape(x, (math.prod(before), own, math.prod(after)))
    if own < size:
        x = pad(x, [(0, 0), (0, size - own), (0, 0)], const(0, x.dtype))
    x = transform(reshape(take_span(x, 1, Span(0, size)), (x.shape[0], size, x.shape[2])))
    return reshape(x, (*before, x.shape[1], *after))


def _normalised(x: Value, length: int, norm: str, direction: str) -> Value:
    if norm not in (direction, "ortho"):
        return x
    divisor = convert(count(length), FLOAT64)
    factor = 1 / (sqrt(divisor) if norm == "ortho" else divisor)
    return fourier.scaled(x, convert(factor, x.dtype.part))
