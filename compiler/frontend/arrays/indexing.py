"""`x[key]`, and the array that `x[key] = value` makes, by NumPy's rules."""

from typing import Any, NamedTuple

from compiler.dtypes import BOOLEAN, INT64, UINT64
from compiler.errors import LimitError, ProgramError
from compiler.frontend.arrays.arguments import whole
from compiler.frontend.arrays.conversion import (
    MASK_ADVICE,
    Masked,
    array,
    as_operand,
    astype,
    describe,
)
from compiler.frontend.arrays.counts import as_size
from compiler.frontend.arrays.tracing import current, op
from compiler.frontend.arrays.untyped import Operand, Untyped, is_operand, kind_of, shape_of, typed
from compiler.frontend.builder import carry
from compiler.frontend.tensors import broadcast_to, permuted, reshaped
from compiler.ir.sizes import is_size
from compiler.ir.value import Value, common_shape
from compiler.request import Shape

WHOLE = slice(None)


class Selection(NamedTuple):
    """A key, as a slice and then the integer arrays or the mask that index the slice."""

    # StridedSlice's attributes, or None if the slice is all of the array.
    slicing: dict[str, Any] | None
    # By the axis of the slice that each one indexes.
    indices: dict[int, Value]
    # Where the indices' axes stand in the result: in place if they are side by side, else first.
    place: int

    def sliced(self, x: Value) -> Value:
        return x if self.slicing is None else op("StridedSlice", x, **self.slicing)

    def restored(self, x: Value, part: Value) -> Value:
        if self.slicing is None:
            return broadcast_to(part, x.shape)
        return op("TensorStridedSliceUpdate", x, part, **self.slicing)

    @property
    def is_masked(self) -> bool:
        return any(index.dtype is BOOLEAN for index in self.indices.values())


def is_view(key: object) -> bool:
    """Whether NumPy's result shares the array's memory."""
    return not any(
        isinstance(item, list | tuple) or (is_operand(item) and shape_of(item))
        for item in (key if isinstance(key, tuple) else [key])
    )


def along(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    """A slice along one axis, which is counted from the front."""
    return _select(x.shape, (*[WHOLE] * axis, slice(start, stop, step))).sliced(x)


def get_item(x: Value, key: object) -> Value | Masked:
    selection = _select(x.shape, key)
    part = selection.sliced(x)
    if selection.is_masked:
        return _masked(part, selection)
    if not selection.indices:
        return part
    if list(selection.indices) == [selection.place]:
        return op("GatherV2", part, selection.indices[selection.place], axis=selection.place)
    indices = _stacked(selection)
    found = op("GatherNd", permuted(part, _indexed_first(part, selection)), indices)
    return permuted(found, _placing(len(indices.shape) - 1, selection.place, len(found.shape)))


def set_item(x: Value, key: object, value: object, scatter: str = "TensorScatterUpdate") -> Value:
    """Another `scatter` combines the value with what is there, once for each time it is named."""
    selection = _select(x.shape, key)
    part = selection.sliced(x)
    if selection.is_masked:
        target = _masked(part, selection)
        stored = _stored(unmasked(value, target), x)
        _check_broadcasts(stored.shape, part.shape)
        return selection.restored(x, op("SelectV2", target.mask, stored, part))
    stored = _stored(as_operand(value), x)
    if not selection.indices:
        return selection.restored(x, _fitted(stored, part.shape))
    indices, perm = _stacked(selection), _indexed_first(part, selection)
    moved = permuted(part, perm)
    shape = indices.shape[:-1] + moved.shape[len(selection.indices) :]
    placing = _placing(len(indices.shape) - 1, selection.place, len(shape))
    as_written = tuple(shape[axis] for axis in placing)
    updates = permuted(broadcast_to(_fitted(stored, as_written), as_written), _inverse(placing))
    return selection.restored(x, permuted(op(scatter, moved, indices, updates), _inverse(perm)))


def checked(x: Value, is_valid: Value) -> Value:
    """Integers that fail the run unless `is_valid`. A kernel's one error is a bad index."""
    zero = reshaped(typed(0, x.dtype), (1,))
    return op("AddV2", x, op("GatherV2", zero, carry(op("LogicalNot", is_valid), INT64), axis=0))


def unmasked(x: object, like: Masked) -> Operand:
    """An operand beside `like`, at the shape that its array had before it was masked."""
    if isinstance(x, Masked):
        if x.mask is not like.mask or x.free_rank != like.free_rank:
            raise ProgramError(f"two different masks meet, and for each {MASK_ADVICE}")
        return x.value
    operand = as_operand(x)
    if len(shape_of(operand)) > like.free_rank:
        raise ProgramError(f"an array meets x[mask], and {MASK_ADVICE}")
    return operand


def _masked(part: Value, selection: Selection) -> Masked:
    (axis, mask), *others = selection.indices.items()
    if others:
        raise ProgramError(f"a mask stands beside another array in this index, and {MASK_ADVICE}")
    end = axis + len(mask.shape)
    if part.shape[axis:end] != mask.shape:
        raise ProgramError(
            f"the mask has shape {list(mask.shape)}, and the axes that it indexes "
            f"{list(part.shape[axis:end])}"
        )
    after = len(part.shape) - end
    return Masked(
        part, reshaped(mask, mask.shape + (1,) * after), after * (axis == selection.place)
    )


def _stored(value: Operand, x: Value) -> Value:
    if kind_of(value) == "complex" and kind_of(x) not in ("complex", "bool"):
        raise ProgramError(f"an array of {x.dtype} cannot hold complex numbers: store their .real")
    return value if isinstance(value, Value) and value.dtype is x.dtype else astype(value, x.dtype)


def _fitted(value: Value, shape: Shape) -> Value:
    """NumPy drops a stored value's leading axes of size 1."""
    extra = len(value.shape) - len(shape)
    if extra > 0 and all(size == 1 for size in value.shape[:extra]):
        value = reshaped(value, value.shape[extra:])
    _check_broadcasts(value.shape, shape)
    return value


def _check_broadcasts(shape: Shape, target: Shape) -> None:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(a != 1 and a != b for a, b in pairs):
        raise ProgramError(f"a value of shape {list(shape)} does not fit a place of {list(target)}")


def _stacked(selection: Selection) -> Value:
    indices = [as_int64(index) for index in selection.indices.values()]
    shape = common_shape([index.shape for index in indices])
    if len(indices) == 1:
        return reshaped(indices[0], (*shape, 1))
    return op("Pack", *[broadcast_to(index, shape) for index in indices], axis=-1)


def as_int64(index: Value) -> Value:
    """A huge unsigned index stays out of range, and does not wrap to count from the end."""
    return carry(op("Minimum", index, INT64.max) if index.dtype is UINT64 else index, INT64)


def _indexed_first(part: Value, selection: Selection) -> list[int]:
    return [*selection.indices, *(a for a in range(len(part.shape)) if a not in selection.indices)]


def _placing(count: int, place: int, rank: int) -> list[int]:
    """The permutation that moves the first `count` axes to `place`."""
    return [*range(count, count + place), *range(count), *range(count + place, rank)]


def _inverse(perm: list[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def _select(shape: Shape, key: object) -> Selection:
    written = key if isinstance(key, tuple) else (key,)
    if len(written) > 2 * current().limits.rank + 1:
        raise LimitError(f"an index has {len(written)} parts, which is past the limit on rank")
    items = [_item(item) for item in written]
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise ProgramError(f"too many indices for an array of shape {list(shape)}")
    ranges: list[tuple[int | None, int | None, int]] = []
    indices: dict[int, Value] = {}
    new_axes = dropped = axis = rank = 0
    picks: list[tuple[int, int]] = []
    for at, item in enumerate(items):
        taken = spare if item is ... else _axes_taken(item)
        if item is None:
            new_axes |= 1 << len(ranges)
            ranges.append((None, None, 1))
        elif isinstance(item, slice):
            ranges.append((item.start, item.stop, item.step))
        elif is_size(item):
            if not -shape[axis] <= item < shape[axis]:
                raise ProgramError(
                    f"index {item} is out of range for axis {axis}, whose size is {shape[axis]}"
                )
            dropped |= 1 << len(ranges)
            ranges.append((item, None, 1))
        else:
            ranges += [(None, None, 1)] * taken
        if isinstance(item, Value):
            indices[rank] = item
        if isinstance(item, Value) or is_size(item):
            picks.append((at, rank))
        rank += 1 if item is None else 0 if is_size(item) else taken
        axis += taken
    side_by_side = bool(picks) and picks[-1][0] - picks[0][0] == len(picks) - 1
    slicing = None
    if new_axes or dropped or any(b is not None or e is not None or s != 1 for b, e, s in ranges):
        begin, end, strides = zip(*ranges, strict=True)
        slicing = {"begin": begin, "end": end, "strides": strides}
        slicing |= {"new_axis_mask": new_axes, "shrink_axis_mask": dropped}  # type: ignore[dict-item]
    if len(indices) == 1 and not next(iter(indices.values())).shape:
        return Selection(slicing, indices, next(iter(indices)))
    return Selection(slicing, indices, picks[0][1] if side_by_side else 0)


def _axes_taken(item: object) -> int:
    if isinstance(item, Value) and item.dtype is BOOLEAN:
        return len(item.shape)
    return item is not None and item is not ...


def _item(item: Any) -> Any:
    """None, `...`, a slice of whole numbers, a whole number, or a tensor of integers or bools."""
    if item is None or item is ...:
        return item
    if is_size(item) and not isinstance(item, bool):
        return as_size(item)
    if isinstance(item, slice):
        start, stop, step = (
            x if x is None else whole(x, "a slice's bound")
            for x in (item.start, item.stop, item.step)
        )
        if step == 0:
            raise ProgramError("a slice's step cannot be 0")
        return slice(start, stop, 1 if step is None else int(step))
    if isinstance(item, list | tuple):
        item = array(item, None if item else INT64)
    if isinstance(item, Untyped) and item.kind == "int":
        return typed(item, INT64)
    if isinstance(item, Value) and (
        item.dtype.is_integer or (item.dtype is BOOLEAN and item.shape)
    ):
        return item
    if isinstance(item, Masked):
        as_operand(item)
    raise ProgramError(
        f"an index is made of integers, slices, None, ... and masks, not of {describe(item)}"
    )
