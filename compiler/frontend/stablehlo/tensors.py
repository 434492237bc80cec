"""The forms of rounding, slicing, padding and ordering that StableHLO's ops share."""

import math
from collections.abc import Sequence

from compiler.dtypes import BOOLEAN, INT64, UINT64, DType
from compiler.frontend.tensors import broadcast_to, cast, positions_on, reshaped, select
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import is_same_formula
from compiler.ir.value import Value

Integers = Sequence[int]
Paddings = Sequence[Sequence[int]]


def request_operand(position: int) -> Value:
    given = current().inputs[position]
    assert given.dtype, "a model's operands are typed"
    return current().builder.input(position, given.dtype, given.shape or ())


def converted(x: Value, dtype: DType) -> Value:
    """As `cast`, but a half that keeps its dtype is not rounded again."""
    return x if x.dtype is dtype else cast(x, dtype)


def rounded_to_dtype(x: Value) -> Value:
    """Rounds a half, which our ops would otherwise keep as float32 until it is cast."""
    return cast(x, x.dtype)


def before_rounding(x: Value) -> Value:
    return x.args[0] if x.op == "Cast" and x.args[0].dtype is x.dtype else x


def sizes_at(x: Value, axes: Sequence[int]) -> list[int]:
    return [x.shape[axis] for axis in axes]


def flat_iota(shape: Sequence[int], dtype: DType | None = None) -> Value:
    return reshaped(positions_on([math.prod(shape)], 0, dtype), shape)


def clamped_indices(indices: Value, least: int, most: int, dtype: DType) -> Value:
    """Clamps indices of any integer type, and converts them to a `dtype` that holds the limits."""
    if indices.dtype is UINT64:
        indices = op("Minimum", indices, INT64.max)
    wide = converted(indices, dtype if indices.dtype.max <= dtype.max else INT64)
    return converted(op("ClipByValue", wide, least, most), dtype)


def sliced(x: Value, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> Value:
    spans = zip(starts, stops, steps, x.shape, strict=True)
    if all(start == 0 and step == 1 and is_same_formula(stop, n) for start, stop, step, n in spans):
        return x
    ends = [
        None if is_same_formula(stop, size) else stop
        for stop, size in zip(stops, x.shape, strict=True)
    ]
    return op("StridedSlice", x, begin=tuple(starts), end=ends, strides=tuple(steps))


def sliced_along(x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
    spans = [(start, stop, step) if i == axis else (0, n, 1) for i, n in enumerate(x.shape)]
    return sliced(x, *zip(*spans, strict=True))


def dilated_and_padded(
    x: Value, fill: Value, paddings: Paddings, dilations: Sequence[int] = ()
) -> Value:
    """Spreads the elements of `x` out by `dilations`, and then pads or crops it."""
    if any(step != 1 for step in dilations):
        pairs = zip(x.shape, dilations, strict=True)
        spread = broadcast_to(fill, [(n - 1) * step + 1 if n else 0 for n, step in pairs])
        whole = [None] * len(x.shape)
        x = op("TensorStridedSliceUpdate", spread, x, begin=whole, end=whole, strides=dilations)
    if all(is_same_formula(amount, 0) for pair in paddings for amount in pair):
        return x
    return op("PadV2", x, fill, paddings=paddings)


def padded_along(x: Value, fill: Value, axis: int, before: int, after: int) -> Value:
    return dilated_and_padded(
        x, fill, [(before, after) if i == axis else (0, 0) for i in range(len(x.shape))]
    )


def in_total_order(x: Value) -> Value:
    """Maps floats to integers that sort as IEEE 754's totalOrder, and bools to 0 and 1."""
    if x.dtype.kind != "float":
        return converted(x, x.dtype.unsigned) if x.dtype is BOOLEAN else x
    bits = op("Bitcast", x, to=x.dtype.signed)
    return select(op("Less", bits, 0), op("BitwiseXor", bits, bits.dtype.max), bits)
