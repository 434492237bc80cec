"""`x[key]`, and the array that `x[key] = value` makes, by NumPy's rules."""

from collections.abc import Sequence

from compiler.errors import ProgramError
from compiler.frontend.arrays.conversion import as_operand, astype
from compiler.frontend.arrays.exact import with_sizes
from compiler.frontend.arrays.integers import as_int64, as_scalar, plus, times
from compiler.frontend.arrays.keys import WHOLE, AxisRange, Selection, selection_of
from compiler.frontend.arrays.masks import masked, with_masked
from compiler.frontend.arrays.untyped import Operand, kind_of
from compiler.frontend.extents import Extent, SizeNeeded, bounds_of, extents_in, is_bounded, storage
from compiler.frontend.tensors import broadcast_to, permuted, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.hlo.movement import inverse_order
from compiler.ir.hlo.slices import Stretch, box_of, take_slice, update_slice
from compiler.ir.value import Value
from compiler.request import Shape


def slice_axis(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    """A slice along one axis, which is counted from the front."""
    return get_item(x, (*[WHOLE] * axis, slice(start, stop, step)))


def get_item(x: Value, key: object) -> Value:
    return with_sizes(_get_item, x, key)


def _get_item(x: Value, key: object) -> Value:
    x, selection = _selected(x, key)
    part = _sliced(x, selection)
    if mask := selection.mask:
        found, axis = masked(part, *mask), mask[0]
        return found if axis == selection.place else permuted(found, _first(axis, len(found.shape)))
    if not selection.indices:
        return part
    if list(selection.indices) == [selection.place]:
        return op("GatherV2", part, selection.indices[selection.place], axis=selection.place)
    indices = _stacked(selection)
    found = op("GatherNd", permuted(part, _indexed_first(part, selection)), indices)
    return permuted(found, _placing(len(indices.shape) - 1, selection.place, len(found.shape)))


def set_item(x: Value, key: object, value: object, scatter: str = "TensorScatterUpdate") -> Value:
    """`x` after `x[key] = value`.

    Another `scatter` combines the value with the old element, once for each time it is indexed.
    """
    return with_sizes(_set_item, x, key, value, scatter)


def _set_item(x: Value, key: object, value: object, scatter: str) -> Value:
    x, selection = _selected(x, key)
    stored = _stored(as_operand(value), x)
    if not selection.indices:
        return _restored(x, selection, _fitted(stored, selection.shape))
    part = _sliced(x, selection)
    if mask := selection.mask:
        axis, rank = mask[0], len(part.shape) - len(mask[1].shape) + 1
        if axis != selection.place and stored.shape:
            stored = reshaped(stored, (1,) * (rank - len(stored.shape)) + stored.shape)
            stored = permuted(stored, inverse_order(_first(axis, rank)))
        return _restored(x, selection, with_masked(part, *mask, stored))
    indices, perm = _stacked(selection), _indexed_first(part, selection)
    moved = permuted(part, perm)
    shape = indices.shape[:-1] + moved.shape[len(selection.indices) :]
    placing = _placing(len(indices.shape) - 1, selection.place, len(shape))
    as_written = tuple(shape[axis] for axis in placing)
    updates = permuted(
        broadcast_to(_fitted(stored, as_written), as_written), inverse_order(placing)
    )
    return _restored(
        x, selection, permuted(op(scatter, moved, indices, updates), inverse_order(perm))
    )


def _selected(x: Value, key: object) -> tuple[Value, Selection]:
    """The array, packed along the axes that are sliced, and what the key selects of it."""
    selection = selection_of(x.shape, key)
    if is_bounded(x):
        x = current().builder.packed(
            x, [at for at, axis_range in enumerate(selection.ranges) if axis_range]
        )
    return x, selection


def _ranges(x: Value, selection: Selection) -> list[AxisRange]:
    return [
        axis_range or AxisRange(0, size)
        for axis_range, size in zip(selection.ranges, x.shape, strict=True)
    ]


def _box(ranges: Sequence[AxisRange]) -> list[Stretch]:
    return [current().builder.stretch(x.size, as_scalar(x.start), x.step) for x in ranges]


def _sliced(x: Value, selection: Selection) -> Value:
    builder, ranges = current().builder, _ranges(x, selection)
    written = [
        x.written if isinstance(x.written, slice) else slice(x.written, None, 1) for x in ranges
    ]
    is_known = not is_bounded(x) and not any(
        isinstance(end, Value) for at in written for end in (at.start, at.stop)
    )
    if any(selection.ranges) and is_known:
        begin, end = ([getattr(at, name) for at in written] for name in ("start", "stop"))
        dropped = sum(
            1 << at
            for at, axis_range in enumerate(ranges)
            if not isinstance(axis_range.written, slice)
        )
        strides = [at.step or 1 for at in written]
        x = op("StridedSlice", x, begin=begin, end=end, strides=strides, shrink_axis_mask=dropped)
    elif any(selection.ranges):
        taken = builder.built(take_slice(storage(x), _box(ranges)))
        x = builder.shaped(taken, tuple(axis_range.size for axis_range in ranges))
    return reshaped(x, selection.shape)


def _restored(x: Value, selection: Selection, part: Value) -> Value:
    """`x` with the selected box replaced by `part`, which broadcasts to the selection's shape."""
    builder, ranges = current().builder, _ranges(x, selection)
    if any(selection.ranges) and (inner := _write_within(part, x, selection)) is not None:
        return builder.shaped(builder.built(inner), x.shape)
    part = broadcast_to(part, selection.shape)
    # The part's extents equal those of the box. They are used as they may check that.
    sizes = iter([size for size in part.shape if size != 1])
    ranges = [
        axis_range if axis_range.size == 1 else axis_range._replace(size=next(sizes))
        for axis_range in ranges
    ]
    if not any(selection.ranges):
        return reshaped(part, tuple(axis_range.size for axis_range in ranges))
    x = builder.packed(
        x, [at for at, axis_range in enumerate(ranges) if axis_range.size is not x.shape[at]]
    )
    stored = reshaped(storage(part), bounds_of(tuple(axis_range.size for axis_range in ranges)))
    return builder.shaped(builder.built(update_slice(storage(x), stored, _box(ranges))), x.shape)


def _write_within(part: Value, x: Value, selection: Selection) -> Value | None:
    """If `part` is the selected box after one write, the same write made on `x` itself.

    A write through a view then costs what it writes, and not the whole of the view.
    """
    inner, ranges = _unwrapped(part), _ranges(x, selection)
    if inner.op != "update_slice" or len(inner.shape) != len(selection.shape):
        return None
    stretches = [*zip(box_of(inner), inner.shape, strict=True)]
    may_be_empty = any(size == 1 and not at.is_full for at, size in stretches)
    if may_be_empty or _unwrapped(inner.args[0]) is not _unwrapped(_sliced(x, selection)):
        return None
    box, within = _box(ranges), iter([at for at, size in stretches if size != 1])
    for axis, axis_range in enumerate(ranges):
        if box[axis].bound != 1:
            at = next(within)
            offset = at.start.attr if at.start.op == "count" else at.start
            start = plus(axis_range.start, times(offset, axis_range.step))
            box[axis] = at._replace(start=as_scalar(start), step=at.step * axis_range.step)
    return update_slice(storage(x), reshaped(inner.args[1], tuple(at.bound for at in box)), box)


def transposed_back(transposed: Value, new: Value) -> Value:
    """The array whose transpose is now `new`. A write to a box of it stays a write to a box."""
    (x,), order = transposed.args, dict(transposed.attr)["perm"]
    back = inverse_order([axis % len(x.shape) for axis in order or range(len(x.shape))[::-1]])
    if new.op != "update_slice" or new.args[0] is not transposed:
        return permuted(new, back)
    box = [box_of(new)[axis] for axis in back]
    return current().builder.built(update_slice(x, permuted(new.args[1], back), box))


def _unwrapped(x: Value) -> Value:
    """`x` without the nodes that only mark its extents, or add or drop axes of size 1."""
    while x.op in ("bounded", "trim") or (x.op == "Reshape" and _only_ones_differ(x, x.args[0])):
        x = x.args[0]
    return x


def _only_ones_differ(x: Value, y: Value) -> bool:
    return [size for size in x.shape if size != 1] == [size for size in y.shape if size != 1]


def _stored(value: Operand, x: Value) -> Value:
    if kind_of(value) == "complex" and kind_of(x) not in ("complex", "bool"):
        raise ProgramError(f"an array of {x.dtype} cannot hold complex numbers: store their .real")
    return value if isinstance(value, Value) and value.dtype is x.dtype else astype(value, x.dtype)


def _fitted(value: Value, shape: Shape) -> Value:
    """The value without its extra leading axes of size 1, which NumPy drops when it assigns."""
    extra = len(value.shape) - len(shape)
    for extent in extents_in(value.shape[: max(extra, 0)]).values():
        raise SizeNeeded(extent.length)
    if extra > 0 and all(size == 1 for size in value.shape[:extra]):
        value = reshaped(value, value.shape[extra:])
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    known = [(a, b) for a, b in pairs if not (isinstance(a, Extent) or isinstance(b, Extent))]
    if len(value.shape) > len(shape) or any(a != 1 and a != b for a, b in known):
        raise ProgramError(
            f"a value of shape {list(value.shape)} does not fit a place of {list(shape)}"
        )
    return value


def _stacked(selection: Selection) -> Value:
    indices = [as_int64(index) for index in selection.indices.values()]
    shape = current().builder.broadcast_shape([index.shape for index in indices])
    if len(indices) == 1:
        return reshaped(indices[0], (*shape, 1))
    return op("Pack", *[broadcast_to(index, shape) for index in indices], axis=-1)


def _indexed_first(part: Value, selection: Selection) -> list[int]:
    return [*selection.indices, *(a for a in range(len(part.shape)) if a not in selection.indices)]


def _first(axis: int, rank: int) -> list[int]:
    """The permutation that moves an axis to the front."""
    return [axis, *range(axis), *range(axis + 1, rank)]


def _placing(count: int, place: int, rank: int) -> list[int]:
    """The permutation that moves the first `count` axes to `place`."""
    return [*range(count, count + place), *range(count), *range(count + place, rank)]
