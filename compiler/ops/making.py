"""Ops that make a tensor from its shape."""

import math

from compiler.dtypes import ALL, FLOAT64, INT32, INT64, REAL, UINT64
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import iota
from compiler.ir.hlo.tensor import cast, count, reshape
from compiler.ir.machine import eq, select
from compiler.ir.sizes import ceil_div, is_size
from compiler.ir.value import Value, broadcast
from compiler.ops.attributes import (
    Axis,
    Numbers,
    Real,
    ResultType,
    Whole,
    checked_sizes,
    resolve_axis,
)
from compiler.ops.table import Indices, op


@op("Range", REAL, elementwise=False)
def arange(*, start: Real = 0, limit: Real, delta: Real = 1, to: ResultType = INT32) -> Value:
    """start + i * delta, up to but not including limit. Floats are computed in float64."""
    if to not in REAL:
        raise ProgramError(f"Range makes integers or floats, not {to}")
    if delta == 0:
        raise ProgramError("Range's delta cannot be 0")
    if all(map(is_size, (start, limit, delta))):
        return cast(
            _whole_range(start, limit, delta, to.min, to.max if to.is_integer else None), to
        )
    steps = (limit - start) / delta
    if to.is_integer or not math.isfinite(steps):
        raise ProgramError(f"Range of {to} needs {'whole' if to.is_integer else 'finite'} numbers")
    positions = iota((max(0, math.ceil(steps)),), 0)
    return cast(cast(positions, FLOAT64) * float(delta) + float(start), to)


def _whole_range(start: int, limit: int, delta: int, lowest: int, highest: int | None) -> Value:
    distance = limit - start if delta > 0 else start - limit
    length = ceil_div(distance, abs(delta)) if distance > 0 else 0
    ends = (start, start + (length - 1) * delta)
    if length and highest is not None and not all(lowest <= end <= highest for end in ends):
        raise ProgramError(f"Range from {ends[0]} to {ends[1]} does not fit its dtype")
    dtype = INT32 if all(abs(x) < 2**30 for x in (*ends, delta)) else INT64
    positions = iota((length,), 0, dtype)
    positions = positions if delta == 1 else positions * count(delta, dtype)
    return positions if start == 0 else positions + count(start, dtype)


@op("Fill", ALL, elementwise=False)
def fill(value: Value, *, dims: Numbers) -> Value:
    """A tensor of this shape, with a scalar in every place."""
    if value.size != 1:
        raise ProgramError(f"Fill's value must be a scalar, not shape {list(value.shape)}")
    return broadcast(reshape(value, ()), checked_sizes("dims", dims))


@op("OneHot", ALL, elementwise=False)
def one_hot(
    indices: Indices, on_value: Value, off_value: Value, *, depth: Whole, axis: Axis = -1
) -> Value:
    """Along a new axis, on_value at each index and off_value elsewhere, as for one out of range."""
    if on_value.size != 1 or off_value.size != 1:
        raise ProgramError("OneHot's on_value and off_value must be scalars")
    at, (depth,) = resolve_axis(axis, len(indices.shape) + 1), checked_sizes("depth", (depth,))
    before, after = indices.shape[:at], indices.shape[at:]
    dtype = INT32 if indices.dtype.max <= INT32.max and depth <= INT32.max else UINT64
    wanted = cast(reshape(indices, (*before, 1, *after)), dtype)
    is_on = eq(cast(iota((*before, depth, *after), at), dtype), wanted)
    return select(is_on, reshape(on_value, ()), reshape(off_value, ()))
