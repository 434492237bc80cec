"""Quantised tensors and products. Integer products sum in int32."""

from typing import Any

from compiler.dtypes import FLOAT32, INT32, UINT8, DType
from compiler.frontend.builder import carry
from compiler.frontend.onnx.ops.common import add, div, equal, mul, sub
from compiler.frontend.onnx.ops.products import conv
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.onnx.program import dtype_of
from compiler.frontend.tensors import cast, iota, on_axis, reshaped, scalar, select
from compiler.frontend.tracing import op
from compiler.ir.value import Value


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, for the whole of `x`, along an axis, or for blocks along one."""
    if parameter.size == 1:
        return reshaped(parameter, ())
    if block_size:
        return op("GatherV2", parameter, div(iota(x.shape[axis]), block_size), axis=axis)
    return on_axis(parameter, axis, len(x.shape)) if len(parameter.shape) == 1 else parameter


def _centred(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    wide = cast(x, INT32)
    return wide if zero is None else sub(wide, cast(_spread(zero, x, axis, block_size), INT32))


def _quantised(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """A cast to an integer saturates."""
    rounded = carry(op("Rint", steps), steps.dtype.carrier)
    return cast(rounded if zero is None else add(rounded, cast(zero, rounded.dtype)), dtype)


@onnx_op("QuantizeLinear")
def quantise(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    version: int,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    real = dtype_of(precision) if precision else scale.dtype
    # Opset 23 fixed the division's precision. Before it, ONNX Runtime divides halves in float32.
    real = FLOAT32 if real.is_integer or version < 23 else real
    steps = cast(div(cast(x, real), cast(_spread(scale, x, axis, block_size), real)), real)
    if zero is None:
        return _quantised(steps, None, dtype_of(output_dtype) if output_dtype else UINT8)
    return _quantised(steps, _spread(zero, x, axis, block_size), zero.dtype)


@onnx_op("DequantizeLinear")
def dequantise(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    steps = carry(_centred(x, zero, axis, block_size), dtype)
    return mul(steps, carry(_spread(scale, x, axis, block_size), dtype))


@onnx_op("DynamicQuantizeLinear")
def quantise_dynamically(x: Value) -> tuple[Value, Value, Value]:
    values = x if x.size else scalar(0, x.dtype)
    least, most = op("Minimum", op("Min", values), 0), op("Maximum", op("Max", values), 0)
    scale = select(equal(least, most), 1, div(sub(most, least), UINT8.max))
    zero = _quantised(div(op("Neg", least), scale), None, UINT8)
    return _quantised(div(x, scale), zero, UINT8), scale, zero


@onnx_op("MatMulInteger")
def integer_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return op("MatMul", _centred(a, a_zero, -2), _centred(b, b_zero, -1))


@onnx_op("ConvInteger")
def integer_conv(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attrs: Any
) -> Value:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **attrs)


def _requantised(total: Value, scales: list[Value], zero: Value) -> Value:
    first, second, result = (carry(scale, FLOAT32) for scale in scales)
    factor = div(mul(first, second), result)
    return _quantised(mul(cast(total, FLOAT32), factor), zero, zero.dtype)


@onnx_op("QLinearMatMul")
def quantised_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    total = integer_matmul(a, b, a_zero, b_zero)
    scales = [_spread(a_scale, a, -2), _spread(b_scale, b, -1), _spread(y_scale, total, -2)]
    return _requantised(total, scales, _spread(y_zero, total, -2))


@onnx_op("QLinearConv")
def quantised_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attrs: Any,
) -> Value:
    total = conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **attrs)
    scales = [_spread(scale, total, 1) for scale in (x_scale, w_scale, y_scale)]
    return _requantised(total, scales, _spread(y_zero, total, 1))
