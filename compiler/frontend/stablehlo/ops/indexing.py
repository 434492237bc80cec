"""Gather and scatter. Both merge the axes that are indexed into one, and move whole rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import BOOLEAN, DType
from compiler.errors import ProgramError
from compiler.frontend.known import known
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.regions import Region, ScalarFunction
from compiler.frontend.stablehlo.tensors import (
    clamped_indices,
    converted,
    sizes_at,
    sliced_along,
)
from compiler.frontend.tensors import broadcast_to, permuted, positions_on, reshaped, scalar, select
from compiler.frontend.tracing import current, op
from compiler.ir.hlo.movement import index_dtype, inverse_order
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value
from compiler.ops.attributes import other_axes

_SCATTERS = {
    "Replace": "TensorScatterUpdate",
    "AddV2": "TensorScatterAdd",
    "Mul": "TensorScatterMul",
    "Maximum": "TensorScatterMax",
    "Minimum": "TensorScatterMin",
}


class _Rows(NamedTuple):
    """The rows of an operand that some windows cover."""

    # The indexed axes make up a row's number. Every window spans all of the whole axes.
    indexed: list[int]
    whole: list[int]
    # These have the shape [*batch, *the window's sizes on the indexed axes]. -1 means no row.
    numbers: Value


def _rows(
    x: Value,
    indices: Value,
    window: Sequence[int],
    index_vector_dim: int,
    started: Sequence[int],
    batching: Mapping[int, int],
    clamps: bool,
) -> _Rows:
    """`started` has the axes that an index vector addresses.

    `batching` maps axes of `x` to those of `indices` that they pair with. A window that is partly
    outside is moved inside if `clamps` is set, and is otherwise dropped.
    """
    if any(not 0 <= size <= whole for size, whole in zip(window, x.shape, strict=True)):
        shapes = (list(map(hint_of, shape)) for shape in (window, x.shape))
        raise ProgramError("a window of {} does not fit {}".format(*shapes))
    if index_vector_dim == len(indices.shape):
        indices = reshaped(indices, [*indices.shape, 1])
    batch_axes = other_axes(len(indices.shape), [index_vector_dim])
    whole = [
        axis
        for axis in other_axes(len(x.shape), list(batching))
        if (clamps or axis not in started) and window[axis] == x.shape[axis]
    ]
    indexed, batch = other_axes(len(x.shape), whole), sizes_at(indices, batch_axes)
    shape = [*batch, *(window[axis] for axis in indexed)]
    dtype = index_dtype(math.prod(sizes_at(x, indexed)))
    numbers, exists = scalar(0, dtype), scalar(True, BOOLEAN)
    for place, axis in enumerate(indexed, len(batch)):
        size = x.shape[axis]
        along = batch_axes.index(batching[axis]) if axis in batching else place
        position = positions_on(shape, along, dtype)
        if axis in started:
            column = started.index(axis)
            start = sliced_along(indices, index_vector_dim, column, column + 1)
            start = reshaped(start, [*batch, *[1] * len(indexed)])
            last = size - window[axis]
            start = clamped_indices(start, *((0, last) if clamps else (-1, last + 1)), dtype)
            position = op("AddV2", start, position)
            # XLA drops the whole of a window that is partly outside.
            is_within = op("BitwiseAnd", op("GreaterEqual", start, 0), op("LessEqual", start, last))
            exists = op("BitwiseAnd", exists, is_within)
        numbers = op("AddV2", op("Mul", numbers, size), position)
    numbers = numbers if clamps else select(exists, numbers, -1)
    return _Rows(indexed, whole, broadcast_to(numbers, shape))


@rule("gather")
def gather(
    x: Value, indices: Value, *, dimension_numbers: dict[str, Any], slice_sizes: Sequence[int]
) -> Value:
    dims, rank = dimension_numbers, len(x.shape)
    pairs = zip(dims["operand_batching_dims"], dims["start_indices_batching_dims"], strict=True)
    batching = dict(pairs)
    dropped = [*dims["collapsed_slice_dims"], *batching]
    window = [min(1, x.shape[axis]) if axis in dropped else n for axis, n in enumerate(slice_sizes)]
    indexed, whole, numbers = _rows(
        x, indices, window, dims["index_vector_dim"], dims["start_index_map"], batching, clamps=True
    )
    # The merged axis stays where its first one was, so that as little as possible moves.
    at = indexed[0] if indexed else 0
    before, after = whole[:at], whole[at:]
    merged = [*sizes_at(x, before), math.prod(sizes_at(x, indexed)), *sizes_at(x, after)]
    table = reshaped(permuted(x, [*before, *indexed, *after]), merged)
    found = op("GatherV2", table, numbers, axis=at, mode="clip")
    # Each axis of `found` is labelled with the operand's axis, or from `rank` up for the batch.
    batch = range(rank, rank + len(numbers.shape) - len(indexed))
    sizes = dict(zip([*before, *batch, *indexed, *after], found.shape, strict=True))
    labels = [label for label in sizes if label not in dropped]
    offsets, batches = iter(other_axes(rank, dropped)), iter(batch)
    wanted = [next(offsets if i in dims["offset_dims"] else batches) for i in range(len(labels))]
    found = reshaped(found, [sizes[label] for label in labels])
    return permuted(found, list(map(labels.index, wanted)))


@rule("dynamic_gather")
def dynamic_gather(
    x: Value, indices: Value, slice_sizes: Value, *, dimension_numbers: dict[str, Any]
) -> Value:
    sizes = known(slice_sizes, "a slice's size")
    return gather(x, indices, dimension_numbers=dimension_numbers, slice_sizes=sizes)


@rule("scatter", rounds=True)
def scatter(
    *operands: Value,
    scatter_dimension_numbers: dict[str, Any],
    unique_indices: bool = False,
    regions: list[Region],
    result_dtypes: list[DType],
) -> list[Value]:
    dims, count = scatter_dimension_numbers, len(operands) // 2
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    x, window_axes = inputs[0], dims["update_window_dims"]
    if 0 in x.shape or 0 in updates[0].shape:
        return list(map(converted, inputs, result_dtypes))
    pairs = zip(dims["input_batching_dims"], dims["scatter_indices_batching_dims"], strict=True)
    batching = dict(pairs)
    kept = other_axes(len(x.shape), [*dims["inserted_window_dims"], *batching])
    in_updates = dict(zip(kept, window_axes, strict=True))
    window = [updates[0].shape[in_updates[i]] if i in kept else 1 for i in range(len(x.shape))]
    started = dims["scattered_dims_to_operand_dims"]
    indexed, whole, numbers = _rows(
        x, indices, window, dims["index_vector_dim"], started, batching, clamps=False
    )
    order, row = [*indexed, *whole], sizes_at(x, whole)
    update_order = other_axes(len(updates[0].shape), window_axes)
    update_order += [in_updates[axis] for axis in order if axis in kept]
    height = math.prod(sizes_at(x, indexed))
    tables = [reshaped(permuted(one, order), [height, *row]) for one in inputs]
    rows = [reshaped(permuted(one, update_order), [numbers.size, *row]) for one in updates]
    results = scatter_rows(
        list(map(converted, tables, result_dtypes)),
        reshaped(numbers, [numbers.size]),
        list(map(converted, rows, result_dtypes)),
        ScalarFunction.traced(regions[0].run, [*result_dtypes] * 2),
        unique_indices,
    )
    return [permuted(reshaped(one, sizes_at(x, order)), inverse_order(order)) for one in results]


def scatter_rows(
    tables: list[Value], numbers: Value, rows: list[Value], combine: ScalarFunction, unique: bool
) -> list[Value]:
    """Combines each row into its table at its number, or drops it if that is negative."""
    ours = [_scatter_op(name, x) for name, x in zip(combine.combiners(), tables, strict=True)]
    if all(ours):
        return list(map(_scattered, map(str, ours), tables, [numbers] * len(rows), rows))

    def at_once(tables: Sequence[Value], numbers: Value, rows: Sequence[Value]) -> list[Value]:
        new = combine(*(op("GatherV2", table, numbers, mode="clip") for table in tables), *rows)
        return [_scattered("Replace", x, numbers, y) for x, y in zip(tables, new, strict=True)]

    def one_row(trip: Value, *tables: Value) -> list[Value]:
        number, *row = (
            op("GatherV2", x, reshaped(trip, [1]), mode="clip") for x in (numbers, *rows)
        )
        return at_once(tables, number, row)

    if unique:
        return at_once(tables, numbers, rows)
    return list(current().builder.loop(numbers.size, tables, one_row))


def _scatter_op(combiner: str | None, table: Value) -> str | None:
    if table.dtype is BOOLEAN and combiner in ("BitwiseOr", "BitwiseAnd"):
        return "Maximum" if combiner == "BitwiseOr" else "Minimum"
    return combiner if combiner in (*_SCATTERS, "Sub") else None


def _scattered(combiner: str, table: Value, numbers: Value, rows: Value) -> Value:
    if combiner == "Sub":
        combiner, rows = "AddV2", op("Neg", rows)
    return op(_SCATTERS[combiner], table, reshaped(numbers, [numbers.size, 1]), rows, mode="drop")
