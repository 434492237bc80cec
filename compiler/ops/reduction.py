"""Reductions over axes."""

from compiler.dtypes import COMPLEX, FLOAT, NUMBER, REAL
from compiler.errors import ProgramError
from compiler.ir import tensor
from compiler.ir.value import Value
from compiler.math.exp import exp
from compiler.ops.attributes import Axes, Flag, resolve_axes
from compiler.ops.table import op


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


@op("Mean", FLOAT | COMPLEX, aliases=("reduce_mean",), max_ulps=None, elementwise=False)
def reduce_mean(input: Value, *, axis: Axes = None, keepdims: Flag = False) -> Value:
    """The sum over the axes, divided by the number of its terms."""
    return _reduce(input, "mean", axis, keepdims)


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
