"""Padding, and functions of neighbouring elements."""

from typing import Any

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Axes,
    Axis,
    FixedInt,
    Sizes,
    Word,
    choice,
    known_int,
)
from compiler.frontend.arrays.conversion import as_operand, as_tensor, astype
from compiler.frontend.arrays.indexing import get_item, slice_axis
from compiler.frontend.arrays.promotion import inexact, promoted
from compiler.frontend.arrays.untyped import Operand, shape_of, typed, widest
from compiler.frontend.counts import as_count
from compiler.frontend.extents import with_size
from compiler.frontend.functions.moving import atleast_1d, concatenate, flip, ravel
from compiler.frontend.functions.products import conjugated, matmul
from compiler.frontend.functions.reductions import total
from compiler.frontend.functions.table import function
from compiler.frontend.functions.ufuncs import add, divide, multiply, not_equal, subtract
from compiler.frontend.tensors import broadcast_to, iota, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axis


def _pairs(given: Any, rank: int, what: str) -> list[tuple[Any, Any]]:
    """A (before, after) for each axis, from one item, one pair, or a list of those."""
    is_nested = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    rows = [x if isinstance(x, list | tuple) else [x] for x in (given if is_nested else [given])]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ProgramError(
            f"pad's {what} must be a number, a pair, or a pair for each of {rank} axes"
        )
    return [(row[0], row[-1]) for row in rows * (rank // len(rows))]


@function("np.pad")
def pad(
    array: Array, pad_width: object, mode: Word = "constant", *, constant_values: object = 0
) -> Value:
    choice(mode, "pad's mode", "constant", "edge", "reflect", "symmetric", "wrap")
    rank = len(array.shape)
    widths = [
        [known_int(n, "pad_width") for n in pair] for pair in _pairs(pad_width, rank, "pad_width")
    ]
    if any(n < 0 for pair in widths for n in pair):
        raise ProgramError("pad_width cannot be negative")
    if mode == "constant" and not isinstance(constant_values, list | tuple):
        return _filled(array, widths, constant_values)
    fills = _pairs(constant_values, rank, "constant_values")
    for axis, (before, after) in enumerate(widths):
        if mode == "constant":
            array = _filled(array, _only(axis, rank, before, 0), fills[axis][0])
            array = _filled(array, _only(axis, rank, 0, after), fills[axis][1])
        elif before or after:
            array = _extended(array, axis, before, after, mode)
    return array


def _only(axis: int, rank: int, before: int, after: int) -> list[list[int]]:
    return [[before, after] if at == axis else [0, 0] for at in range(rank)]


def _filled(x: Value, widths: list[list[int]], fill: object) -> Value:
    return op("PadV2", x, astype(as_operand(fill), x.dtype), paddings=widths)


def _resized(x: Value, axis: int, size: int) -> Value:
    return broadcast_to(x, with_size(x.shape, axis, size))


def _extended(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """`x` padded along one axis with its own elements."""
    size = x.shape[axis]
    if size == 0:
        raise ProgramError(f"an empty axis cannot be padded in the mode {mode}")
    if mode == "edge" or size == 1:
        first, last = slice_axis(x, axis, None, 1), slice_axis(x, axis, -1, None)
        return concatenate([_resized(first, axis, before), x, _resized(last, axis, after)], axis)
    if before < size and after < size:
        if mode == "wrap":
            return concatenate(
                [slice_axis(x, axis, size - before, None), x, slice_axis(x, axis, None, after)],
                axis,
            )
        return op(
            "MirrorPad", x, paddings=_only(axis, len(x.shape), before, after), mode=mode.upper()
        )
    if mode != "wrap":
        mirrored = flip(x, (axis,))
        x = concatenate(
            [x, slice_axis(mirrored, axis, 1, -1) if mode == "reflect" else mirrored], axis
        )
    indices = op("FloorMod", iota(before + size + after, -before), as_count(x.shape[axis]))
    return op("GatherV2", x, indices, axis=axis, mode="clip")


@function("np.diff")
def diff(
    a: Array,
    n: FixedInt = 1,
    axis: Axis = -1,
    prepend: Array | None = None,
    append: Array | None = None,
) -> Value:
    axis = resolve_axis(axis, len(a.shape))
    if n < 0:
        raise ProgramError("diff's n cannot be negative")
    current().spend(60 * n)
    if n and (prepend is not None or append is not None):
        edge = with_size(a.shape, axis, 1)
        parts = [
            x if x.shape else broadcast_to(x, edge) for x in (prepend, a, append) if x is not None
        ]
        a = concatenate(parts, axis)
    differ = not_equal if a.dtype is BOOLEAN else subtract
    for _ in range(n):
        a = widest(differ(slice_axis(a, axis, 1, None), slice_axis(a, axis, None, -1)))
    return a


@function("np.ediff1d")
def ediff1d(ary: Array) -> Value:
    flat = ravel(ary)
    return widest(subtract(slice_axis(flat, 0, 1, None), slice_axis(flat, 0, None, -1)))


@function("np.gradient")
def gradient(f: Array, *varargs: AnyOperand, axis: Axes | None = None) -> Value | tuple[Value, ...]:
    """Central differences, and one-sided ones at the ends, for even spacings."""
    f, rank = inexact(f), len(f.shape)
    axes = [resolve_axis(at, rank) for at in (range(rank) if axis is None else axis)]
    spacings = varargs or (1.0,)
    if len(spacings) not in (1, len(axes)) or any(map(shape_of, spacings)):
        raise ProgramError("gradient takes one spacing, or one for each axis; not coordinates")
    if any(f.shape[at] < 2 for at in axes):
        raise ProgramError("gradient needs at least 2 elements along each axis")

    def slope(at: int, low: tuple[Any, Any], high: tuple[Any, Any], run: Operand) -> Value:
        return astype(
            divide(subtract(slice_axis(f, at, *high), slice_axis(f, at, *low)), run), f.dtype
        )

    slopes = tuple(
        concatenate(
            [
                slope(at, (None, 1), (1, 2), step),
                slope(at, (None, -2), (2, None), multiply(2.0, step)),
                slope(at, (-2, -1), (-1, None), step),
            ],
            at,
        )
        for at, step in zip(axes, spacings * len(axes), strict=False)
    )
    return slopes[0] if len(slopes) == 1 else slopes


@function("np.trapezoid np.trapz")
def trapezoid(y: Array, x: Array | None = None, dx: AnyOperand = 1.0, axis: Axis = -1) -> Value:
    axis = resolve_axis(axis, len(y.shape))
    if x is not None and len(x.shape) == 1:
        dx = reshaped(diff(x), (x.size - 1, *[1] * (len(y.shape) - axis - 1)))
    elif x is not None:
        dx = diff(x, axis=axis - len(y.shape))
    heights = add(slice_axis(y, axis, 1, None), slice_axis(y, axis, None, -1))
    return total(widest(divide(multiply(dx, heights), 2.0)), (axis - len(y.shape),))


@function("np.lib.stride_tricks.sliding_window_view sliding_window_view", view=True)
def sliding_window_view(x: Array, window_shape: Sizes, axis: Axes | None = None) -> Value:
    rank = len(x.shape)
    axes = range(rank) if axis is None else [resolve_axis(at, rank) for at in axis]
    if len(axes) != len(window_shape):
        raise ProgramError("sliding_window_view needs one size for each axis")
    for at, size in zip(axes, window_shape, strict=True):
        if not 0 < size <= x.shape[at]:
            raise ProgramError(f"a window of {size} does not fit an axis of {x.shape[at]}")
        window = [size if other == at else 1 for other in range(len(x.shape))]
        windows = op("ExtractWindows", x, window=window)
        x = reshaped(windows, (*windows.shape[: len(window)], size))
    return x


@function("np.lib.stride_tricks.as_strided", view=True)
def as_strided(x: Array, shape: Sizes, strides: Sizes) -> Value:
    """Takes only a vector, and a view that stays within it. The strides are in bytes."""
    size = x.dtype.itemsize
    if len(x.shape) != 1 or len(shape) != len(strides) or any(s % size or s < 0 for s in strides):
        raise ProgramError(
            "as_strided takes a vector, and for each axis a stride of some whole elements"
        )
    last = sum((n - 1) * (stride // size) for n, stride in zip(shape, strides, strict=True))
    if all(shape) and last >= x.size:
        raise ProgramError("as_strided would reach past the end of its array")
    positions = broadcast_to(typed(0, INT64), tuple(shape))
    for axis, (n, stride) in enumerate(zip(shape, strides, strict=True)):
        steps = reshaped(op("Mul", iota(n), stride // size), (n, *[1] * (len(shape) - axis - 1)))
        positions = op("AddV2", positions, steps)
    return as_tensor(get_item(x, positions))


def _sliding_products(longer: Value, shorter: Value, mode: str) -> Value:
    """The dot product of `shorter` with each window of `longer`."""
    reach = shorter.size - 1
    widths = {"full": [reach, reach], "same": [reach - reach // 2, reach // 2], "valid": [0, 0]}
    padded = op("Pad", longer, paddings=[widths[choice(mode, "the mode", *widths)]])
    return matmul(op("ExtractWindows", padded, window=shorter.shape), shorter)


def _vectors(a: Value, v: Value) -> list[Value]:
    if any(len(x.shape) > 1 or x.size == 0 for x in (a, v)):
        raise ProgramError("convolve and correlate take two vectors that are not empty")
    return promoted(atleast_1d(a), atleast_1d(v))


@function("np.convolve")
def convolve(a: Array, v: Array, mode: Word = "full") -> Value:
    a, v = _vectors(a, v)
    return (
        _sliding_products(v, flip(a), mode)
        if v.size > a.size
        else _sliding_products(a, flip(v), mode)
    )


@function("np.correlate")
def correlate(a: Array, v: Array, mode: Word = "valid") -> Value:
    a, v = _vectors(a, v)
    v = conjugated(v)
    return flip(_sliding_products(v, a, mode)) if v.size > a.size else _sliding_products(a, v, mode)
