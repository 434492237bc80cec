"""Short forms of our ops. Those that would change nothing add no node, so idioms stay visible."""

import math
from collections.abc import Sequence

from compiler.dtypes import BOOLEAN, HALF, INT32, INT64, UINT64, DType
from compiler.frontend.arrays.tracing import current, op
from compiler.ir.value import Number, Value

Paddings = Sequence[Sequence[int]]


def operand(position: int) -> Value:
    given = current().inputs[position]
    assert given.dtype, "a model's operands are typed"
    return current().builder.input(position, given.dtype, given.shape or ())


def scalar(number: Number, dtype: DType) -> Value:
    return current().builder.scalar(number, dtype)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else op("Cast", x, to=dtype)


def rounded(x: Value) -> Value:
    """Our ops carry a half as float32 until it is cast."""
    return op("Cast", x, to=x.dtype) if x.dtype in HALF else x


def unrounded(x: Value) -> Value:
    return x.args[0] if x.op == "Cast" and x.args[0].dtype is x.dtype else x


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else op("Reshape", x, shape=tuple(shape))


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else op("BroadcastTo", x, shape=tuple(shape))


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else op("Transpose", x, perm=tuple(order))


def swapped(x: Value) -> Value:
    """With its last two axes exchanged."""
    rank = len(x.shape)
    return transpose(x, [*range(rank - 2), rank - 1, rank - 2])


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def sizes_at(x: Value, axes: Sequence[int]) -> list[int]:
    return [x.shape[axis] for axis in axes]


def index_dtype(size: int) -> DType:
    """Holds the sum of any two positions on an axis of this size."""
    return INT32 if size < 2**30 else INT64


def iota(shape: Sequence[int], axis: int, dtype: DType | None = None) -> Value:
    """The positions along an axis, in a shape that broadcasts to `shape`."""
    size = shape[axis]
    line = op("Range", limit=size, dtype=index_dtype(size))
    return reshape(cast(line, dtype or line.dtype), [size, *[1] * (len(shape) - axis - 1)])


def flat_iota(shape: Sequence[int], dtype: DType | None = None) -> Value:
    return reshape(iota([math.prod(shape)], 0, dtype), shape)


def clamped(indices: Value, least: int, most: int, dtype: DType) -> Value:
    """Indices of any integer type, as a `dtype` that holds the limits."""
    if indices.dtype is UINT64:
        indices = op("Minimum", indices, INT64.max)
    wide = cast(indices, dtype if indices.dtype.max <= dtype.max else INT64)
    return cast(op("ClipByValue", wide, least, most), dtype)


def sliced(x: Value, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> Value:
    spans = zip(starts, stops, steps, x.shape, strict=True)
    if all(start == 0 and step == 1 and _same(stop, n) for start, stop, step, n in spans):
        return x
    ends = [None if _same(stop, size) else stop for stop, size in zip(stops, x.shape, strict=True)]
    return op("StridedSlice", x, begin=tuple(starts), end=ends, strides=tuple(steps))


def sliced_along(x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
    spans = [(start, stop, step) if i == axis else (0, n, 1) for i, n in enumerate(x.shape)]
    return sliced(x, *zip(*spans, strict=True))


def _same(size: int, other: int) -> bool:
    """By formula, so that no plan is tied to whether they happen to be equal."""
    difference = size - other
    return type(difference) is int and difference == 0


def padded(x: Value, fill: Value, paddings: Paddings, dilations: Sequence[int] = ()) -> Value:
    """`x` spread out to `dilations`, and then padded or cropped."""
    if any(step != 1 for step in dilations):
        pairs = zip(x.shape, dilations, strict=True)
        spread = broadcast(fill, [(n - 1) * step + 1 if n else 0 for n, step in pairs])
        whole = [None] * len(x.shape)
        x = op("TensorStridedSliceUpdate", spread, x, begin=whole, end=whole, strides=dilations)
    if all(_same(amount, 0) for pair in paddings for amount in pair):
        return x
    return op("PadV2", x, fill, paddings=paddings)


def padded_along(x: Value, fill: Value, axis: int, before: int, after: int) -> Value:
    return padded(x, fill, [(before, after) if i == axis else (0, 0) for i in range(len(x.shape))])


def select(condition: Value, x: Value | Number, y: Value | Number) -> Value:
    return x if x is y and isinstance(x, Value) else op("SelectV2", condition, x, y)


def select_each(condition: Value, xs: Sequence[Value], ys: Sequence[Value]) -> list[Value]:
    return [select(condition, x, y) for x, y in zip(xs, ys, strict=True)]


def ordered(x: Value) -> Value:
    """Signed integers in the order of IEEE 754's totalOrder. Other real numbers are as they are."""
    if x.dtype.kind != "float":
        return cast(x, x.dtype.unsigned) if x.dtype is BOOLEAN else x
    bits = op("Bitcast", x, to=x.dtype.signed)
    return select(op("Less", bits, 0), op("BitwiseXor", bits, bits.dtype.max), bits)
