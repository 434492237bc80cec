"""Ops that reshape, reorder, join, split and pad."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from compiler.errors import ProgramError, quoted
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.arrays.indexing import get_item
from compiler.frontend.arrays.integers import Integer, greater, lesser, minus
from compiler.frontend.arrays.keys import WHOLE
from compiler.frontend.extents import bound_of, extents_in, is_bounded, with_size
from compiler.frontend.functions import windows
from compiler.frontend.onnx.ops.common import (
    InputOrAttribute,
    before_and_after,
    known_axes,
    known_sizes,
)
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.onnx.shapes import extents_of, integers_of, size_or_length
from compiler.frontend.tensors import broadcast_to, permuted, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import Symbolic, ceil_div, largest, smallest
from compiler.ir.value import Value, common_shape
from compiler.ops.attributes import resolve_axis

# Exporters write the largest int32 or int64 for a slice's open end.
_BEYOND_INT32, _BEYOND_ANY_SIZE = 2**31 - 1, 2**62
_OPEN_ENDS = (_BEYOND_INT32, 2**63 - 1)


@onnx_op("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = extents_of(shape, "the shape")
    if not allowzero:
        sizes = [x.shape[at] if size == 0 else size for at, size in enumerate(sizes)]
    return op("Reshape", x, shape=sizes)


@onnx_op("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    at = axis if axis == len(x.shape) else resolve_axis(axis, len(x.shape))
    return reshaped(x, (math.prod(x.shape[:at]), math.prod(x.shape[at:])))


@onnx_op("Squeeze")
def squeeze(x: Value, axes: InputOrAttribute | None = None) -> Value:
    return op("Squeeze", x, axis=None if axes is None else known_axes(axes, len(x.shape)))


@onnx_op("Unsqueeze")
def unsqueeze(x: Value, axes: InputOrAttribute) -> Value:
    numbers, sizes = known_sizes(axes, "the axes"), list(x.shape)
    for axis in sorted(known_axes(numbers, len(sizes) + len(numbers))):
        sizes.insert(axis, 1)
    return reshaped(x, tuple(sizes))


@onnx_op("Expand")
def expand(x: Value, shape: Value) -> Value:
    sizes = tuple(extents_of(shape, "the shape"))
    if extents_in((*x.shape, *sizes)):
        return broadcast_to(x, current().builder.broadcast_shape([x.shape, sizes]))
    return broadcast_to(x, common_shape([x.shape, sizes]))


@onnx_op("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return op("Tile", x, multiples=known_sizes(repeats, "the repeats"))


@onnx_op("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return op("Transpose", x, perm=perm)


@onnx_op("Concat")
def concat(*xs: Value, axis: int) -> Value:
    # PyTorch lets an empty vector join a tensor of any rank, and exports that.
    parts = [x for x in xs if x.shape != (0,)] or xs
    return op("ConcatV2", *_without_empty_misfits(parts, axis), axis=axis)


def _without_empty_misfits(parts: Sequence[Value], axis: int) -> Sequence[Value]:
    """ONNX Runtime ignores the other sizes of a part that adds nothing along the axis.

    An empty part that fits stays, since it may be a decoder's cache, which then grows in place.
    """
    if len({len(x.shape) for x in parts}) != 1 or any(map(is_bounded, parts)):
        return parts
    at = resolve_axis(axis, len(parts[0].shape))
    like = next((x for x in parts if x.shape[at] != 0), parts[0])
    return [x for x in parts if x.shape[at] != 0 or x.shape == with_size(like.shape, at, 0)]


@onnx_op("Split")
def onnx_split(
    x: Value,
    split: InputOrAttribute | None = None,
    *,
    axis: int,
    outputs: int,
    num_outputs: int = 0,
) -> list[Value]:
    at = resolve_axis(axis, len(x.shape))
    size = x.shape[at]
    if split is not None:
        sizes = known_sizes(split, "the split")
    else:
        each = ceil_div(size, outputs) if num_outputs else size // outputs
        sizes = [smallest(each, largest(0, size - each * number)) for number in range(outputs)]
    if len(sizes) != outputs or sum(sizes) != size or any(part < 0 for part in sizes):
        raise ProgramError(f"{size} elements do not make {outputs} parts of {quoted(sizes)}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [onnx_slice(x, [start], [end], [at]) for start, end in edges]


@onnx_op("Slice")
def onnx_slice(
    x: Value,
    starts: InputOrAttribute,
    ends: InputOrAttribute,
    axes: InputOrAttribute | None = None,
    steps: InputOrAttribute | None = None,
) -> Value:
    firsts, lasts, rank = _ends(starts, "the starts"), _ends(ends, "the ends"), len(x.shape)
    chosen = known_axes(range(len(firsts)) if axes is None else axes, rank)
    given = [1] * len(firsts) if steps is None else known_sizes(steps, "the steps")
    # As in ONNX Runtime, the largest integer is an open end going backwards too.
    lasts = [
        -_BEYOND_ANY_SIZE if step < 0 and type(last) is int and last in _OPEN_ENDS else last
        for last, step in zip(lasts, given, strict=True)
    ]
    if is_bounded(x) or any(isinstance(end, Value) for end in (*firsts, *lasts)):
        key = [WHOLE] * rank
        for axis, first, last, step in zip(chosen, firsts, lasts, given, strict=True):
            key[axis] = _run_time_slice(first, last, step, x.shape[axis])
        return get_item(x, tuple(key))
    begin, end, strides = (
        list[int | None]([None] * rank),
        list[int | None]([None] * rank),
        [1] * rank,
    )
    for axis, first, last, step in zip(chosen, firsts, lasts, given, strict=True):
        # Going backwards from before the first element, ONNX takes that one and Python none.
        first = 0 if step < 0 and first < -x.shape[axis] else first
        begin[axis], end[axis], strides[axis] = map(_within_any_size, (first, last, step))
    return op("StridedSlice", x, begin=begin, end=end, strides=strides)


def _ends(given: InputOrAttribute, what: str) -> list[Any]:
    return integers_of(given, what) if isinstance(given, Value) else list(given)


def _run_time_slice(first: Integer, last: Integer, step: int, size: Any) -> slice:
    """The slice of an axis whose size, or whose ends, are known only at run time."""
    length = size_or_length(size)

    def clamped(end: Integer) -> Integer:
        """Any end past these limits means the same, and no sum with a clamped end can wrap."""
        if not isinstance(end, Value):
            return _within_any_size(end)
        return lesser(greater(end, -1 - bound_of(size)), bound_of(size))

    first, last = clamped(first), clamped(last)
    if step < 0:
        return slice(greater(first, minus(0, length)), last, _within_any_size(step))
    from_start = not isinstance(first, Value) and first == 0
    to_end = last is length or (not isinstance(last, Value) and last >= _BEYOND_INT32)
    to_end = to_end and bound_of(size) <= _BEYOND_INT32
    return slice(None if from_start else first, None if to_end else last, _within_any_size(step))


def _within_any_size(number: int) -> int:
    if isinstance(number, Symbolic):
        return number
    return max(-_BEYOND_ANY_SIZE, min(number, _BEYOND_ANY_SIZE))


@onnx_op("Pad")
def pad(
    x: Value,
    pads: InputOrAttribute,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Value:
    rank = len(x.shape)
    given = dict(
        zip(known_axes(axes, rank), before_and_after(known_sizes(pads, "the pads")), strict=True)
    )
    pairs = [given.get(axis, (0, 0)) for axis in range(rank)]
    if choice(mode, "its mode", "constant", "reflect", "edge", "wrap") == "constant":
        is_given = value is not None and not (isinstance(value, Value) and value.size == 0)
        return op("PadV2", x, value if value is not None and is_given else 0, paddings=pairs)
    cropped = op("Pad", x, paddings=[[min(n, 0) for n in pair] for pair in pairs])
    return windows.pad(cropped, [[max(n, 0) for n in pair] for pair in pairs], mode) if rank else x


@onnx_op("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    if choice(mode, "its mode", "DCR", "CRD") == "DCR":
        blocks = permuted(reshaped(x, (batch, *block, depth, height, width)), [0, 3, 4, 1, 5, 2])
    else:
        blocks = permuted(reshaped(x, (batch, depth, *block, height, width)), [0, 1, 4, 2, 5, 3])
    return reshaped(blocks, (batch, depth, height * blocksize, width * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = reshaped(x, (batch, channels, rows, blocksize, columns, blocksize))
    order = (
        [0, 3, 5, 1, 2, 4]
        if choice(mode, "its mode", "DCR", "CRD") == "DCR"
        else [0, 1, 3, 5, 2, 4]
    )
    return reshaped(permuted(blocks, order), (batch, channels * blocksize**2, rows, columns))
