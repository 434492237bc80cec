"""Slices, as Python's and NumPy's, in TensorFlow's attributes."""

from typing import NamedTuple

from compiler.dtypes import ALL
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import Span, take_spans
from compiler.ir.hlo.slices import Stretch, update_slice
from compiler.ir.hlo.tensor import reshape
from compiler.ir.sizes import Symbolic, ceil_div
from compiler.ir.value import Value, broadcast, common_shape
from compiler.ops.attributes import Bounds, Mask, OptionalNumbers
from compiler.ops.table import op
from compiler.request import Shape


@op("StridedSlice", ALL, elementwise=False)
def strided_slice(
    input: Value,
    *,
    begin: Bounds,
    end: Bounds,
    strides: OptionalNumbers = None,
    begin_mask: Mask = 0,
    end_mask: Mask = 0,
    ellipsis_mask: Mask = 0,
    new_axis_mask: Mask = 0,
    shrink_axis_mask: Mask = 0,
) -> Value:
    """input[begin:end:strides, ...]. A mask's bit i makes entry i open, ..., None or an integer."""
    masks = _Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    spans, shape = _resolve(input.shape, begin, end, strides, masks)
    return reshape(take_spans(input, spans), shape)


@op("TensorStridedSliceUpdate", ALL, elementwise=False)
def strided_slice_update(
    input: Value,
    value: Value,
    *,
    begin: Bounds,
    end: Bounds,
    strides: OptionalNumbers = None,
    begin_mask: Mask = 0,
    end_mask: Mask = 0,
    ellipsis_mask: Mask = 0,
    new_axis_mask: Mask = 0,
    shrink_axis_mask: Mask = 0,
) -> Value:
    """The input with the value, which broadcasts, in place of that StridedSlice."""
    masks = _Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    spans, shape = _resolve(input.shape, begin, end, strides, masks)
    whole = common_shape([value.shape, shape])
    extra = len(whole) - len(shape)
    if whole != (1,) * extra + shape:
        raise ProgramError(
            f"a value of shape {list(value.shape)} does not fit a slice of shape {list(shape)}"
        )
    value = reshape(broadcast(value, whole), tuple(span.length for span in spans))
    return update_slice(input, value, [Stretch.fixed(*span) for span in spans])


class _Masks(NamedTuple):
    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink: int


def _resolve(
    shape: Shape, begin: Bounds, end: Bounds, strides: Shape | None, masks: _Masks
) -> tuple[list[Span], Shape]:
    """The span along each axis, and the slice's shape."""
    strides = (1,) * len(begin) if strides is None else strides
    if not len(begin) == len(end) == len(strides):
        raise ProgramError("begin, end and strides must have the same length")
    entries = [_Masks(*(mask >> at & 1 for mask in masks)) for at in range(len(begin))]
    skipped = len(shape) - sum(not (entry.ellipsis or entry.new_axis) for entry in entries)
    if skipped < 0:
        raise ProgramError(f"there are too many indices for shape {list(shape)}")
    if sum(entry.ellipsis for entry in entries) > 1:
        raise ProgramError("a slice may hold only one ellipsis")
    spans: list[Span] = []
    result: list[int] = []
    for entry, start, stop, step in zip(entries, begin, end, strides, strict=True):
        axis = len(spans)
        if entry.ellipsis:
            spans += [Span(0, size) for size in shape[axis : axis + skipped]]
            result += shape[axis : axis + skipped]
        elif entry.new_axis:
            result.append(1)
        elif entry.shrink:
            spans.append(Span(_position(start or 0, axis, shape[axis]), 1))
        else:
            start, stop = None if entry.begin else start, None if entry.end else stop
            spans.append(span_of(start, stop, step, shape[axis]))
            result.append(spans[-1].length)
    rest = shape[len(spans) :]
    return [*spans, *(Span(0, size) for size in rest)], (*result, *rest)


def _position(index: int, axis: int, size: int) -> int:
    if not -size <= index < size:
        raise ProgramError(f"index {index} is out of range for axis {axis}, whose size is {size}")
    return index + size if index < 0 else index


def span_of(start: int | None, stop: int | None, step: int, size: int) -> Span:
    """As `slice.indices`, which would not keep a size's formula."""
    if step == 0:
        raise ProgramError("a slice's step cannot be 0")
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def clipped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if bound < 0:
            return max(bound + size, lowest)
        # `min` would record a guard, and so give a slice that just reaches the end its own plan.
        room = highest - bound
        return (
            bound
            if isinstance(room, Symbolic) and room.trace.proves(room, ">=")
            else min(highest, bound)
        )

    first, last = (lowest, highest) if step > 0 else (highest, lowest)
    first, last = clipped(start, first), clipped(stop, last)
    distance = last - first if step > 0 else first - last
    length = ceil_div(distance, abs(step)) if distance > 0 else 0
    return Span(first, length, step if length > 1 else 1)
