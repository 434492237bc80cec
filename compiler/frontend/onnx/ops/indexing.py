"""Gathers and scatters. An index that is out of range is an error."""

from collections.abc import Callable

from compiler.dtypes import BOOLEAN, FLOAT64, INT64, UINT8
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.arrays.distinct import Distinct
from compiler.frontend.arrays.indexing import get_item
from compiler.frontend.arrays.keys import WHOLE
from compiler.frontend.arrays.masks import compressed, nonzero
from compiler.frontend.builder import implicit_cast
from compiler.frontend.extents import Extent, extents_in, storage
from compiler.frontend.known import if_known
from compiler.frontend.onnx.ops.common import add, known_number, less, sub
from compiler.frontend.onnx.ops.moving import onnx_slice
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.onnx.shapes import constant, size_or_length
from compiler.frontend.tensors import (
    broadcast_to,
    cast,
    full,
    on_axis,
    permuted,
    positions_on,
    reshaped,
    select,
)
from compiler.frontend.tracing import op
from compiler.ir.hlo.movement import inverse_order
from compiler.ir.rewrite import chain_end
from compiler.ir.sizes import is_same_formula
from compiler.ir.value import Value, padded
from compiler.ops.attributes import other_axes, resolve_axis

_SCATTERS = {"none": "Update", "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


@onnx_op("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    at = resolve_axis(axis, len(x.shape))
    is_one = indices.size == 1 and indices.dtype.is_integer and not isinstance(x.shape[at], Extent)
    if is_one and if_known(indices) is not None:
        # One known position is a slice, which needs no check when it runs.
        index, size = known_number(indices, ""), x.shape[at]
        if -size <= index < size:
            start = index + size if index < 0 else index
            part = onnx_slice(x, [start], [start + 1], [at])
            return reshaped(part, (*x.shape[:at], *indices.shape, *x.shape[at + 1 :]))
    return op("GatherV2", x, indices, axis=at)


@onnx_op("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    others = other_axes(len(x.shape), [resolve_axis(axis, len(x.shape))])
    ends = [size_or_length(indices.shape[at]) for at in others]
    # TakeAlongAxis would repeat an axis of size 1, which ONNX does not allow.
    sizes = [(x.shape[at], indices.shape[at]) for at in others]
    if any(type(own) is type(asked) is int and own < asked for own, asked in sizes):
        raise ProgramError("the indices may be longer than the data only on the axis")
    x = onnx_slice(x, [0] * len(others), ends, others)
    return op("TakeAlongAxis", x, indices, axis=axis)


@onnx_op("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return op("GatherNd", x, indices, batch_dims=batch_dims)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    (x, at), condition = _flat_or_along(x, axis), reshaped(condition, (condition.size,))
    if (flags := if_known(condition)) is None:
        return compressed(x, at, condition)
    chosen = [place for place, is_kept in enumerate(flags) if is_kept]
    return gather(x, constant(chosen, INT64, (len(chosen),)), axis=at)


def _flat_or_along(x: Value, axis: int | None) -> tuple[Value, int]:
    return (reshaped(x, (x.size,)), 0) if axis is None else (x, resolve_axis(axis, len(x.shape)))


@onnx_op("NonZero")
def positions(x: Value) -> Value:
    return op("Pack", *nonzero(x if x.shape else reshaped(x, (1,))), axis=0)


@onnx_op("Unique")
def unique(x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    """Unless they are sorted, the distinct elements come in the order that they first occur."""
    x, at = _flat_or_along(x, axis)
    distinct = Distinct(permuted(x, [at, *other_axes(len(x.shape), [at])]))
    firsts, inverse, counts = distinct.first_positions, distinct.inverse, distinct.counts
    if not sorted and x.shape[at] != 0:
        order = op("ArgSort", firsts, axis=0)
        firsts, counts = (op("GatherV2", y, order, axis=0) for y in (firsts, counts))
        inverse = op("GatherV2", op("ArgSort", order, axis=0), inverse, axis=0)
    return [op("GatherV2", x, firsts, axis=at), firsts, inverse, counts]


@onnx_op("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    time, lengths = (
        positions_on(x.shape, time_axis, INT64),
        on_axis(lengths, batch_axis, len(x.shape)),
    )
    source = select(less(time, lengths), sub(sub(lengths, 1), time), time)
    return op("TakeAlongAxis", x, source, axis=time_axis)


@onnx_op("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    def scatter(name: str, x: Value, updates: Value) -> Value:
        return op(f"TensorScatter{name}", x, indices, updates)

    if choice(reduction, "its reduction", *_SCATTERS, "mean") == "mean":
        return _scattered_mean(x, updates, scatter)
    if x.dtype is BOOLEAN and reduction != "none":
        name = "Max" if reduction in ("add", "max") else "Min"
        return cast(scatter(name, cast(x, UINT8), cast(updates, UINT8)), BOOLEAN)
    return scatter(_SCATTERS[reduction], x, updates)


def _scattered_mean(x: Value, updates: Value, scatter: Callable[..., Value]) -> Value:
    """The old value counts as one term. Sums are wide, so that they do not overflow."""
    wide = x.dtype.carrier if x.dtype.bits == 64 else INT64 if x.dtype.is_integer else FLOAT64
    totals = scatter("Add", implicit_cast(x, wide), implicit_cast(updates, wide))
    counts = scatter("Add", full(1, wide, x.shape), full(1, wide, updates.shape))
    return implicit_cast(op("FloorDiv" if wide.is_integer else "Div", totals, counts), x.dtype)


@onnx_op("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    at, shape = resolve_axis(axis, len(x.shape)), indices.shape
    if (rows := _whole_rows(indices, at, x)) is not None and updates.shape == shape:
        order = [at, *other_axes(len(shape), [at])]
        places = reshaped(rows, (shape[at], 1))
        y = scatter_nd(permuted(x, order), places, permuted(updates, order), reduction=reduction)
        return permuted(y, inverse_order(order))
    columns = [
        cast(indices, INT64) if i == at else positions_on(shape, i, INT64)
        for i in range(len(shape))
    ]
    places = op("Pack", *[broadcast_to(column, shape) for column in columns], axis=-1)
    return scatter_nd(x, places, updates, reduction=reduction)


def _whole_rows(indices: Value, axis: int, x: Value) -> Value | None:
    """If the indices are one vector along the axis, broadcast over all of `x`, that vector."""
    spread = chain_end(storage(indices), lambda y: y.op == "trim")
    others = other_axes(len(x.shape), [axis])
    if spread.op != "BroadcastTo" or 0 in x.shape or len(indices.shape) != len(x.shape):
        return None
    own = padded(spread.args[0].shape, len(x.shape))
    if extents_in([x.shape[at] for at in others]) or any(
        own[at] != 1 or not is_same_formula(indices.shape[at], x.shape[at]) for at in others
    ):
        return None
    return get_item(indices, tuple(WHOLE if at == axis else 0 for at in range(len(x.shape))))


@onnx_op("TensorScatter")
def write_cache(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    places = positions_on(update.shape, axis, INT64)
    places = places if starts is None else add(places, on_axis(starts, 0, len(cache.shape)))
    if choice(mode, "its mode", "linear", "circular") == "circular":
        places = op("FloorMod", places, cache.shape[axis])
    return scatter_elements(cache, broadcast_to(places, update.shape), update, axis=axis)
