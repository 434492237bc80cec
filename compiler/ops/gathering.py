"""Ops that read by index."""

import functools
import operator
from collections.abc import Sequence

from compiler.dtypes import ALL
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import check, clamped, columns_of, gather, wrapped
from compiler.ir.hlo.tensor import reshape
from compiler.ir.value import Value, broadcast, common_shape
from compiler.ops.attributes import Axis, GatherMode, resolve_axis
from compiler.ops.table import Indices, op
from compiler.request import Shape


@op("GatherV2", ALL, aliases=("Gather",), elementwise=False)
def gather_along(
    params: Value,
    indices: Indices,
    *,
    axis: Axis = 0,
    batch_dims: Axis = 0,
    mode: GatherMode = "error",
) -> Value:
    """The slices of params at the indices along an axis. The first batch_dims axes pair up."""
    at = resolve_axis(axis, len(params.shape))
    batch = _batch_rank(params, indices, batch_dims, min(at, len(indices.shape)))
    own, after = indices.shape[batch:], params.shape[at + 1 :]
    spaced = reshape(
        indices, (*indices.shape[:batch], *[1] * (at - batch), *own, *[1] * len(after))
    )
    shape = (*params.shape[:at], *own, *after)
    return _take(params, [*range(at), spaced, *range(at + len(own), len(shape))], shape, mode)


@op("GatherNd", ALL, elementwise=False)
def gather_nd(
    params: Value, indices: Indices, *, batch_dims: Axis = 0, mode: GatherMode = "error"
) -> Value:
    """The slices of params at positions on its first axes, which the last axis of indices gives."""
    if not indices.shape:
        raise ProgramError("GatherNd's indices need a last axis, which holds each position")
    *own, depth = indices.shape
    batch, depth = _batch_rank(params, indices, batch_dims, len(own)), int(depth)
    if batch + depth > len(params.shape):
        raise ProgramError(f"{depth} indices in a position are too many for {list(params.shape)}")
    after = params.shape[batch + depth :]
    spaced = [reshape(column, (*own, *[1] * len(after))) for column in columns_of(indices)]
    shape = (*own, *after)
    return _take(params, [*range(batch), *spaced, *range(len(own), len(shape))], shape, mode)


@op("TakeAlongAxis", ALL, aliases=("GatherElements",), elementwise=False)
def take_along_axis(
    params: Value, indices: Indices, *, axis: Axis = -1, mode: GatherMode = "error"
) -> Value:
    """For each index, the element of params at that place on the axis. Other axes broadcast."""
    rank = len(params.shape)
    at = resolve_axis(axis, rank)
    if len(indices.shape) != rank:
        raise ProgramError(
            f"indices must have the rank of {list(params.shape)}, not {len(indices.shape)}"
        )
    shape = common_shape([(*params.shape[:at], 1, *params.shape[at + 1 :]), indices.shape])
    params = broadcast(params, (*shape[:at], params.shape[at], *shape[at + 1 :]))
    return _take(params, [indices if i == at else i for i in range(rank)], shape, mode)


def _batch_rank(params: Value, indices: Value, batch_dims: int, most: int) -> int:
    batch = batch_dims + len(indices.shape) if batch_dims < 0 else batch_dims
    if not 0 <= batch <= most or params.shape[:batch] != indices.shape[:batch]:
        raise ProgramError(
            f"batch_dims {batch_dims} must count leading axes that {list(params.shape)} and "
            f"{list(indices.shape)} share, before those that are indexed"
        )
    return batch


def _take(x: Value, positions: Sequence[int | Value], shape: Shape, mode: str) -> Value:
    found, outside = list(positions), []
    for axis, (size, indices) in enumerate(zip(x.shape, positions, strict=True)):
        if isinstance(indices, Value):
            if size == 0 and 0 not in shape:
                raise ProgramError(f"every index is out of range for axis {axis}, which is empty")
            if mode == "clip":
                found[axis] = clamped(indices, size)
            else:
                found[axis], is_outside = wrapped(indices, size)
                outside.append(is_outside)
    result = gather(x, found, shape)
    return check(result, functools.reduce(operator.or_, outside)) if outside else result
