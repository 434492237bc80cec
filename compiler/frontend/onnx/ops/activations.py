"""Activations, and softmax."""

import math

from compiler.dtypes import INT64
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import add, as_float, clipped, div, equal, less, mul, sub
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import cast, positions_on, reshaped, select
from compiler.frontend.tracing import op
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axis


@onnx_op("LeakyRelu", "PRelu")
def leaky_relu(x: Value, alpha: Value | float) -> Value:
    return select(less(x, 0), mul(x, alpha), x)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float) -> Value:
    return select(less(alpha, x), x, 0)


@onnx_op("Elu")
def elu(x: Value, *, alpha: float) -> Value:
    return select(less(x, 0), mul(op("Expm1", x), alpha), x)


@onnx_op("Selu")
def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return mul(elu(x, alpha=alpha), gamma)


@onnx_op("Celu")
def celu(x: Value, *, alpha: float) -> Value:
    return select(less(x, 0), mul(op("Expm1", div(x, alpha)), alpha), x)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return clipped(add(mul(x, alpha), beta), 0, 1)


@onnx_op("Shrink")
def shrink(x: Value, *, bias: float, lambd: float) -> Value:
    wide = as_float(x)
    above = select(less(lambd, wide), sub(wide, bias), 0)
    return implicit_cast(select(less(wide, -lambd), add(wide, bias), above), x.dtype)


@onnx_op("Gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    return op(
        "Gelu", x, approximate=choice(approximate, "its approximate", "none", "tanh") == "tanh"
    )


def _row_axes(x: Value, axis: int, version: int) -> list[int]:
    """Before opset 13, a row is all the axes from the given one on."""
    first = resolve_axis(axis, len(x.shape))
    return [first] if version >= 13 else list(range(first, len(x.shape)))


@onnx_op("Softmax")
def softmax(x: Value, *, axis: int, version: int) -> Value:
    return op("Softmax", x, axis=_row_axes(x, axis, version))


@onnx_op("LogSoftmax")
def log_softmax(x: Value, *, axis: int, version: int) -> Value:
    axes = _row_axes(x, axis, version)
    if 0 in x.shape:
        return x
    shifted = sub(x, op("Max", x, axis=axes, keepdims=True))
    return sub(shifted, log(op("Sum", op("Exp", shifted), axis=axes, keepdims=True)))


@onnx_op("Log")
def log(x: Value) -> Value:
    """Computes the logarithm in a spelled-out log-softmax as Log1p.

    Its sum holds exp(0) = 1 for the largest logit, beside which small terms would be rounded away.
    """
    match x:
        case Value("Sum", (Value("Exp", (Value("Sub", (y, Value("Max") as top)) as shifted,)),)):
            attrs = dict(x.attr)
            if top.args == (y,) and top.attr == x.attr and attrs["keepdims"]:
                is_top = equal(shifted, 0)
                others = op("Sum", select(is_top, 0, x.args[0]), **attrs)
                ties = sub(op("Sum", cast(is_top, x.dtype), **attrs), 1)
                return op("Log1p", add(others, ties))
    return op("Log", x)


@onnx_op("Hardmax")
def hardmax(x: Value, *, axis: int, version: int) -> Value:
    at = resolve_axis(axis, len(x.shape))
    if 0 in x.shape:
        return x
    rows = x if version >= 13 else reshaped(x, (*x.shape[:at], math.prod(x.shape[at:])))
    is_first = equal(
        positions_on(rows.shape, at, INT64), op("ArgMax", rows, axis=at, keepdims=True)
    )
    return reshaped(cast(is_first, x.dtype), x.shape)
