"""The ops of a graph in QOperator form: ONNX's two, and those that ONNX Runtime adds.

Each is traced as a float op between dequantising and quantising, as it would be in QDQ form.
"""

from collections.abc import Callable
from typing import Any

from compiler.dtypes import FLOAT32
from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops import activations, moving, pooling, products
from compiler.frontend.onnx.ops.common import (
    add,
    mul,
    to_channels_first,
    to_channels_last,
)
from compiler.frontend.onnx.ops.qdq.tensors import as_scalar_if_uniform, scaled
from compiler.frontend.onnx.ops.quantisation import dequantise, quantise
from compiler.frontend.onnx.ops.table import extension_op, onnx_op
from compiler.frontend.tensors import scalar, select
from compiler.frontend.tracing import op
from compiler.ir.value import Value


def _dequantised(x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Value:
    return dequantise(x, implicit_cast(scale, FLOAT32), zero, axis=axis)


def _quantised(y: Value, scale: Value, zero: Value | None, like: Value, axis: int = 1) -> Value:
    """Quantises a result. With no zero point, it gets the type of the operand `like`."""
    zero = scalar(0, like.dtype) if zero is None else zero
    return quantise(y, implicit_cast(scale, FLOAT32), zero, version=13, axis=axis)


def _dequantised_bias(bias: Value, first_scale: Value, second_scale: Value) -> Value:
    """Dequantises an int32 bias, whose scale is the product of the operands' scales."""
    return scaled(
        bias,
        mul(
            *(as_scalar_if_uniform(implicit_cast(x, FLOAT32)) for x in (first_scale, second_scale))
        ),
    )


def _with_channels_first(function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    """Applies a function of NCHW tensors to `x`, which is NHWC if `channels_last` is set."""
    return to_channels_last(function(to_channels_first(x))) if channels_last else function(x)


@onnx_op("QLinearMatMul")
def matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = products.matmul(_dequantised(a, a_scale, a_zero, -2), _dequantised(b, b_scale, b_zero, -1))
    return _quantised(y, y_scale, y_zero, a, -2)


@onnx_op("QLinearConv")
@extension_op("QLinearConv", like="Conv")
def conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **attrs: Any,
) -> Value:
    offsets = None if bias is None else _dequantised_bias(bias, x_scale, w_scale)

    def convolve(image: Value) -> Value:
        weights = _dequantised(w, w_scale, w_zero, 0)
        y = products.conv(_dequantised(image, x_scale, x_zero), weights, offsets, **attrs)
        return _quantised(y, y_scale, y_zero, x)

    return _with_channels_first(convolve, x, channels_last)


@extension_op("NhwcMaxPool", like="MaxPool")
def max_pool(x: Value, **attrs: Any) -> Value:
    return _with_channels_first(lambda image: pooling.max_pool(image, outputs=1, **attrs)[0], x, 1)


@extension_op("QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Without `y_scale`, the result is float32."""
    a_real, b_real = (
        _dequantised(a, a_scale, a_zero),
        _dequantised(b, b_scale, b_zero, 0 if transB else 1),
    )
    c = None if c is None else _dequantised_bias(c, a_scale, b_scale)
    y = products.gemm(a_real, b_real, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else _quantised(y, y_scale, y_zero, a)


def _declare_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @extension_op(name)
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = function(_dequantised(a, a_scale, a_zero), _dequantised(b, b_scale, b_zero))
        return _quantised(y, y_scale, y_zero, a)


_declare_binary("QLinearAdd", add)
_declare_binary("QLinearMul", mul)


@extension_op("QLinearSigmoid")
def sigmoid(
    x: Value, x_scale: Value, x_zero: Value | None, y_scale: Value, y_zero: Value | None = None
) -> Value:
    return _quantised(op("Sigmoid", _dequantised(x, x_scale, x_zero)), y_scale, y_zero, x)


@extension_op("QLinearLeakyRelu")
def leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _quantised(
        activations.leaky_relu(_dequantised(x, x_scale, x_zero), alpha), y_scale, y_zero, x
    )


@extension_op("QLinearSoftmax")
def softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    y = activations.softmax(_dequantised(x, x_scale, x_zero), axis=axis, version=opset)
    return _quantised(y, y_scale, y_zero, x)


@extension_op("QLinearWhere")
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    choices = _dequantised(a, a_scale, a_zero), _dequantised(b, b_scale, b_zero)
    return select(condition, *(_quantised(choice, y_scale, y_zero, a) for choice in choices))


@extension_op("QLinearConcat")
def concat(y_scale: Value, y_zero: Value, *parts: Value, axis: int) -> Value:
    if len(parts) % 3:
        raise ProgramError("each tensor needs a scale and a zero point")
    pieces = map(_dequantised, parts[::3], parts[1::3], parts[2::3])
    return _quantised(moving.concat(*pieces, axis=axis), y_scale, y_zero, parts[0])


@extension_op("QLinearGlobalAveragePool")
def global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    channels_last: int = 0,
) -> Value:
    y = _with_channels_first(
        pooling.global_average_pool, _dequantised(x, x_scale, x_zero), channels_last
    )
    return _quantised(y, y_scale, y_zero, x)


@extension_op("QLinearAveragePool", like="AveragePool")
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
    **attrs: Any,
) -> Value:
    def pool(real: Value) -> Value:
        return pooling.average_pool(real, **attrs)

    y = _with_channels_first(pool, _dequantised(x, x_scale, x_zero), channels_last)
    return _quantised(y, y_scale, y_zero, x)
