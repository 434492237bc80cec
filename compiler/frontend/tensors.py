"""Short forms of the ops that every front end uses.

A call that would change nothing adds no node, so that passes can still match patterns. Sizes are
compared by formula, as comparing values would tie the plan to whether two happen to be equal.
"""

from collections.abc import Sequence

from compiler.dtypes import INT64, DType
from compiler.frontend.extents import Extent, bound_of
from compiler.frontend.tracing import current, op
from compiler.ir.hlo.movement import index_dtype
from compiler.ir.sizes import is_same_formula
from compiler.ir.value import Number, Value
from compiler.ops.attributes import resolve_axis


def scalar(number: Number, dtype: DType) -> Value:
    return current().builder.scalar(number, dtype)


def full(number: Number, dtype: DType, shape: Sequence[int]) -> Value:
    return broadcast_to(scalar(number, dtype), shape)


def cast(x: Value, dtype: DType) -> Value:
    """The op Cast. It is kept from a half to the same half, as it rounds what float32 computed."""
    return x if x.dtype is dtype is dtype.carrier else op("Cast", x, to=dtype)


def reshaped(x: Value, shape: Sequence[int]) -> Value:
    return x if _has_shape(x, shape) else op("Reshape", x, shape=shape)


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    return x if _has_shape(x, shape) else op("BroadcastTo", x, shape=shape)


def _has_shape(x: Value, shape: Sequence[int]) -> bool:
    return len(x.shape) == len(shape) and all(map(is_same_formula, x.shape, shape))


def permuted(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else op("Transpose", x, perm=order)


def swapped(x: Value) -> Value:
    """`x` with its last two axes exchanged."""
    return current().builder.swapped(x)


def on_axis(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return reshaped(vector, (vector.size, *[1] * (rank - 1 - resolve_axis(axis, rank))))


def iota(count: int, start: int = 0, dtype: DType = INT64) -> Value:
    if isinstance(count, Extent):
        builder = current().builder
        return builder.shaped(iota(count.bound, start, dtype), (builder.dense(count),))
    return op("Range", start=start, limit=start + count, dtype=dtype)


def positions_on(shape: Sequence[int], axis: int, dtype: DType | None = None) -> Value:
    """The positions along an axis, to broadcast to `shape`, by default in the narrowest dtype."""
    line = iota(shape[axis], dtype=index_dtype(bound_of(shape[axis])))
    return on_axis(cast(line, dtype or line.dtype), axis, len(shape))


def select(condition: Value, x: Value | Number, y: Value | Number) -> Value:
    if x is y and isinstance(x, Value) and condition.shape in ((), x.shape):
        return x
    return op("SelectV2", condition, x, y)


def select_each(condition: Value, xs: Sequence[Value], ys: Sequence[Value]) -> list[Value]:
    return [select(condition, x, y) for x, y in zip(xs, ys, strict=True)]
