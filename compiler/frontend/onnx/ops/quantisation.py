"""The ops that quantise and dequantise, and the products of integers, which sum in int32."""

from typing import Any

from compiler.dtypes import FLOAT32, INT8, UINT8
from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.graph import dtype_of
from compiler.frontend.onnx.ops.common import div, equal, mul, sub, with_bias
from compiler.frontend.onnx.ops.products import convolution_for
from compiler.frontend.onnx.ops.qdq.byte_products import integer_convolution
from compiler.frontend.onnx.ops.qdq.quantising import quantise_to_bytes, rounded
from compiler.frontend.onnx.ops.qdq.tensors import (
    BYTES,
    Quantised,
    as_scalar_if_uniform,
    centred,
    is_shifted_by_128,
)
from compiler.frontend.onnx.ops.table import extension_op, onnx_op
from compiler.frontend.tensors import cast, iota, on_axis, reshaped, scalar, select
from compiler.frontend.tracing import op
from compiler.ir.value import Value


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Broadcasts a scale or a zero point that is per tensor, per axis or per block against `x`."""
    parameter = as_scalar_if_uniform(parameter)
    if not parameter.shape:
        return parameter
    if block_size:
        return op("GatherV2", parameter, div(iota(x.shape[axis]), block_size), axis=axis)
    return on_axis(parameter, axis, len(x.shape)) if len(parameter.shape) == 1 else parameter


def _zero_point(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    return scalar(0, x.dtype) if zero is None else _spread(zero, x, axis, block_size)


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
    if zero is None:
        zero = scalar(0, dtype_of(output_dtype) if output_dtype else UINT8)
    zero, scale = (_spread(parameter, x, axis, block_size) for parameter in (zero, scale))
    x, scale = cast(x, real), cast(scale, real)
    if real is FLOAT32 and zero.dtype in BYTES:
        return quantise_to_bytes(x, zero, scale)
    return rounded(cast(div(x, scale), real), zero)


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
    zero = _zero_point(x, zero, axis, block_size)
    form = Quantised(x, zero, implicit_cast(_spread(scale, x, axis, block_size), dtype))
    # QuantizeLinear computes int8 as uint8 and then shifts it, so the uint8 is read directly.
    return (form.as_bytes(UINT8) if is_shifted_by_128(x) and zero.dtype is INT8 else form).real


@extension_op("QuantizeLinear")
def quantise_as_extension(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1
) -> Value:
    return quantise(x, scale, zero, version=13, axis=axis)


@extension_op("DequantizeLinear")
def dequantise_as_extension(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1
) -> Value:
    return dequantise(x, scale, zero, axis=axis)


@onnx_op("DynamicQuantizeLinear")
def quantise_dynamically(x: Value) -> tuple[Value, Value, Value]:
    values = x if x.size else scalar(0, x.dtype)
    least, most = op("Minimum", op("Min", values), 0), op("Maximum", op("Max", values), 0)
    scale = select(equal(least, most), 1, div(sub(most, least), UINT8.max))
    zero = rounded(div(op("Neg", least), scale), scalar(0, UINT8))
    return rounded(div(x, scale), zero), scale, zero


@onnx_op("MatMulInteger")
def integer_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return op(
        "MatMul", centred(a, _zero_point(a, a_zero, -2)), centred(b, _zero_point(b, b_zero, -1))
    )


@onnx_op("ConvInteger")
def integer_conv(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attrs: Any
) -> Value:
    if x.dtype not in BYTES or w.dtype not in BYTES:
        raise ProgramError(f"it takes int8 or uint8, not {x.dtype} and {w.dtype}")
    convolve, one = convolution_for(x, w, **attrs), scalar(1, FLOAT32)
    image = Quantised(x, _zero_point(x, x_zero, 1), one).as_bytes(UINT8)
    weights = Quantised(w, _zero_point(w, w_zero, 0), one).as_bytes(INT8)
    if attrs["group"] > 1:
        return convolve(image.centred, weights.centred)
    return integer_convolution(image, weights, convolve)


@extension_op("MatMulIntegerToFloat")
def scaled_integer_matmul(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = cast(integer_matmul(a, b, a_zero, b_zero), FLOAT32)
    scale = mul(
        *(implicit_cast(x if x.size != 1 else reshaped(x, ()), FLOAT32) for x in (a_scale, b_scale))
    )
    return with_bias(implicit_cast(mul(total, scale), a_scale.dtype), bias)


@extension_op("DynamicQuantizeMatMul")
def dynamic_integer_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, scale, zero = quantise_dynamically(a)
    return scaled_integer_matmul(steps, b, scale, b_scale, zero, b_zero, bias)
