"""Indexing by an array of bools, whose true elements only a run can count."""

import math
from typing import Any

from compiler.dtypes import INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.conversion import truth
from compiler.frontend.builder import implicit_cast
from compiler.frontend.extents import bound_of, bounds_of, is_bounded, is_sparse, storage, with_size
from compiler.frontend.tensors import broadcast_to, iota, positions_on, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import is_same_formula
from compiler.ir.value import Value, padded


def masked(x: Value, axis: int, mask: Value) -> Value:
    """`x[..., mask]`, where the mask's axes begin at `axis`. No element moves."""
    x, kept = _joined(x, axis, mask)
    return current().builder.shaped(storage(x), with_size(x.shape, axis, kept))


def compressed(x: Value, axis: int, mask: Value) -> Value:
    """As `masked`, but the mask may be shorter than the axis, or longer if its excess is false."""
    size = x.shape[axis]
    if is_same_formula(mask.shape[0], size):
        return masked(x, axis, mask)
    return op("GatherV2", x, flat_nonzero(mask), axis=axis)


def with_masked(x: Value, axis: int, mask: Value, part: Value) -> Value:
    """`x` once `part`, which broadcasts, has been assigned to `x[..., mask]`."""
    builder = current().builder
    x = builder.packed(x) if len(mask.shape) > 1 else x
    flat, kept = _joined(x, axis, mask)
    if kept == 0:
        return x
    shape = with_size(flat.shape, axis, kept)
    part = reshaped(part, padded(part.shape, len(shape))) if part.shape else part
    if part.shape and not is_bounded(part) and part.shape[axis] == 0:
        is_wrong = op("Any", kept.mask)
        return builder.checked_whole(x, is_wrong, "an empty value does not fit what the mask picks")
    if part.shape and part.shape[axis] != 1 and part.shape[axis] is not kept:
        # The part's elements go to the mask's true places in turn.
        part = broadcast_to(part, with_size(shape, axis, builder.dense(kept)))
        ranks = op("Cumsum", implicit_cast(kept.mask, INT64), exclusive=True)
        length = builder.length_of(part.shape[axis])
        ranks = op("Minimum", ranks, op("Maximum", op("Sub", length, 1), 0))
        spread = op("GatherV2", storage(part), ranks, axis=axis, mode="clip")
        part = builder.shaped(spread, with_size(part.shape, axis, kept))
    if is_bounded(part) and len(part.shape) == len(shape):
        # Along the masked axis, the part has either one element or one for each true place.
        part = broadcast_to(part, with_size(shape, axis, part.shape[axis]))
    part = builder.fitted(part, builder.common_shape([shape, part.shape]))
    if len(part.shape) > len(shape) or any(
        a != 1 and b == 1 for a, b in zip(part.shape, shape, strict=False)
    ):
        raise ProgramError(f"a value of shape {list(part.shape)} does not fit {list(shape)}")
    chosen = reshaped(kept.mask, (kept.bound, *[1] * (len(shape) - axis - 1)))
    stored = op("SelectV2", chosen, storage(part), storage(flat))
    whole = (*flat.shape[:axis], *x.shape[axis : axis + len(mask.shape)], *flat.shape[axis + 1 :])
    if len(mask.shape) == 1:
        whole = flat.shape
    return builder.shaped(reshaped(stored, bounds_of(whole)), whole)


def _joined(x: Value, axis: int, mask: Value) -> tuple[Value, Any]:
    """`x` with the masked axes merged into one, and the extent that the mask leaves of it."""
    builder, end = current().builder, axis + len(mask.shape)
    sizes = x.shape[axis:end]
    if any((a == 1) != (b == 1) for a, b in zip(sizes, mask.shape, strict=True)) or (
        "bounded" not in (x.op, mask.op) and sizes != mask.shape
    ):
        raise ProgramError(
            f"the mask has shape {list(mask.shape)}, and the axes that it indexes {list(sizes)}"
        )
    if len(sizes) > 1:
        x = reshaped(x, (*x.shape[:axis], math.prod(sizes), *x.shape[end:]))
        mask = reshaped(mask, (mask.size,))
    size = builder.agreed(x.shape[axis], mask.shape[0])
    x, mask = builder.fitted(x, with_size(x.shape, axis, size)), builder.fitted(mask, [size])
    places = builder.filled(mask, False)
    length = op("Sum", builder.filled(implicit_cast(mask, INT64), 0))
    return x, builder.extent(length, bound_of(size), places, size.span if is_sparse(size) else size)


def flat_nonzero(x: Value) -> Value:
    mask = reshaped(truth(x), (x.size,))
    mask = current().builder.packed(mask)
    return masked(iota(mask.shape[0]), 0, mask)


def nonzero(x: Value) -> tuple[Value, ...]:
    """The positions of the true elements along each axis."""
    if not x.shape:
        raise ProgramError("nonzero takes an array of at least one axis")
    if len(x.shape) > 1 and not is_bounded(x):
        grids = (positions_on(x.shape, axis, INT64) for axis in range(len(x.shape)))
        return tuple(masked(broadcast_to(grid, x.shape), 0, truth(x)) for grid in grids)
    rest, positions = flat_nonzero(x), []
    for size in reversed(x.shape[1:]):
        length = current().builder.length_of(size)
        positions.append(op("FloorMod", rest, length))
        rest = op("FloorDiv", rest, length)
    return (rest, *reversed(positions))
