"""Ops that change or depend on the layout of axes."""

import functools
import math
import operator

from compiler.dtypes import ALL, NUMBER, DType
from compiler.errors import ProgramError, quoted
from compiler.ir.hlo import tensor
from compiler.ir.hlo.movement import Span, concatenate, take_span
from compiler.ir.machine import bitcast, convert, make_complex, parts_of
from compiler.ir.value import Value
from compiler.ops.attributes import Axes, Axis, DataFormat, Numbers, ResultType, resolve_axes
from compiler.ops.table import op


@op("Reshape", ALL, elementwise=False)
def reshape(input: Value, *, shape: Numbers) -> Value:
    """The same elements in another shape, in which one size may be -1."""
    known = math.prod(size for size in shape if size != -1)
    if shape.count(-1) > 1 or any(size < -1 for size in shape):
        raise ProgramError(
            f"shape {quoted(list(shape))} may hold one -1 and no other negative size"
        )
    resolved = tuple(input.size // known if size == -1 and known else size for size in shape)
    if math.prod(resolved) != input.size or -1 in resolved:
        raise ProgramError(
            f"cannot reshape {list(input.shape)} ({input.size} elements) to {quoted(list(shape))}"
        )
    return tensor.reshape(input, resolved)


@op("ExpandDims", ALL, aliases=("unsqueeze",), elementwise=False)
def expand_dims(input: Value, *, axis: Axis) -> Value:
    """The input with a new axis of size 1."""
    (at,) = resolve_axes((axis,), len(input.shape) + 1)
    return tensor.reshape(input, (*input.shape[:at], 1, *input.shape[at:]))


@op("Squeeze", ALL, elementwise=False)
def squeeze(input: Value, *, axis: Axes = None) -> Value:
    """The input without the given axes of size 1; by default, without any."""
    shape = input.shape
    axes = resolve_axes(axis or None, len(shape))
    if axis and any(shape[at] != 1 for at in axes):
        raise ProgramError(f"cannot squeeze axis {list(axis)} of {list(shape)}: its size is not 1")
    kept = tuple(size for at, size in enumerate(shape) if at not in axes or size != 1)
    return tensor.reshape(input, kept)


@op("Bitcast", NUMBER, elementwise=False, widens_halves=False)
def reinterpret(input: Value, *, to: ResultType) -> Value:
    """The same bytes as another dtype. A narrower one adds a last axis; a wider one takes it."""
    if to not in NUMBER:
        raise ProgramError(f"Bitcast gives numbers, not {to}: compare with 0 instead")
    shape, ratio = input.shape, to.bits // input.dtype.bits
    if ratio > 1 and shape[-1:] != (ratio,):
        raise ProgramError(
            f"one {to} takes {ratio} of {input.dtype}, so {list(shape)} must end in {ratio}"
        )
    rank = len(shape) - (ratio > 1)
    pieces = [input] if ratio <= 1 else [take_span(input, rank, Span(i, 1)) for i in range(ratio)]
    words = [
        tensor.reshape(bitcast(part, part.dtype.unsigned), shape[:rank])
        for piece in pieces
        for part in parts_of(piece)
    ]
    parts = _regrouped(words, to.part.unsigned)
    if to.kind == "complex":
        floats = [bitcast(word, to.part) for word in parts]
        parts = [make_complex(*pair) for pair in zip(floats[::2], floats[1::2], strict=True)]
    if len(parts) > 1:
        parts = [concatenate([tensor.reshape(part, (*shape, 1)) for part in parts], len(shape))]
    return bitcast(parts[0], to)


def _regrouped(words: list[Value], dtype: DType) -> list[Value]:
    """The same little-endian bits, as unsigned words of another width."""
    bits = words[0].dtype.bits
    if bits >= dtype.bits:
        return [convert(word >> at, dtype) for word in words for at in range(0, bits, dtype.bits)]
    shifted = [
        convert(word, dtype) << number * bits % dtype.bits for number, word in enumerate(words)
    ]
    each = dtype.bits // bits
    return [
        functools.reduce(operator.or_, shifted[i : i + each]) for i in range(0, len(words), each)
    ]


@op("BiasAdd", NUMBER, elementwise=False)
def bias_add(value: Value, bias: Value, *, data_format: DataFormat = "NHWC") -> Value:
    """The value plus a bias along its channels: the last axis for NHWC, axis 1 for NCHW."""
    axis = _channel_axis(value, data_format)
    if bias.shape != (value.shape[axis],):
        raise ProgramError(
            f"the bias must have shape [{value.shape[axis]}], the channels of "
            f"{list(value.shape)} in {data_format}, not {list(bias.shape)}"
        )
    return value + tensor.reshape(bias, bias.shape + (1,) * (len(value.shape) - axis - 1))


@op("BiasAddV1", NUMBER, elementwise=False)
def bias_add_v1(value: Value, bias: Value, *, data_format: DataFormat = "NHWC") -> Value:
    """The same as BiasAdd."""
    return bias_add(value, bias, data_format=data_format)


@op("BiasAddGrad", NUMBER, max_ulps=None, elementwise=False)
def bias_add_grad(out_backprop: Value, *, data_format: DataFormat = "NHWC") -> Value:
    """The sum over every axis but the channels."""
    channels = _channel_axis(out_backprop, data_format)
    axes = tuple(axis for axis in range(len(out_backprop.shape)) if axis != channels)
    return tensor.reduce(out_backprop, "add", axes)


def _channel_axis(value: Value, data_format: str) -> int:
    if len(value.shape) < 2:
        raise ProgramError(f"a bias needs a value of rank 2 or more, not shape {list(value.shape)}")
    return len(value.shape) - 1 if data_format == "NHWC" else 1
