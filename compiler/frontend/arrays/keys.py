"""What the key of `x[key]` selects, by NumPy's rules: a box of `x`, and arrays that index it."""

from typing import Any, NamedTuple

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import Failure, LimitError, ProgramError
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.arguments import known_int
from compiler.frontend.arrays.conversion import array, describe
from compiler.frontend.arrays.integers import Integer, as_int64, as_scalar, at_run_time, extremes
from compiler.frontend.arrays.masks import nonzero
from compiler.frontend.arrays.untyped import Untyped, is_operand, shape_of, typed
from compiler.frontend.counts import as_size
from compiler.frontend.extents import Extent, bound_of
from compiler.frontend.tensors import iota
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import ceil_div, is_size, largest, smallest, surely_at_most
from compiler.ir.value import Value
from compiler.ops.slicing import span_of
from compiler.request import Shape

WHOLE = slice(None)


class AxisRange(NamedTuple):
    """What is taken of one axis. Its size may be an extent."""

    start: Integer
    size: int
    step: int = 1
    # The slice or the integer as the key has it.
    written: slice | int = WHOLE


class Selection(NamedTuple):
    # A range for each axis of the array, or None where all of it is taken.
    ranges: list[AxisRange | None]
    # The box's shape, without the axes of integers and with those of `None`.
    shape: Shape
    # The integer arrays or the one mask, by the axis of that shape which each one indexes.
    indices: dict[int, Value]
    # Where the indices' axes stand in the result: in place if they are side by side, else first.
    place: int

    @property
    def mask(self) -> tuple[int, Value] | None:
        return next((x for x in self.indices.items() if x[1].dtype is BOOLEAN), None)


def parts_of(key: object) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_view(key: object) -> bool:
    """Whether NumPy's result shares the array's memory."""
    return not any(
        isinstance(item, list | tuple) or (is_operand(item) and shape_of(item))
        for item in parts_of(key)
    )


def has_mask(key: object) -> bool:
    """Whether the key has just one array, and that is of bools."""
    arrays = [x for x in map(_item, parts_of(key)) if isinstance(x, Value) and x.shape]
    return len(arrays) == 1 and arrays[0].dtype is BOOLEAN


def selection_of(shape: Shape, key: object) -> Selection:
    if len(parts_of(key)) > 2 * current().limits.rank + 1:
        raise LimitError(
            f"an index has {len(parts_of(key))} parts, which is past the limit on rank"
        )
    items = [_item(item) for item in parts_of(key)]
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise ProgramError(f"too many indices for an array of shape {list(shape)}")
    has_several = sum(isinstance(x, Value) and bool(x.shape) for x in items) > 1
    stepped = [x for x in items if isinstance(x, slice) and isinstance(x.step, Value)]
    if len(stepped) + sum(isinstance(x, Value) and bool(x.shape) for x in items) > 1:
        for item in stepped:
            known_int(item.step, "a slice's step")
    ranges: list[AxisRange | None] = []
    sizes: list[int] = []
    indices: dict[int, Value] = {}
    # The integers and the arrays among the items, each with the axis of the box that it is at.
    picks: list[tuple[int, int]] = []
    items += [...] * all(x is not ... for x in items)
    for at, item in enumerate(items):
        axis, rank = len(ranges), len(sizes)
        if is_size(item) or isinstance(item, Value):
            picks.append((at, rank))
        if item is None:
            sizes.append(1)
        elif isinstance(item, slice) and isinstance(item.step, Value):
            indices[rank] = _stepped(item, shape[axis])
            ranges.append(None)
            sizes.append(shape[axis])
        elif isinstance(item, slice):
            ranges.append(axis_range := _sliced(item, shape[axis]))
            sizes.append(shape[axis] if axis_range is None else axis_range.size)
        elif is_size(item) or (isinstance(item, Value) and not item.shape):
            ranges.append(AxisRange(_position(item, axis, shape[axis]), 1, 1, item))
        else:
            taken = shape[axis : axis + (spare if item is ... else _axes_taken(item))]
            ranges += [None] * len(taken)
            sizes += taken
            if item is not ...:
                is_listed = has_several and item.dtype is BOOLEAN
                indices |= enumerate(_listed(item, taken) if is_listed else [item], rank)
    side_by_side = bool(picks) and picks[-1][0] - picks[0][0] == len(picks) - 1
    place = min(indices) if stepped else picks[0][1] if side_by_side else 0
    return Selection(ranges, tuple(sizes), indices, place)


def _stepped(item: slice, size: Any) -> Value:
    """The positions of a slice whose step only a run can tell."""
    builder, step = current().builder, item.step
    ways = [_sliced(slice(item.start, item.stop, x), size) or AxisRange(0, size) for x in (1, -1)]
    start, distance = as_scalar(ways[0].start), builder.length_of(ways[0].size)
    if not surely_at_most(1, extremes(step)[0]):
        step = builder.check(step, op("Equal", step, 0), "a slice's step cannot be 0")
        is_back = op("Less", step, 0)
        start = op("SelectV2", is_back, as_scalar(ways[1].start), start)
        distance = op("SelectV2", is_back, builder.length_of(ways[1].size), distance)
    taken = op("Neg", op("FloorDiv", op("Neg", distance), op("Abs", step)))
    return op("AddV2", start, op("Mul", iota(builder.extent(taken, bound_of(size))), step))


def _listed(mask: Value, sizes: Shape) -> tuple[Value, ...]:
    """A mask as arrays of indices, which is how NumPy takes it beside other arrays."""
    if mask.shape != sizes:
        raise ProgramError(
            f"the mask has shape {list(mask.shape)}, and the axes that it indexes {list(sizes)}"
        )
    return nonzero(mask)


def _position(index: Integer, axis: int, size: int) -> Integer:
    """An integer index as a position from the start of its axis, checked to be in range."""
    builder = current().builder
    if not isinstance(size, Extent):
        if size == 0 or not (isinstance(index, Value) or -size <= index < size):
            which = "every index" if isinstance(index, Value) else f"index {index}"
            raise Failure(f"{which} is out of range for axis {axis}, whose size is {size}")
        if not isinstance(index, Value):
            return index + size if index < 0 else index
    position = as_int64(as_scalar(index))
    least, most = extremes(position)
    is_forward = surely_at_most(0, least)
    if is_forward and not isinstance(size, Extent) and surely_at_most(most, size - 1):
        return position
    return builder.positions(position, size, may_be_negative=not is_forward)


def _sliced(item: slice, size: Any) -> AxisRange | None:
    """The range that a slice takes of an axis, or None if it is plainly all of it."""
    start, stop, step = item.start, item.stop, item.step
    if start is None and stop is None and step == 1:
        return None
    if not any(isinstance(x, Value | Extent) for x in (start, stop, size)):
        return AxisRange(*span_of(start, stop, step, size), item)
    length: Integer = size.length if isinstance(size, Extent) else size
    lowest, highest = (0, length) if step > 0 else (-1, integers.plus(length, -1))

    def clipped(bound: Integer | None, default: Integer) -> Integer:
        if bound is None:
            return default
        least, most = extremes(bound)
        if surely_at_most(0, least):
            return integers.lesser(bound, highest)
        from_end = integers.greater(integers.plus(bound, length), lowest)
        if surely_at_most(most, -1):
            return from_end
        choices = map(as_scalar, (from_end, integers.lesser(bound, highest)))
        chosen = op("SelectV2", op("Less", as_scalar(bound), 0), *choices)
        current().builder.ranges[chosen] = lowest, extremes(highest)[1]
        return chosen

    first = clipped(start, lowest if step > 0 else highest)
    last = clipped(stop, highest if step > 0 else lowest)
    low, high = (first, last) if step > 0 else (last, first)
    distance = integers.minus(high, low)
    most = smallest(bound_of(size), integers.most_between(low, high))
    if (
        start is not None
        and stop is not None
        and all(surely_at_most(0, extremes(x)[0]) for x in (start, stop))
    ):
        most = smallest(
            most, integers.most_between(*((start, stop) if step > 0 else (stop, start)))
        )
    if not surely_at_most(integers.most_between(high, low), 0):
        distance = integers.greater(distance, 0)
    taken = integers.divided_up(distance, abs(step))
    if isinstance(taken, Value):
        taken = current().builder.extent(taken, ceil_div(largest(most, 0), abs(step)))
    return AxisRange(first, taken, step, item)


def _axes_taken(item: object) -> int:
    if isinstance(item, Value) and item.dtype is BOOLEAN:
        return len(item.shape)
    return item is not None and item is not ...


def _item(item: Any) -> Any:
    """None, `...`, a slice of integers, a whole number, or a tensor of integers or bools."""
    if item is None or item is ...:
        return item
    if is_size(item) and not isinstance(item, bool):
        return as_size(item)
    if isinstance(item, slice):
        step = 1 if item.step is None else at_run_time(item.step)
        step = int(known_int(item.step, "a slice's step")) if step is None else step
        if type(step) is int and step == 0:
            raise ProgramError("a slice's step cannot be 0")
        return slice(_bound(item.start), _bound(item.stop), step)
    if isinstance(item, list | tuple):
        item = array(item, None if item else INT64)
    if isinstance(item, Untyped) and item.kind == "int":
        return typed(item, INT64)
    if isinstance(item, Value) and (
        item.dtype.is_integer or (item.dtype is BOOLEAN and item.shape)
    ):
        return item
    raise ProgramError(
        f"an index is made of integers, slices, None, ... and masks, not of {describe(item)}"
    )


def _bound(x: object) -> Integer | None:
    if x is None:
        return None
    return known_int(x, "a slice's bound") if (found := at_run_time(x)) is None else found
