"""Reductions over axes."""

import math

from compiler.dtypes import BOOL, FLOAT, INT64, NUMBER, REAL, UINT8, DType, sized
from compiler.errors import ProgramError
from compiler.ir.hlo import tensor
from compiler.ir.hlo.movement import Span, concatenate, gather, iota, take_span
from compiler.ir.machine import convert, eq, is_nan, minimum, ne, select
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value
from compiler.math.exp import exp
from compiler.ops.attributes import (
    Axes,
    Flag,
    OptionalWhole,
    ResultType,
    resolve_axes,
    resolve_axis,
)
from compiler.ops.table import op

# A row this long does not stay in the cache for a second pass.
_LONG_ROW, _BLOCK = 1 << 15, 1 << 11


def _reduce(x: Value, combiner: tensor.Combiner, axis: Axes, keepdims: bool) -> Value:
    axes = resolve_axes(axis, len(x.shape))
    if combiner in ("max", "min") and any(x.shape[at] == 0 for at in axes):
        raise ProgramError(f"there is no {combiner} of nothing: shape {list(x.shape)} is empty")
    result = tensor.mean(x, axes) if combiner == "mean" else tensor.reduce(x, combiner, axes)
    if keepdims:
        return tensor.reshape(result, tuple(1 if i in axes else n for i, n in enumerate(x.shape)))
    return result


@op("Sum", NUMBER, aliases=("reduce_sum",), max_ulps=None, elementwise=False)
def reduce_sum(input: Value, *, axis: Axes = None, keepdims: Flag = False) -> Value:
    """The sum over the axes; by default, over all."""
    return _reduce(input, "add", axis, keepdims)


@op("Prod", NUMBER, aliases=("reduce_prod",), max_ulps=None, elementwise=False)
def reduce_prod(input: Value, *, axis: Axes = None, keepdims: Flag = False) -> Value:
    """The product over the axes; by default, over all."""
    return _reduce(input, "mul", axis, keepdims)


@op("Mean", NUMBER, aliases=("reduce_mean",), max_ulps=None, elementwise=False)
def reduce_mean(input: Value, *, axis: Axes = None, keepdims: Flag = False) -> Value:
    """The sum over the axes, over the number of its terms. Integers sum in 64 bits and truncate."""
    if not input.dtype.is_integer:
        return _reduce(input, "mean", axis, keepdims)
    terms = math.prod(input.shape[at] for at in resolve_axes(axis, len(input.shape)))
    total = _reduce(convert(input, sized(input.dtype.kind, 64)), "add", axis, keepdims)
    return convert(total / tensor.count(terms or 1, total.dtype), input.dtype)


@op("All", BOOL, aliases=("reduce_all",), elementwise=False)
def reduce_all(input: Value, *, axis: Axes = None, keepdims: Flag = False) -> Value:
    """Whether every value over the axes is true."""
    return ~reduce_any(~input, axis=axis, keepdims=keepdims)


@op("Any", BOOL, aliases=("reduce_any",), elementwise=False)
def reduce_any(input: Value, *, axis: Axes = None, keepdims: Flag = False) -> Value:
    """Whether some value over the axes is true."""
    return ne(_reduce(convert(input, UINT8), "max" if input.size else "add", axis, keepdims), 0)


@op("ArgMax", BOOL | REAL, elementwise=False)
def arg_max(
    input: Value, *, axis: OptionalWhole = 0, keepdims: Flag = False, to: ResultType = INT64
) -> Value:
    """The position of the first NaN, or else the first largest value. A null axis flattens."""
    return _position_of(input, "max", axis, keepdims, to)


@op("ArgMin", BOOL | REAL, elementwise=False)
def arg_min(
    input: Value, *, axis: OptionalWhole = 0, keepdims: Flag = False, to: ResultType = INT64
) -> Value:
    """The position of the first NaN, or else the first smallest value. A null axis flattens."""
    return _position_of(input, "min", axis, keepdims, to)


def _position_of(
    x: Value, extreme: tensor.Combiner, axis: int | None, keepdims: bool, to: DType
) -> Value:
    """Two passes over a row that stays in the cache are quicker than one that carries a pair."""
    if axis is None:
        flat = _position_of(tensor.reshape(x, (x.size,)), extreme, 0, False, to)
        return tensor.reshape(flat, (1,) * len(x.shape) * keepdims)
    x, at = convert(x, UINT8) if x.dtype in BOOL else x, resolve_axis(int(axis), len(x.shape))
    if not to.is_integer or x.shape[at] - 1 > to.max:
        raise ProgramError(f"positions on an axis of size {x.shape[at]} do not fit {to}")
    if at == len(x.shape) - 1 and surely_at_most(_LONG_ROW, x.shape[at]):
        found = convert(_position_by_blocks(x, extreme), to)
        return found if keepdims else tensor.reshape(found, x.shape[:-1])
    is_extreme = eq(x, _reduce(x, extreme, (at,), keepdims=True))
    is_extreme = is_extreme | is_nan(x) if x.dtype in FLOAT else is_extreme
    positions = iota(x.shape, at)
    return convert(
        _reduce(select(is_extreme, positions, positions.dtype.max), "min", (at,), keepdims), to
    )


def _position_by_blocks(x: Value, extreme: tensor.Combiner) -> Value:
    """One pass takes the extreme of each block of a row. Only the block that wins is read again."""
    (*outer, length), last = x.shape, len(x.shape) - 1
    blocks = (length - 1) // _BLOCK
    whole = tensor.reshape(take_span(x, last, Span(0, blocks * _BLOCK)), (*outer, blocks, _BLOCK))
    # The last block overlaps the one before it, which comes first if they tie.
    rest = _reduce(take_span(x, last, Span(length - _BLOCK, _BLOCK)), extreme, (last,), True)
    extremes = concatenate([_reduce(whole, extreme, (last + 1,), False), rest], last)
    block = _position_of(extremes, extreme, last, True, INT64)
    start = minimum(block * _BLOCK, tensor.count(length - _BLOCK))
    shape = (*outer, _BLOCK)
    winner = gather(x, [*range(last), start + iota(shape, last, INT64)], shape)
    return start + _position_of(winner, extreme, last, True, INT64)


@op("Max", REAL, aliases=("reduce_max", "amax"), elementwise=False)
def reduce_max(input: Value, *, axis: Axes = None, keepdims: Flag = False) -> Value:
    """The largest value over the axes. NaN propagates."""
    return _reduce(input, "max", axis, keepdims)


@op("Min", REAL, aliases=("reduce_min", "amin"), elementwise=False)
def reduce_min(input: Value, *, axis: Axes = None, keepdims: Flag = False) -> Value:
    """The smallest value over the axes. NaN propagates."""
    return _reduce(input, "min", axis, keepdims)


@op("Softmax", FLOAT, max_ulps=None, elementwise=False)
def softmax(logits: Value, *, axis: Axes = (-1,)) -> Value:
    """exp(logits - their max), divided by its sum along the axis."""
    resolve_axes(axis, len(logits.shape))
    if logits.size == 0:
        return logits
    weights = exp(logits - _reduce(logits, "max", axis, keepdims=True))
    return weights / _reduce(weights, "add", axis, keepdims=True)
