"""Reductions and scans.

A region that is a plain sum, product or extreme becomes one of our ops. Any other is applied in a
tree.
"""

import math
from collections.abc import Sequence

from compiler.dtypes import BOOLEAN, DType
from compiler.frontend.known import if_known
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.regions import Region, ScalarFunction
from compiler.frontend.stablehlo.tensors import (
    converted,
    padded_along,
    rounded_to_dtype,
    sizes_at,
    sliced_along,
)
from compiler.frontend.tensors import (
    broadcast_to,
    permuted,
    positions_on,
    reshaped,
    select,
    select_each,
)
from compiler.frontend.tracing import op
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value
from compiler.ops.attributes import other_axes

_REDUCTIONS = {"AddV2": "Sum", "Mul": "Prod", "Maximum": "Max", "Minimum": "Min"}
_BOOL_REDUCTIONS = {"BitwiseAnd": "All", "BitwiseOr": "Any"}
_SCANS = {"AddV2": "Cumsum", "Mul": "Cumprod", "Maximum": "Cummax", "Minimum": "Cummin"}


def reduction_parts(
    operands: Sequence[Value], region: Region, dtypes: Sequence[DType]
) -> tuple[list[Value], list[Value], ScalarFunction]:
    """A reduction's inputs and initial values, in its region's types, and the traced region."""
    wide = list(map(converted, operands, [*dtypes] * 2))
    combine = ScalarFunction.traced(region.run, [*dtypes] * 2)
    return wide[: len(dtypes)], wide[len(dtypes) :], combine


@rule("reduce")
def reduce(
    *operands: Value, dimensions: list[int], regions: list[Region], result_dtypes: list[DType]
) -> list[Value]:
    return reduced(*reduction_parts(operands, regions[0], result_dtypes), sorted(dimensions))


def reduced(
    inputs: list[Value], initial: list[Value], combine: ScalarFunction, axes: list[int]
) -> list[Value]:
    x = inputs[0]
    kept = other_axes(len(x.shape), axes)
    if 0 in x.shape:
        return [broadcast_to(one, sizes_at(x, kept)) for one in initial]
    if extreme := _arg_extreme(inputs, initial, combine, axes):
        return extreme
    names = [
        (_BOOL_REDUCTIONS if one.dtype is BOOLEAN else _REDUCTIONS).get(combiner or "")
        for one, combiner in zip(inputs, combine.combiners(), strict=True)
    ]
    if all(names):
        pairs = zip(map(str, names), inputs, strict=True)
        totals = [rounded_to_dtype(op(name, one, axis=axes)) for name, one in pairs]
    else:
        shape = [math.prod(sizes_at(x, axes)), *sizes_at(x, kept)]
        terms = [reshaped(permuted(one, [*axes, *kept]), shape) for one in inputs]
        totals = [reshaped(one, shape[1:]) for one in _tree(terms, initial, combine)]
    return _with_initial(totals, initial, combine)


def _with_initial(
    totals: list[Value], initial: list[Value], combine: ScalarFunction
) -> list[Value]:
    if all(map(_is_identity, initial, combine.combiners())):
        return totals
    return combine(*initial, *totals)


def _is_identity(initial: Value, combiner: str | None) -> bool:
    dtype = initial.dtype
    identities = {
        "AddV2": 0,
        "BitwiseOr": 0,
        "Mul": 1,
        "Maximum": dtype.lowest,
        "Minimum": dtype.highest,
    }
    number = if_known(initial)
    return isinstance(number, int | float) and number == identities.get(combiner or "")


def _tree(terms: list[Value], fill: list[Value], combine: ScalarFunction) -> list[Value]:
    """Joins neighbours along the first axis until one is left, so terms keep their order."""
    while (count := terms[0].shape[0]) > 1:
        half = ceil_div(count, 2)
        terms = [padded_along(x, y, 0, 0, 2 * half - count) for x, y in zip(terms, fill)]  # noqa: B905
        left, right = ([sliced_along(x, 0, start, 2 * half, 2) for x in terms] for start in (0, 1))
        is_paired = op("Less", positions_on(left[0].shape, 0), count // 2)
        terms = select_each(is_paired, combine(*left, *right), left)
    return terms


def scanned(
    inputs: list[Value], initial: list[Value], combine: ScalarFunction, axis: int, reverse: bool
) -> list[Value]:
    """Each element combined with all before it or, in `reverse`, with all after it."""
    names = [_SCANS.get(combiner or "") for combiner in combine.combiners()]
    if all(names):
        pairs = zip(map(str, names), inputs, strict=True)
        totals = [rounded_to_dtype(op(name, x, axis=axis, reverse=reverse)) for name, x in pairs]
        return _with_initial(totals, initial, combine)
    shape, totals, span = inputs[0].shape, inputs, 1
    while span < shape[axis]:  # Each pass doubles the span that an element covers.
        shift = -span if reverse else span
        moved = [padded_along(x, y, axis, shift, -shift) for x, y in zip(totals, initial)]  # noqa: B905
        joined = combine(*totals, *moved) if reverse else combine(*moved, *totals)
        test = ("Less", shape[axis] - span) if reverse else ("GreaterEqual", span)
        totals = select_each(op(test[0], positions_on(shape, axis), test[1]), joined, totals)
        span *= 2
    return _with_initial(totals, initial, combine)


def _arg_extreme(
    inputs: list[Value], initial: list[Value], combine: ScalarFunction, axes: list[int]
) -> list[Value] | None:
    """JAX and TensorFlow write argmax as a reduction of values and of their positions."""
    if len(inputs) != 2 or len(axes) != 1 or not inputs[1].dtype.is_integer:
        return None
    (x, positions), (axis,) = inputs, axes
    if x.dtype is BOOLEAN or x.dtype.kind == "complex" or x.shape[axis] - 1 > positions.dtype.max:
        return None
    if not _is_iota(positions, axis) or if_known(initial[1]) != 0:
        return None
    for name, order, extreme in (("ArgMax", "Greater", "Maximum"), ("ArgMin", "Less", "Minimum")):
        forms = (form(order, *combine.parameters) for form in (_as_jax_picks, _as_tensorflow_picks))
        if _is_identity(initial[0], extreme) and combine.results in forms:
            found = op(name, x, axis=axis, keepdims=True, to=positions.dtype)
            values = op("TakeAlongAxis", x, found, axis=axis, mode="clip")
            shape = sizes_at(x, other_axes(len(x.shape), axes))
            return [reshaped(values, shape), reshaped(found, shape)]
    return None


def _is_iota(x: Value, axis: int) -> bool:
    return x is broadcast_to(positions_on(x.shape, axis, x.dtype), x.shape)


def _as_jax_picks(order: str, x: Value, i: Value, y: Value, j: Value) -> list[Value]:
    wins = op("BitwiseOr", op(order, x, y), op("NotEqual", x, x))
    is_first = op("BitwiseAnd", op("Equal", x, y), op("Less", i, j))
    return [select(wins, x, y), select(op("BitwiseOr", wins, is_first), i, j)]


def _as_tensorflow_picks(order: str, x: Value, i: Value, y: Value, j: Value) -> list[Value]:
    wins = op(f"{order}Equal", x, y)
    return [select(wins, x, y), select(op("Equal", x, y), op("Minimum", i, j), select(wins, i, j))]
