"""Scans, sorts, searches, and the statistics that need an order."""

import math
from typing import Any

from compiler.dtypes import BOOLEAN, FLOAT64, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Axes,
    Axis,
    Flag,
    Type,
    Word,
    choice,
    known_number,
)
from compiler.frontend.arrays.conversion import as_operand, astype
from compiler.frontend.arrays.indexing import get_item, slice_axis
from compiler.frontend.arrays.promotion import (
    accumulating,
    inexact,
    is_inexact,
    promoted,
    result_type,
)
from compiler.frontend.arrays.untyped import kind_of, shape_of, typed, widest
from compiler.frontend.builder import implicit_cast
from compiler.frontend.counts import as_count
from compiler.frontend.extents import Extent
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.elementwise import where
from compiler.frontend.functions.moving import flat_or_along, moveaxis
from compiler.frontend.functions.table import function
from compiler.frontend.functions.ufuncs import add, divide, multiply, subtract
from compiler.frontend.tensors import full, iota, permuted, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axes
from compiler.request import Shape


def scan(name: str, a: Value, axis: int | None) -> Value:
    a, axis = flat_or_along(a, axis)
    if a.dtype is BOOLEAN:
        name = {"Cumsum": "Cummax", "Cumprod": "Cummin"}.get(name, name)
    return op(name, a, axis=axis)


@function("np.cumsum")
def cumsum(a: Array, axis: Axis | None = None, dtype: Type | None = None) -> Value:
    return scan("Cumsum", accumulating(a) if dtype is None else astype(a, dtype), axis)


@function("np.cumprod")
def cumprod(a: Array, axis: Axis | None = None, dtype: Type | None = None) -> Value:
    return scan("Cumprod", accumulating(a) if dtype is None else astype(a, dtype), axis)


@function("np.cumulative_sum")
def cumulative_sum(x: Array, *, axis: Axis | None = None, dtype: Type | None = None) -> Value:
    if axis is None and len(x.shape) > 1:
        raise ProgramError("cumulative_sum needs axis= for more than one axis")
    return cumsum(x, axis, dtype)


def _without_nan(a: Value, instead: int) -> Value:
    return op("SelectV2", op("Equal", a, a), a, instead) if is_inexact(a.dtype) else a


@function("np.nancumsum")
def nancumsum(a: Array, axis: Axis | None = None, dtype: Type | None = None) -> Value:
    return cumsum(_without_nan(a, 0), axis, dtype)


@function("np.nancumprod")
def nancumprod(a: Array, axis: Axis | None = None, dtype: Type | None = None) -> Value:
    return cumprod(_without_nan(a, 1), axis, dtype)


@function("np.sort")
@function(".sort", in_place=True)
def sort(
    a: Array, axis: Axis | None = -1, kind: Word | None = None, *, stable: Flag = True
) -> Value:
    a, axis = flat_or_along(a, axis)
    return op("Sort", a, axis=axis)


@function("np.argsort")
def argsort(
    a: Array, axis: Axis | None = -1, kind: Word | None = None, *, stable: Flag = True
) -> Value:
    a, axis = flat_or_along(a, axis)
    return op("ArgSort", a, axis=axis)


@function("np.searchsorted")
def searchsorted(a: Array, v: Array, side: Word = "left") -> Value:
    return op("SearchSorted", *promoted(a, v), side=choice(side, "side", "left", "right"))


@function("np.digitize")
def digitize(x: Array, bins: Array, right: Flag = False) -> Value:
    """Bins may also decrease."""
    side = "left" if right else "right"
    if len(bins.shape) != 1 or bins.size < 2:
        return searchsorted(bins, x, side)
    falls = widest(ufuncs.greater(slice_axis(bins, 0, None, 1), slice_axis(bins, 0, -1, None)))
    found = searchsorted(op("SelectV2", falls, slice_axis(bins, 0, None, None, -1), bins), x, side)
    return op("SelectV2", reshaped(falls, ()), op("Sub", as_count(bins.size), found), found)


def _sorted_last(a: Value, axis: Shape | None, may_be_empty: bool) -> tuple[Value, Shape]:
    """`a` with these axes merged into a sorted last axis, and the shape that `keepdims` gives.

    With `may_be_empty`, an empty row is given one NaN.
    """
    axes = resolve_axes(axis, len(a.shape))
    others = [at for at in range(len(a.shape)) if at not in axes]
    count = math.prod(a.shape[at] for at in axes)
    if count == 0 and not may_be_empty:
        raise ProgramError(f"there is no median or quantile of nothing: shape {list(a.shape)}")
    rows = reshaped(permuted(a, [*others, *axes]), (*[a.shape[at] for at in others], count))
    if count == 0:
        rows = full(math.nan, inexact(a).dtype, (*rows.shape[:-1], 1))
    return sort(rows), tuple(1 if at in axes else size for at, size in enumerate(a.shape))


def _last_of(size: int) -> Value:
    """The last position on an axis."""
    return (
        op("Sub", size.length, 1) if isinstance(size, Extent) else typed(as_count(size - 1), INT64)
    )


def _clipped(rows: Value, places: Value) -> Value:
    return op("GatherV2", rows, places, axis=-1, mode="clip")


def _nan_if_empty(rows: Value, result: Value) -> Value:
    if not isinstance(size := rows.shape[-1], Extent):
        return result
    return op("SelectV2", op("Equal", size.length, 0), math.nan, result)


def _unless_nan(rows: Value, result: Value) -> Value:
    """The result, or NaN for a row that has one. A sorted row has its NaNs at the end."""
    size = rows.shape[-1]
    last = _clipped(rows, _last_of(size)) if isinstance(size, Extent) else get_item(rows, (..., -1))
    return (
        op("SelectV2", op("IsNan", last), math.nan, result)
        if rows.dtype.kind == "float"
        else result
    )


@function("np.median")
def median(a: Array, axis: Axes | None = None, *, keepdims: Flag = False) -> Value:
    rows, kept = _sorted_last(a, axis, may_be_empty=True)
    if isinstance(count := rows.shape[-1], Extent):
        places = op("FloorDiv", op("AddV2", _last_of(count), iota(2)), 2)
        low, high = (inexact(_clipped(rows, get_item(places, at))) for at in (0, 1))
        is_odd = op("Equal", op("FloorMod", count.length, 2), 1)
        result = op("SelectV2", is_odd, low, op("Mul", op("AddV2", low, high), 0.5))
        result = _nan_if_empty(rows, result)
    else:
        middle = slice_axis(rows, len(rows.shape) - 1, (count - 1) // 2, count // 2 + 1)
        result = op("Mean", inexact(middle), axis=-1)
    result = _unless_nan(rows, result)
    return reshaped(result, kept) if keepdims else result


def _last_present(rows: Value) -> Value:
    """The position of the last number in each sorted row, or 0 in a row that is all NaN."""
    count = op("Sum", implicit_cast(op("Equal", rows, rows), INT64), axis=-1, keepdims=True)
    return op("Maximum", op("Sub", count, 1), 0)


@function("np.nanmedian")
def nanmedian(a: Array, axis: Axes | None = None, *, keepdims: Flag = False) -> Value:
    if a.dtype.kind != "float":
        return median(a, axis, keepdims=keepdims)
    rows, kept = _sorted_last(a, axis, may_be_empty=True)
    places = op("FloorDiv", op("AddV2", _last_present(rows), iota(2)), 2)
    result = op("Mean", op("TakeAlongAxis", rows, places, axis=-1, mode="clip"), axis=-1)
    result = _nan_if_empty(rows, result)
    return reshaped(result, kept) if keepdims else result


def _quantiles(name: str, top: int, skips_nan: bool = False) -> None:
    @function(name)
    def quantile(a: Array, q: object, axis: Axes | None = None, *, keepdims: Flag = False) -> Value:
        """Interpolates linearly, which is NumPy's default method."""
        levels: list[Any] = [
            known_number(x, "q") for x in (q if isinstance(q, list | tuple) else [q])
        ]
        if not all(not isinstance(x, complex) and 0 <= x <= top for x in levels):
            raise ProgramError(f"q must be from 0 to {top}")
        rows, kept = _sorted_last(a, axis, may_be_empty=skips_nan)
        level, skips = as_operand(q), skips_nan and a.dtype.kind == "float"
        last = _last_present(rows) if skips else _last_of(rows.shape[-1])

        def at(places: Value) -> Value:
            if skips:
                places = op("Minimum", places, last)
                return op("TakeAlongAxis", rows, places, axis=-1, mode="clip")
            return _clipped(rows, places)

        def by_level(result: Value) -> Value:
            """The result in its final shape, where several quantiles lie along the first axis."""
            result = reshaped(result, rows.shape[:-1] + shape_of(level))
            result = moveaxis(result, (-1,), (0,)) if shape_of(level) else result
            result = result if skips else _unless_nan(rows, result)
            if skips:
                result = _nan_if_empty(rows, result)
            elif isinstance(size := rows.shape[-1], Extent):
                cause = "there is no quantile of an empty array"
                result = current().builder.check(result, op("Equal", size.length, 0), cause)
            return reshaped(result, shape_of(level) + kept) if keepdims else result

        if top == 1 and kind_of(level) == "int":  # NumPy takes the ends as they are.
            return by_level(at(op("Mul", typed(level, INT64), last)))
        dtype = result_type([inexact(rows), level])
        position = op(
            "Mul", op("RealDiv", typed(level, FLOAT64), top), implicit_cast(last, FLOAT64)
        )
        below = op("Floor", position)
        low, high = (
            implicit_cast(at(op("AddV2", implicit_cast(below, INT64), step)), dtype)
            for step in (0, 1)
        )
        part, gap = implicit_cast(op("Sub", position, below), dtype), op("Sub", high, low)
        from_above = subtract(high, multiply(gap, subtract(1, part)))
        result = widest(where(op("Less", part, 0.5), add(low, multiply(gap, part)), from_above))
        return by_level(result)


_quantiles("np.quantile", 1)
_quantiles("np.percentile", 100)
_quantiles("np.nanquantile", 1, skips_nan=True)
_quantiles("np.nanpercentile", 100, skips_nan=True)


@function("np.interp")
def interp(
    x: Array, xp: Array, fp: Array, left: AnyOperand | None = None, right: AnyOperand | None = None
) -> Value:
    if len(xp.shape) != 1 or xp.shape != fp.shape or xp.size == 0:
        raise ProgramError("interp's xp and fp must be vectors of one length, and not empty")
    if "complex" in (x.dtype.kind, xp.dtype.kind):
        raise ProgramError("interp's x and xp must be real")
    x, xp, fp = implicit_cast(x, FLOAT64), implicit_cast(xp, FLOAT64), promoted(fp, widest(0.0))[0]

    def at(table: Value, index: Value | int) -> Value:
        return op("GatherV2", table, typed(index, INT64), mode="clip")

    after = searchsorted(xp, x, "right")
    before = op("Sub", after, 1)
    x0, y0 = at(xp, before), at(fp, before)
    slope = divide(subtract(at(fp, after), y0), subtract(at(xp, after), x0))
    result = where(op("Equal", x, x0), y0, add(multiply(slope, subtract(x, x0)), y0))
    last = _last_of(xp.size)
    if isinstance(xp.size, Extent) or isinstance(fp.size, Extent):
        builder, cause = current().builder, "interp's xp and fp must have one length, and not 0"
        differ = op("NotEqual", last, _last_of(fp.size))
        is_wrong = op("LogicalOr", differ, op("Less", last, 0))
        result = builder.checked_whole(widest(result), is_wrong, cause)
    result = where(op("Less", x, at(xp, 0)), at(fp, 0) if left is None else left, result)
    result = where(op("Greater", x, at(xp, last)), at(fp, last) if right is None else right, result)
    return widest(result)
