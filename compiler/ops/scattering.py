"""Ops that write by index. Updates at one position are applied in their order."""

import math

from compiler.dtypes import ALL, BOOL, NUMBER, REAL, UINT8, DType
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import Span, check, index_dtype, take_span, wrapped
from compiler.ir.hlo.ordering import Update, scatter
from compiler.ir.hlo.tensor import cast, count, reshape
from compiler.ir.machine import bitcast, convert, select
from compiler.ir.value import Value, broadcast, const, padded
from compiler.ops.attributes import ScatterMode, Whole, checked_sizes
from compiler.ops.table import Indices, op

_ON_BOOL: dict[Update, Update] = {"add": "max", "mul": "min"}


@op("TensorScatterUpdate", ALL, elementwise=False, widens_halves=False)
def scatter_update(
    tensor: Value, indices: Indices, updates: Value, *, mode: ScatterMode = "error"
) -> Value:
    """The tensor with updates for the slices that GatherNd would read. The last write wins."""
    return _scatter_nd(tensor, indices, updates, "replace", mode)


@op("TensorScatterAdd", ALL, max_ulps=None, elementwise=False, widens_halves=False)
def scatter_add(
    tensor: Value, indices: Indices, updates: Value, *, mode: ScatterMode = "error"
) -> Value:
    """The tensor with updates added to the slices that GatherNd would read, one after another."""
    return _scatter_nd(tensor, indices, updates, "add", mode)


@op("TensorScatterMul", ALL, max_ulps=None, elementwise=False, widens_halves=False)
def scatter_mul(
    tensor: Value, indices: Indices, updates: Value, *, mode: ScatterMode = "error"
) -> Value:
    """The tensor with the slices that GatherNd would read multiplied by updates, in turn."""
    return _scatter_nd(tensor, indices, updates, "mul", mode)


@op("TensorScatterMin", BOOL | REAL, elementwise=False, widens_halves=False)
def scatter_min(
    tensor: Value, indices: Indices, updates: Value, *, mode: ScatterMode = "error"
) -> Value:
    """The tensor with the slices that GatherNd would read lowered to updates. NaN propagates."""
    return _scatter_nd(tensor, indices, updates, "min", mode)


@op("TensorScatterMax", BOOL | REAL, elementwise=False, widens_halves=False)
def scatter_max(
    tensor: Value, indices: Indices, updates: Value, *, mode: ScatterMode = "error"
) -> Value:
    """The tensor with the slices that GatherNd would read raised to updates. NaN propagates."""
    return _scatter_nd(tensor, indices, updates, "max", mode)


@op(
    "UnsortedSegmentSum",
    NUMBER,
    aliases=("segment_sum",),
    max_ulps=None,
    elementwise=False,
    widens_halves=False,
)
def segment_sum(data: Value, segment_ids: Indices, *, num_segments: Whole) -> Value:
    """The sum of the slices of data with each id, in their order. A negative id is dropped."""
    rank = len(segment_ids.shape)
    if data.shape[:rank] != segment_ids.shape:
        raise ProgramError(
            f"the shape of data, {list(data.shape)}, must start with that of segment_ids, "
            f"{list(segment_ids.shape)}"
        )
    shape = (*checked_sizes("num_segments", (num_segments,)), *data.shape[rank:])
    positions, is_outside = wrapped(segment_ids, num_segments)
    is_negative = segment_ids < 0
    positions = _or_dropped(positions, is_outside | is_negative, num_segments)
    positions = check(positions, is_outside & ~is_negative)
    return _scatter_rows(_zeros(data.dtype, shape), 1, positions, data, "add")


def _zeros(dtype: DType, shape: tuple[int, ...]) -> Value:
    return broadcast(cast(const(0, dtype.carrier), dtype), shape)


def _scatter_nd(tensor: Value, indices: Value, updates: Value, update: Update, mode: str) -> Value:
    if not indices.shape:
        raise ProgramError("a scatter's indices need a last axis, which holds each position")
    *own, depth = indices.shape
    depth = int(depth)
    if depth > len(tensor.shape):
        raise ProgramError(f"{depth} indices in a position are too many for {list(tensor.shape)}")
    shape, rows = (*own, *tensor.shape[depth:]), math.prod(tensor.shape[:depth])
    pairs = zip(padded(updates.shape, len(shape)), shape, strict=False)
    if len(updates.shape) > len(shape) or any(a != b and a != 1 for a, b in pairs):
        raise ProgramError(
            f"updates of shape {list(updates.shape)} do not broadcast to {list(shape)}, "
            "the shape of what the indices pick"
        )
    if rows == 0 and 0 not in shape and mode == "error":
        raise ProgramError(f"every index is out of range for {list(tensor.shape)}, which is empty")
    if 0 in shape or rows == 0:
        return tensor
    dtype = index_dtype(rows)
    flat, is_outside = const(0, dtype, tuple(own)), None
    for axis, size in enumerate(tensor.shape[:depth]):
        column = reshape(take_span(indices, len(own), Span(axis, 1)), tuple(own))
        position, misses = wrapped(column, size)
        misses = misses | (column < 0) if mode == "drop" else misses
        position = convert(position, dtype)
        flat = flat * count(size, dtype) + position if axis else position
        is_outside = misses if is_outside is None else is_outside | misses
    if is_outside is not None:
        flat = _or_dropped(flat, is_outside, rows)
        flat = check(flat, is_outside) if mode == "error" else flat
    return _scatter_rows(tensor, depth, flat, broadcast(updates, shape), update)


def _or_dropped(positions: Value, is_dropped: Value, rows: int) -> Value:
    dtype = index_dtype(rows)
    return select(is_dropped, count(rows, dtype), convert(positions, dtype))


def _scatter_rows(
    tensor: Value, depth: int, positions: Value, updates: Value, update: Update
) -> Value:
    """The first `depth` axes number the rows."""
    columns = math.prod(tensor.shape[depth:])
    dtype = UINT8 if tensor.dtype in BOOL else tensor.dtype
    result = scatter(
        cast(tensor, dtype),
        reshape(bitcast(positions, positions.dtype.unsigned), (positions.size,)),
        reshape(cast(updates, dtype), (positions.size, columns)),
        _ON_BOOL.get(update, update) if tensor.dtype in BOOL else update,
    )
    return cast(result, tensor.dtype)
