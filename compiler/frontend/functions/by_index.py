"""Reading and writing through arrays of indices, and the methods of universal functions."""

import math

from compiler.dtypes import BOOLEAN, FLOAT64, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Axes,
    Axis,
    Flag,
    Size,
    Sizes,
    Word,
    choice,
    known_int,
    size_or_extent,
)
from compiler.frontend.arrays.conversion import as_operand, as_tensor, astype
from compiler.frontend.arrays.indexing import get_item, set_item, slice_axis
from compiler.frontend.arrays.integers import as_int64
from compiler.frontend.arrays.keys import has_mask, is_view
from compiler.frontend.arrays.promotion import accumulating, is_same_kind, result_type
from compiler.frontend.arrays.untyped import Operand, shape_of, typed, widest
from compiler.frontend.builder import implicit_cast
from compiler.frontend.counts import as_count
from compiler.frontend.extents import is_bounded
from compiler.frontend.functions.elementwise import in_place, where
from compiler.frontend.functions.making import linspace, meshgrid
from compiler.frontend.functions.moving import flat_or_along, ravel
from compiler.frontend.functions.ordering import scan, searchsorted
from compiler.frontend.functions.reductions import largest_or
from compiler.frontend.functions.table import FUNCTIONS, Function, function
from compiler.frontend.functions.ufuncs import (
    UFUNCS,
    Ufunc,
    add,
    divide,
    equal,
    multiply,
    negative,
    subtract,
)
from compiler.frontend.tensors import broadcast_to, iota, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

_SCATTERS = {"add": "Add", "subtract": "Add", "multiply": "Mul", "maximum": "Max", "minimum": "Min"}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any"}
_SCANS = {"add": "Cumsum", "multiply": "Cumprod", "maximum": "Cummax", "minimum": "Cummin"}


@function("np.take")
def take(a: Array, indices: Array, axis: Axis | None = None, *, mode: Word = "raise") -> Value:
    a, axis = flat_or_along(a, axis)
    if choice(mode, "take's mode", "raise", "wrap", "clip") == "wrap" and indices.dtype.is_integer:
        indices = op(
            "FloorMod", implicit_cast(indices, INT64), current().builder.length_of(a.shape[axis])
        )
    return op("GatherV2", a, indices, axis=axis, mode="clip" if mode == "clip" else "error")


@function("np.take_along_axis")
def take_along_axis(arr: Array, indices: Array, axis: Axis | None = -1) -> Value:
    arr, axis = flat_or_along(arr, axis)
    return op("TakeAlongAxis", arr, indices, axis=axis)


@function("np.bincount")
def bincount(x: Array, weights: Array | None = None, minlength: Size = 0) -> Value:
    """A `minlength` is taken as the exact length, so a value past it is an index out of range."""
    if minlength < 0:
        raise ProgramError("bincount's minlength cannot be negative")
    if len(x.shape) != 1 or not (x.dtype.is_integer or x.dtype is BOOLEAN):
        raise ProgramError("bincount takes a vector of integers")
    if weights is not None and (weights.shape != x.shape or weights.dtype.kind == "complex"):
        raise ProgramError("bincount's weights must be real, and have the shape of x")
    bins = as_int64(x)
    length = minlength or _bins_for(x)
    bins = op("SelectV2", op("Less", bins, 0), current().builder.length_of(length), bins)
    terms = typed(1, INT64) if weights is None else implicit_cast(weights, FLOAT64)
    zeros = broadcast_to(typed(0, terms.dtype), (length,))
    return zeros if x.size == 0 else set_item(zeros, bins, terms, "TensorScatterAdd")


def _bins_for(x: Value) -> int:
    """One more than the largest value. For narrow integers the dtype bounds it, with no reading."""
    builder, top = current().builder, largest_or(as_int64(x), -1)
    top = builder.check(
        top, op("Any", op("Less", as_int64(x), 0)), "bincount takes no negative value"
    )
    if x.dtype.bits <= 16:
        builder.ranges[top] = -1, x.dtype.max
    return size_or_extent(op("AddV2", op("Minimum", top, INT64.max - 1), 1), "bincount's length")


@function("np.unravel_index")
def unravel_index(indices: Array, shape: Sizes) -> tuple[Value, ...]:
    if not indices.dtype.is_integer or not shape or any(x < 1 for x in shape):
        raise ProgramError("unravel_index takes integers, and a shape that is not empty")
    flat, total = as_int64(indices), math.prod(shape)
    # A gather reports an index that is out of range.
    flat = op("GatherV2", iota(total), op("SelectV2", op("Less", flat, 0), as_count(total), flat))
    strides = [as_count(math.prod(shape[at + 1 :])) for at in range(len(shape))]
    pairs = zip(strides, map(as_count, shape), strict=True)
    return tuple(op("FloorMod", op("FloorDiv", flat, stride), x) for stride, x in pairs)


@function("np.ix_")
def open_mesh(*args: Array) -> tuple[Value, ...]:
    if any(len(x.shape) != 1 or not x.dtype.is_integer for x in args):
        raise ProgramError("ix_ takes vectors of integers")
    return meshgrid(*args, sparse=True, indexing="ij")


@function("np.copyto", in_place=True)
def copyto(dst: Array, src: AnyOperand, *, where: Array | None = None) -> Value:
    stored = set_item(dst, ..., in_place(src, dst, "copyto", any_shape=True))
    return stored if where is None else op("SelectV2", broadcast_to(where, dst.shape), stored, dst)


@function("np.histogram")
def histogram(
    a: Array,
    bins: object = 10,
    range: object = None,
    density: Flag | None = None,
    weights: Array | None = None,
) -> tuple[Value, Value]:
    """The bins are a count, over a range or that of the values, or a vector of rising edges."""
    if weights is not None and weights.shape != a.shape:
        raise ProgramError("histogram's weights must have the shape of a")
    a = ravel(a)
    if shape_of(as_operand(bins)):
        edges = as_tensor(bins)
    else:
        edges = _even_edges(a, known_int(bins, "histogram's bins"), range)
    if len(edges.shape) != 1 or edges.size < 2:
        raise ProgramError("histogram needs at least one bin")
    count = edges.size - 1
    # The last bin holds its upper edge too. What lies outside is counted apart, and dropped.
    place = op("Sub", searchsorted(edges, a, "right"), 1)
    at_top = widest(equal(a, as_operand(get_item(edges, -1))))
    place = op("SelectV2", at_top, as_count(count - 1), place)
    place = op("SelectV2", op("Less", place, 0), as_count(count), place)
    lower, upper = slice_axis(edges, 0, None, -1), slice_axis(edges, 0, 1, None)
    # NumPy raises if the edges fall, or if a NaN or an infinity is to give their range.
    place = current().builder.check(
        place,
        op("LogicalNot", op("All", op("LessEqual", lower, upper))),
        "histogram's bins must be finite, and must not fall",
    )
    terms = typed(1, INT64) if weights is None else accumulating(ravel(weights))
    terms = implicit_cast(terms, FLOAT64) if terms.dtype.kind == "float" else terms
    zeros = broadcast_to(typed(0, terms.dtype), (count + 1,))
    sums = slice_axis(set_item(zeros, place, terms, "TensorScatterAdd"), 0, None, -1)
    sums = sums if weights is None else astype(sums, weights.dtype)
    if density:
        widths = implicit_cast(op("Sub", upper, lower), FLOAT64)
        sums = widest(divide(divide(sums, widths), op("Sum", accumulating(sums))))
    return sums, edges


def _even_edges(a: Value, count: int, limits: object) -> Value:
    if limits is None:
        limits = (0, 1) if a.size == 0 else _limits_of(a)
    if not isinstance(limits, list | tuple) or len(limits) != 2:
        raise ProgramError("histogram's range must be a pair")
    low, high = map(as_operand, limits)
    dtype = result_type([low, high, a])
    dtype = dtype if dtype.kind == "float" else FLOAT64
    margin = multiply(where(equal(low, high), 1, 0), 0.5)
    return linspace(subtract(low, margin), add(high, margin), count + 1, dtype=dtype)


def _limits_of(a: Value) -> tuple[Value, ...]:
    """The least and the most of the values, or as in NumPy 0 and 1 if there turn out to be none."""
    if not is_bounded(a):
        return op("Min", a), op("Max", a)
    builder = current().builder
    is_empty = op("Equal", builder.length_of(a.size), 0)
    first = op("GatherV2", a, typed(0, INT64), axis=0, mode="clip")
    ends = [op(name, builder.filled(a, first)) for name in ("Min", "Max")]
    return tuple(op("SelectV2", is_empty, at, end) for at, end in enumerate(ends))


def combine_at(name: str, a: Value, key: object, b: Operand) -> Value:
    """A universal function's `at`: unlike `a[key] += b`, a repeated index counts each time."""
    dtype = result_type([a, b])
    if not is_same_kind(dtype, a.dtype):
        raise ProgramError(f"{name}.at cannot store {dtype} in an array of {a.dtype}")
    if is_view(key) or has_mask(key):
        return set_item(a, key, UFUNCS[name](get_item(a, key), b))
    b = negative(typed(b, a.dtype)) if name == "subtract" else b
    return set_item(a, key, b, f"TensorScatter{_SCATTERS[name]}")


def _add_methods(name: str, ufunc: Ufunc) -> None:
    members = FUNCTIONS[f"np.{name}"].members

    def outer(A: Array, B: Array) -> Operand:
        return ufunc(reshaped(A, A.shape + (1,) * len(B.shape)), B)

    def at(a: Array, indices: object, b: AnyOperand) -> Value:
        return combine_at(name, a, indices, b)

    def reduce(array: Array, axis: Axes | None = (0,), *, keepdims: Flag = False) -> object:
        return FUNCTIONS[f"np.{_REDUCTIONS[name]}"]([array, axis], {"keepdims": keepdims})

    def accumulate(array: Array, axis: Axis = 0) -> Value:
        return scan(
            _SCANS[name], accumulating(array) if name in ("add", "multiply") else array, axis
        )

    members["outer"] = Function(f"{name}.outer", outer)
    if name in _SCATTERS:
        members["at"] = Function(f"{name}.at", at, in_place=True)
    if name in _REDUCTIONS:
        members["reduce"] = Function(f"{name}.reduce", reduce)
    if name in _SCANS:
        members["accumulate"] = Function(f"{name}.accumulate", accumulate)


for _name, _ufunc in UFUNCS.items():
    if _ufunc.operand_count == 2:
        _add_methods(_ufunc.name, _ufunc)
