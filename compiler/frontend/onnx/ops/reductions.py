"""Reductions, scans and selection along axes."""

import functools
import math
from collections.abc import Callable

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.indexing import slice_axis
from compiler.frontend.arrays.integers import most_between
from compiler.frontend.builder import implicit_cast
from compiler.frontend.extents import Extent, bound_of, is_bounded, with_size
from compiler.frontend.onnx.ops.common import (
    InputOrAttribute,
    add,
    as_float,
    known_axes,
    known_number,
    mul,
    sub,
)
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.onnx.shapes import extents_of
from compiler.frontend.tensors import cast, full, select
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import smallest
from compiler.ir.value import Number, Value
from compiler.ops.attributes import resolve_axis

Reduce = Callable[[Value, list[int], bool], Value]


def reduction(name: str) -> Callable[[Reduce], Reduce]:
    def declare(reduce: Reduce) -> Reduce:
        @onnx_op(name)
        def define(
            x: Value,
            axes: InputOrAttribute | None = None,
            *,
            keepdims: int,
            noop_with_empty_axes: int = 0,
        ) -> Value:
            given = [] if axes is None else known_axes(axes, len(x.shape))
            chosen = given if given or noop_with_empty_axes else list(range(len(x.shape)))
            return implicit_cast(reduce(x, chosen, bool(keepdims)), x.dtype)

        return reduce

    return declare


def _plain(name: str, x: Value, axes: list[int], keepdims: bool) -> Value:
    return op(name, x, axis=axes, keepdims=keepdims)


total = reduction("ReduceSum")(functools.partial(_plain, "Sum"))
reduction("ReduceProd")(functools.partial(_plain, "Prod"))
reduction("ReduceMean")(functools.partial(_plain, "Mean"))


def _extreme(name: str, x: Value, axes: list[int], keepdims: bool) -> Value:
    if x.dtype is BOOLEAN:
        return _plain("Any" if name == "Max" else "All", x, axes, keepdims)
    if not is_bounded(x) and all(x.shape[axis] for axis in axes):
        return _plain(name, x, axes, keepdims)
    # In ONNX the maximum or minimum of an empty axis is the identity, and not an error.
    builder, shape = current().builder, total(x, axes, keepdims).shape
    neutral = x.dtype.lowest if name == "Max" else x.dtype.highest
    if all(x.shape[axis] for axis in axes):
        return builder.shaped(_plain(name, builder.filled(x, neutral, axes), axes, keepdims), shape)
    return full(neutral, x.dtype, shape)


largest = reduction("ReduceMax")(functools.partial(_extreme, "Max"))
reduction("ReduceMin")(functools.partial(_extreme, "Min"))


@reduction("ReduceL1")
def l1(x: Value, axes: list[int], keepdims: bool) -> Value:
    return total(op("Abs", x), axes, keepdims)


@reduction("ReduceSumSquare")
def sum_of_squares(x: Value, axes: list[int], keepdims: bool) -> Value:
    return total(mul(x, x), axes, keepdims)


@reduction("ReduceL2")
def l2(x: Value, axes: list[int], keepdims: bool) -> Value:
    return op("Sqrt", sum_of_squares(as_float(x), axes, keepdims))


@reduction("ReduceLogSum")
def log_sum(x: Value, axes: list[int], keepdims: bool) -> Value:
    return op("Log", total(as_float(x), axes, keepdims))


@reduction("ReduceLogSumExp")
def log_sum_exp(x: Value, axes: list[int], keepdims: bool) -> Value:
    top = largest(x := as_float(x), axes, True)
    shift = select(op("IsFinite", top), top, 0)
    # The axes have size 1 by now, so this last sum only drops them if it must.
    return total(add(log_sum(op("Exp", sub(x, shift)), axes, True), shift), axes, keepdims)


def _position(
    name: str, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    if not select_last_index:
        return op(name, x, axis=axis, keepdims=bool(keepdims))
    from_end = op(name, op("ReverseV2", x, axis=axis), axis=axis, keepdims=bool(keepdims))
    return sub(x.shape[axis] - 1, from_end)


onnx_op("ArgMax")(functools.partial(_position, "ArgMax"))
onnx_op("ArgMin")(functools.partial(_position, "ArgMin"))


def _cumulative(name: str, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    at = known_number(axis, "the axis")
    return op(name, x, axis=at, exclusive=bool(exclusive), reverse=bool(reverse))


onnx_op("CumSum")(functools.partial(_cumulative, "Cumsum"))
onnx_op("CumProd")(functools.partial(_cumulative, "Cumprod"))


@onnx_op("TopK")
def top_k(
    x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    """The results are sorted even where they need not be."""
    at = resolve_axis(axis, len(x.shape))
    (count,) = extents_of(k, "k") if isinstance(k, Value) else [k]
    if is_bounded(x) or isinstance(count, Extent):
        return _top_k_by_bounds(x, count, at, largest)
    if not 0 <= count <= x.shape[at]:
        raise ProgramError(f"k is {count}, on an axis of size {x.shape[at]}")
    if largest and at == len(x.shape) - 1:
        values, order = current().builder.call_all("TopKV2", x, k=count)
        return values, cast(order, INT64)
    order = slice_axis(op("ArgSort", x, axis=at, descending=bool(largest)), at, None, count)
    return op("TakeAlongAxis", x, order, axis=at, mode="clip"), order


def _top_k_by_bounds(x: Value, k: int, axis: int, largest: int) -> tuple[Value, Value]:
    """TopK where data decides k or the axis's size.

    The storage past the true size is filled with the value that is chosen last. It also comes last
    on the axis, so it loses every tie.
    """
    builder = current().builder
    x = builder.packed(x, [axis])
    size, length = x.shape[axis], builder.length_of(k)
    most = smallest(bound_of(k), bound_of(size))
    if most_between(builder.length_of(size), length) > 0:
        is_wrong = op("Greater", length, builder.length_of(size))
        length = op("Minimum", length, builder.length_of(size))
        k = builder.extent(builder.check(length, is_wrong, "k is over the size of its axis"), most)
    elif isinstance(k, Extent):
        k = builder.extent(length, most)
    last: Number = math.nan if x.dtype.kind == "float" else x.dtype.max
    is_by_sorting = not (largest and axis == len(x.shape) - 1)
    if largest and not (is_by_sorting and x.dtype.kind == "float"):
        last = x.dtype.lowest
    values, order = top_k(builder.filled(x, last, [axis]), most, axis=axis, largest=largest)
    shape = with_size(x.shape, axis, k)
    return builder.shaped(values, shape), builder.shaped(order, shape)
