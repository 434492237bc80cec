"""Ops that reorder, repeat, join and pad."""

import itertools

from compiler.dtypes import ALL
from compiler.errors import ProgramError, quoted
from compiler.ir.hlo import movement
from compiler.ir.hlo.movement import Coordinate, Span, permute, take_span
from compiler.ir.hlo.tensor import reshape
from compiler.ir.hlo.windows import Slide, Tap, slid_shape
from compiler.ir.value import Value, broadcast, common_shape, const
from compiler.ops.attributes import (
    Axes,
    Axis,
    MirrorMode,
    Numbers,
    OptionalNumbers,
    OptionalWhole,
    Pairs,
    Whole,
    Window,
    checked_sizes,
    other_axes,
    resolve_axes,
    resolve_axis,
)
from compiler.ops.table import op

_MOST_RESULTS = 1000


@op("Transpose", ALL, aliases=("permute",), elementwise=False)
def transpose(x: Value, *, perm: Axes = None) -> Value:
    """x with axis perm[i] as axis i; by default, with its axes in reverse order."""
    rank = len(x.shape)
    if len(resolve_axes(perm, rank)) != rank:
        raise ProgramError(f"perm {list(perm or ())} must name each axis of {list(x.shape)} once")
    return permute(x, range(rank)[::-1] if perm is None else [axis % rank for axis in perm])


@op("ReverseV2", ALL, aliases=("Reverse",), elementwise=False)
def reverse(tensor: Value, *, axis: Axes = None) -> Value:
    """The tensor backwards along the axes; by default, along all."""
    return movement.reverse(tensor, resolve_axes(axis, len(tensor.shape)))


@op("BroadcastTo", ALL, elementwise=False)
def broadcast_to(input: Value, *, shape: Numbers) -> Value:
    """The input repeated to a shape, with their last axes aligned."""
    if common_shape([input.shape, checked_sizes("shape", shape)]) != shape:
        raise ProgramError(f"cannot broadcast {list(input.shape)} to {quoted(list(shape))}")
    return broadcast(input, shape)


@op("Tile", ALL, elementwise=False)
def tile(input: Value, *, multiples: Numbers) -> Value:
    """The whole input, repeated this many times along each axis."""
    if len(checked_sizes("multiples", multiples)) != len(input.shape):
        raise ProgramError(
            f"multiples {quoted(list(multiples))} needs one for each axis of {list(input.shape)}"
        )
    pairs = list(zip(multiples, input.shape, strict=True))
    spaced = reshape(input, tuple(n for size in input.shape for n in (1, size)))
    repeated = broadcast(spaced, tuple(itertools.chain(*pairs)))
    return reshape(repeated, tuple(times * size for times, size in pairs))


@op("Diagonal", ALL, elementwise=False)
def diagonal(input: Value, *, offset: Whole = 0, axis1: Axis = 0, axis2: Axis = 1) -> Value:
    """The elements whose position on axis2 is that on axis1 plus offset, along a new last axis."""
    shape, rank = input.shape, len(input.shape)
    resolve_axes((axis1, axis2), rank)
    starts = {axis1 % rank: max(-offset, 0), axis2 % rank: max(offset, 0)}
    others = other_axes(rank, starts)
    length = max(0, min(shape[axis] - start for axis, start in starts.items()))
    coordinates = [
        Coordinate.along(rank - 2, starts[i]) if i in starts else Coordinate.along(others.index(i))
        for i in range(rank)
    ]
    return movement.view(input, (*(shape[axis] for axis in others), length), coordinates)


@op("ExtractWindows", ALL, aliases=("sliding_window_view",), elementwise=False)
def extract_windows(
    input: Value, *, window: Window, strides: Window = (1,), dilations: Window = (1,)
) -> Value:
    """Every window that fits, in the shape [*positions, *window]. Each axis has an entry."""
    rank = len(input.shape)
    entries = [given * rank if len(given) == 1 else given for given in (window, strides, dilations)]
    if any(len(given) != rank for given in entries):
        raise ProgramError(f"window, strides and dilations need 1 entry, or {rank} for the axes")
    slides = {i: Slide(*sizes) for i, sizes in enumerate(zip(input.shape, *entries, strict=True))}
    return Tap(slid_shape(input.shape, slides), entries[0]).read(input, slides)


@op("ConcatV2", ALL, aliases=("Concat", "concatenate", "cat"), elementwise=False)
def concat(*values: Value, axis: Axis = 0) -> Value:
    """The values joined along an axis."""
    first = values[0].shape
    at = resolve_axis(axis, len(first))
    for shape in (value.shape for value in values):
        if len(shape) != len(first) or shape[:at] + shape[at + 1 :] != first[:at] + first[at + 1 :]:
            raise ProgramError(
                f"cannot join shapes {list(first)} and {list(shape)} along axis {axis}: "
                "their other sizes must be equal"
            )
    return movement.concatenate(values, at)


@op("Pack", ALL, aliases=("stack",), elementwise=False)
def pack(*values: Value, axis: Axis = 0) -> Value:
    """Values of one shape, joined along a new axis."""
    shape = values[0].shape
    at = resolve_axis(axis, len(shape) + 1)
    for value in values:
        if value.shape != shape:
            raise ProgramError(
                f"cannot stack the different shapes {list(shape)} and {list(value.shape)}"
            )
    return movement.concatenate([reshape(x, (*shape[:at], 1, *shape[at:])) for x in values], at)


@op("Split", ALL, aliases=("SplitV",), elementwise=False)
def split(
    value: Value,
    *,
    axis: Axis = 0,
    num_split: OptionalWhole = None,
    size_splits: OptionalNumbers = None,
) -> tuple[Value, ...]:
    """The value cut along an axis into equal parts, or into given sizes of which one may be -1."""
    at = resolve_axis(axis, len(value.shape))
    size = value.shape[at]
    if size_splits is None:
        if num_split is None or not 1 <= num_split <= _MOST_RESULTS:
            raise ProgramError(f"Split needs size_splits, or num_split from 1 to {_MOST_RESULTS}")
        if size % num_split:
            raise ProgramError(
                f"an axis of size {size} does not split into {num_split} equal parts"
            )
        size_splits = (size // num_split,) * num_split
    rest = size - sum(part for part in size_splits if part != -1)
    sizes = [rest if part == -1 else part for part in size_splits]
    fits = sum(sizes) == size and all(part >= 0 for part in sizes) and size_splits.count(-1) < 2
    if not fits or not sizes or num_split not in (None, len(sizes)):
        raise ProgramError(f"size_splits {quoted(list(size_splits))} must add up to {size}")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(take_span(value, at, Span(*pair)) for pair in zip(starts, sizes, strict=False))


@op("Pad", ALL, elementwise=False)
def pad(input: Value, *, paddings: Pairs) -> Value:
    """The input with zeros before and after each axis. Negative padding crops."""
    return pad_with(input, const(0, input.dtype), paddings=paddings)


@op("PadV2", ALL, elementwise=False)
def pad_with(input: Value, constant_values: Value, *, paddings: Pairs) -> Value:
    """Pad, with a scalar in place of 0."""
    _check_paddings(input, paddings)
    if constant_values.size != 1:
        raise ProgramError(f"constant_values must be a scalar, not {list(constant_values.shape)}")
    if any(size + sum(pair) < 0 for size, pair in zip(input.shape, paddings, strict=True)):
        raise ProgramError(f"the paddings crop more than the whole of {list(input.shape)}")
    return movement.pad(input, paddings, reshape(constant_values, ()))


@op("MirrorPad", ALL, elementwise=False)
def mirror_pad(input: Value, *, paddings: Pairs, mode: MirrorMode = "REFLECT") -> Value:
    """The input with its mirror image at each end. SYMMETRIC repeats the edge; REFLECT does not."""
    _check_paddings(input, paddings)
    skip = int(mode == "REFLECT")
    for axis, (size, (before, after)) in enumerate(zip(input.shape, paddings, strict=True)):
        if not all(amount == 0 or 0 < amount <= size - skip for amount in (before, after)):
            raise ProgramError(
                f"{mode} padding of an axis of size {size} must be from 0 to {max(0, size - skip)}"
            )
        head = take_span(input, axis, Span(before - 1 + skip, before, -1))
        tail = take_span(input, axis, Span(size - 1 - skip, after, -1))
        input = movement.concatenate([head, input, tail], axis)
    return input


def _check_paddings(input: Value, paddings: Pairs) -> None:
    if len(paddings) != len(input.shape):
        raise ProgramError(f"paddings needs [before, after] for each axis of {list(input.shape)}")
