"""Functions that move elements about, and compute nothing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from compiler.dtypes import INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import (
    Array,
    Arrays,
    Axes,
    Axis,
    FixedInt,
    Size,
    Sizes,
    Type,
    Word,
    known_int,
)
from compiler.frontend.arrays.conversion import as_operand
from compiler.frontend.arrays.indexing import slice_axis
from compiler.frontend.arrays.promotion import promoted
from compiler.frontend.arrays.untyped import Untyped, is_operand, kind_of, shape_of, typed
from compiler.frontend.counts import as_count
from compiler.frontend.extents import Extent
from compiler.frontend.functions.table import function
from compiler.frontend.tensors import broadcast_to, iota, permuted, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value, padded
from compiler.ops.attributes import resolve_axes, resolve_axis
from compiler.request import Shape


@function("np.reshape", view=True)
def reshape(a: Array, shape: Sizes, order: Word = "C") -> Value:
    if order == "F":
        return transpose(op("Reshape", transpose(a), shape=shape[::-1]))
    if order != "C":
        raise ProgramError("the order must be 'C' or 'F': arrays here have no layout of their own")
    return op("Reshape", a, shape=shape)


@function("np.ravel", view=True)
@function(".flatten")
def ravel(a: Array, order: Word = "C") -> Value:
    return a if len(a.shape) == 1 else reshape(a, (a.size,), order)


def flat_or_along(a: Value, axis: int | None) -> tuple[Value, int]:
    """The array and its resolved axis. With no axis, NumPy works on the flattened array."""
    return (ravel(a), 0) if axis is None else (a, resolve_axis(axis, len(a.shape)))


def _distinct(axes: Shape, rank: int) -> list[int]:
    resolve_axes(axes, rank)
    return [axis % rank for axis in axes]


@function("np.transpose np.permute_dims", view=True)
def transpose(a: Array, axes: Axes | None = None) -> Value:
    rank = len(a.shape)
    if axes is not None and len(axes) != rank:
        raise ProgramError(
            f"transpose needs {rank} axes for shape {list(a.shape)}, not {len(axes)}"
        )
    return permuted(a, [*range(rank)][::-1] if axes is None else _distinct(axes, rank))


@function("np.swapaxes", view=True)
def swapaxes(a: Array, axis1: Axis, axis2: Axis) -> Value:
    perm = list(range(len(a.shape)))
    first, second = (resolve_axis(axis, len(perm)) for axis in (axis1, axis2))
    perm[first], perm[second] = second, first
    return permuted(a, perm)


@function("np.matrix_transpose np.linalg.matrix_transpose", view=True)
def matrix_transpose(x: Array) -> Value:
    return swapaxes(x, -2, -1)


@function("np.moveaxis", view=True)
def moveaxis(a: Array, source: Axes, destination: Axes) -> Value:
    rank = len(a.shape)
    if len(source) != len(destination):
        raise ProgramError("moveaxis needs as many destinations as sources")
    moves = dict(zip(_distinct(destination, rank), _distinct(source, rank), strict=True))
    others = (axis for axis in range(rank) if axis not in moves.values())
    return permuted(a, [moves[at] if at in moves else next(others) for at in range(rank)])


@function("np.squeeze", view=True)
def squeeze(a: Array, axis: Axes | None = None) -> Value:
    return a if axis == () else op("Squeeze", a, axis=axis)


@function("np.expand_dims", view=True)
def expand_dims(a: Array, axis: Axes) -> Value:
    for at in resolve_axes(axis, len(a.shape) + len(axis)):
        a = op("ExpandDims", a, axis=at)
    return a


@function("np.atleast_1d", view=True)
def atleast_1d(a: Array) -> Value:
    return reshaped(a, padded(a.shape, 1))


@function("np.atleast_2d", view=True)
def atleast_2d(a: Array) -> Value:
    return reshaped(a, padded(a.shape, 2))


@function("np.atleast_3d", view=True)
def atleast_3d(a: Array) -> Value:
    return a if len(a.shape) > 2 else expand_dims(atleast_2d(a), (2,))


@function("np.broadcast_to", view=True)
def _broadcast_to(array: Array, shape: Sizes) -> Value:
    return broadcast_to(array, shape)


@function("np.broadcast_arrays")
def broadcast_arrays(*args: Array) -> tuple[Value, ...]:
    shape = current().builder.broadcast_shape([x.shape for x in args])
    return tuple(broadcast_to(x, shape) for x in args)


@function(".view")
def reinterpret(a: Array, dtype: Type | None = None) -> Value:
    """NumPy rescales the last axis where the widths differ."""
    if dtype is None:
        return a
    if dtype.bits == a.dtype.bits:
        return op("Bitcast", a, to=dtype)
    if not a.shape or a.shape[-1] * a.dtype.bits % dtype.bits:
        raise ProgramError(f"the last axis of shape {list(a.shape)} is no whole number of {dtype}")
    shape = (*a.shape[:-1], a.shape[-1] * a.dtype.bits // dtype.bits)
    if dtype.bits > a.dtype.bits:
        a = reshaped(a, (*shape, dtype.bits // a.dtype.bits))
    return reshaped(op("Bitcast", a, to=dtype), shape)


@function("np.concatenate np.concat")
def concatenate(arrays: Arrays, axis: Axis | None = 0) -> Value:
    parts = promoted(*(map(ravel, arrays) if axis is None else arrays))
    return op("ConcatV2", *parts, axis=axis or 0)


@function("np.append")
def append(arr: Array, values: Array, axis: Axis | None = None) -> Value:
    return concatenate([arr, values], axis)


@function("np.resize")
def resize(a: Array, new_shape: Sizes) -> Value:
    if any(size < 0 for size in new_shape):
        raise ProgramError("a size cannot be negative")
    if a.size == 0:
        return broadcast_to(typed(0, a.dtype), new_shape)
    places = op("FloorMod", iota(math.prod(new_shape)), as_count(a.size))
    return reshaped(op("GatherV2", ravel(a), places, axis=0, mode="clip"), new_shape)


@function("np.stack")
def stack(arrays: Arrays, axis: Axis = 0) -> Value:
    return op("Pack", *promoted(*arrays), axis=axis)


@function("np.hstack")
def hstack(tup: Arrays) -> Value:
    return concatenate([*map(atleast_1d, tup)], 0 if len(tup[0].shape) < 2 else 1)


@function("np.vstack")
def vstack(tup: Arrays) -> Value:
    return concatenate([*map(atleast_2d, tup)])


@function("np.column_stack")
def column_stack(tup: Arrays) -> Value:
    return concatenate([x if len(x.shape) > 1 else reshaped(x, (x.size, 1)) for x in tup], 1)


@function("np.dstack")
def dstack(tup: Arrays) -> Value:
    return concatenate([*map(atleast_3d, tup)], 2)


def _cut(a: Value, axis: int, edges: Sequence[Any]) -> tuple[Value, ...]:
    return tuple(slice_axis(a, axis, start, stop) for start, stop in itertools.pairwise(edges))


@function("np.array_split", view=True)
def array_split(ary: Array, indices_or_sections: object, axis: Axis = 0) -> tuple[Value, ...]:
    axis = resolve_axis(axis, len(ary.shape))
    if isinstance(indices_or_sections, list | tuple):
        current().spend(20 * len(indices_or_sections))
        return _cut(ary, axis, [None, *indices_or_sections, None])
    if isinstance(indices_or_sections, Value) and indices_or_sections.shape:
        current().spend(20 * int(indices_or_sections.shape[0]))
        return _cut(ary, axis, [None, *unstack(indices_or_sections), None])
    count = int(known_int(indices_or_sections, "the number of sections"))
    if count < 1:
        raise ProgramError("the number of sections must be at least 1")
    current().spend(20 * count)
    each, extra = divmod(ary.shape[axis], count)
    return _cut(ary, axis, [at * each + min(at, extra) for at in range(count + 1)])


@function("np.split", view=True)
def split(ary: Array, indices_or_sections: object, axis: Axis = 0) -> tuple[Value, ...]:
    parts = array_split(ary, indices_or_sections, axis)
    is_count = not isinstance(indices_or_sections, list | tuple) and not shape_of(
        as_operand(indices_or_sections)
    )
    if is_count and ary.shape[axis] % len(parts):
        raise ProgramError(
            f"{ary.shape[axis]} does not split into {len(parts)} equal parts: use array_split"
        )
    return parts


@function("np.hsplit", view=True)
def hsplit(ary: Array, indices_or_sections: object) -> tuple[Value, ...]:
    return split(ary, indices_or_sections, 1 if len(ary.shape) > 1 else 0)


@function("np.vsplit", view=True)
def vsplit(ary: Array, indices_or_sections: object) -> tuple[Value, ...]:
    return split(ary, indices_or_sections, 0)


@function("np.unstack", view=True)
def unstack(x: Array, *, axis: Axis = 0) -> tuple[Value, ...]:
    count = x.shape[resolve_axis(axis, len(x.shape))]
    return tuple(squeeze(part, (axis,)) for part in (split(x, count, axis) if count else ()))


@function("np.tile")
def tile(A: Array, reps: Sizes) -> Value:
    rank = max(len(A.shape), len(reps))
    return op("Tile", reshaped(A, padded(A.shape, rank)), multiples=padded(reps, rank))


@function("np.flip", view=True)
def flip(m: Array, axis: Axes | None = None) -> Value:
    return op("ReverseV2", m, axis=resolve_axes(axis, len(m.shape)))


@function("np.flipud", view=True)
def flipud(m: Array) -> Value:
    return flip(m, (0,))


@function("np.fliplr", view=True)
def fliplr(m: Array) -> Value:
    return flip(m, (1,))


@function("np.rot90", view=True)
def rot90(m: Array, k: FixedInt = 1) -> Value:
    for _ in range(k % 4):
        m = swapaxes(flip(m, (1,)), 0, 1)
    return m


@function("np.roll")
def roll(a: Array, shift: object, axis: Axes | None = None) -> Value:
    if axis is None:
        return reshaped(roll(ravel(a), shift, (0,)), a.shape)
    shifts = list(shift) if isinstance(shift, list | tuple) else [shift]
    count = max(len(shifts), len(axis))
    if len(shifts) not in (1, count) or len(axis) not in (1, count):
        raise ProgramError("roll needs one shift, or one for each axis")
    current().spend(20 * count)
    for at in range(count):
        a = _rolled(a, shifts[at % len(shifts)], resolve_axis(axis[at % len(axis)], len(a.shape)))
    return a


def _rolled(a: Value, shift: object, axis: int) -> Value:
    size = a.shape[axis]
    if size == 0:
        return a
    is_computed = isinstance(shift, Untyped | Value) or isinstance(size, Extent)
    if is_computed and is_operand(shift) and kind_of(shift) == "int" and not shape_of(shift):
        length = current().builder.length_of(size)
        first = op("FloorMod", op("Neg", typed(shift, INT64)), length)
        # A negative index counts from the end.
        return op("GatherV2", a, op("Sub", op("AddV2", iota(size), first), length), axis=axis)
    steps = known_int(shift, "roll's shift")
    steps = steps if -size < steps < size else steps % size
    return (
        a
        if steps == 0
        else concatenate(
            [slice_axis(a, axis, -steps, None), slice_axis(a, axis, None, -steps)], axis
        )
    )


def _above(rows: int, columns: int) -> Value:
    """How far each element of a matrix is above its diagonal."""
    return op("Sub", iota(columns), reshaped(iota(rows), (rows, 1)))


def band(name: str, rows: int, columns: int, k: int) -> Value:
    """A matrix of bools: the comparison `name` of each element's diagonal with `k`."""
    return op(name, _above(rows, columns), as_count(k))


def _triangle(name: str, m: Value, k: int) -> Value:
    if not m.shape:
        raise ProgramError("a triangle needs a matrix, not a scalar")
    rows, columns = (m.shape * 2)[-2:]
    return op("SelectV2", band(name, rows, columns, k), m, 0)


@function("np.tril")
def tril(m: Array, k: Size = 0) -> Value:
    return _triangle("LessEqual", m, k)


@function("np.triu")
def triu(m: Array, k: Size = 0) -> Value:
    return _triangle("GreaterEqual", m, k)


@function("np.diagonal", view=True)
def diagonal(a: Array, offset: FixedInt = 0, axis1: Axis = 0, axis2: Axis = 1) -> Value:
    return op("Diagonal", a, offset=offset, axis1=axis1, axis2=axis2)


@function("np.diag")
def diag(v: Array, k: FixedInt = 0) -> Value:
    if len(v.shape) == 2:
        return diagonal(v, k)
    if len(v.shape) != 1:
        raise ProgramError(f"diag takes a vector or a matrix, not shape {list(v.shape)}")
    row = op("Pad", v, paddings=[[max(k, 0), max(-k, 0)]])
    return op("SelectV2", band("Equal", row.size, row.size, k), row, 0)


@function("np.diagflat")
def diagflat(v: Array, k: FixedInt = 0) -> Value:
    return diag(ravel(v), k)


@function("np.fill_diagonal", in_place=True)
def fill_diagonal(a: Array, val: Array) -> Value:
    if len(a.shape) != 2 or val.shape:
        raise ProgramError("fill_diagonal takes a matrix and one number")
    return op("SelectV2", band("Equal", a.shape[0], a.shape[1], 0), op("Cast", val, to=a.dtype), a)
