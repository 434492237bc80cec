"""Matrix products, determinants and convolutions."""

from typing import Any

from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import add, as_float, mul
from compiler.frontend.onnx.ops.qdq.byte_products import (
    Convolve,
    convolution_of_bytes,
    product_of_bytes,
)
from compiler.frontend.onnx.ops.qdq.weight_products import product_with_codes
from compiler.frontend.onnx.ops.sliding import halves, slides_of, window_attributes, window_of
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import permuted, swapped
from compiler.frontend.tracing import op
from compiler.ir.sizes import is_same_formula
from compiler.ir.value import Value, padded


@onnx_op("MatMul")
def matmul(a: Value, b: Value) -> Value:
    product = _of_quantised(a, b)
    return op("MatMul", a, b) if product is None else product


def _of_quantised(a: Value, b: Value) -> Value | None:
    product = product_of_bytes(a, b)
    return product_with_codes(a, b) if product is None else product


@onnx_op("Det")
def determinant(x: Value) -> Value:
    return op("MatrixDeterminant", x)


@onnx_op("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    if len(b.shape) != 2:
        raise ProgramError(f"B must be a matrix, not {list(b.shape)}")
    product = _of_quantised(swapped(a) if transA else a, swapped(b) if transB else b)
    if product is None:
        product = op("MatMul", a, b, transpose_a=bool(transA), transpose_b=bool(transB))
    if c is not None and _enlarges(c, product):
        raise ProgramError(f"C {list(c.shape)} must broadcast to {list(product.shape)}")
    terms = [(product, alpha)]
    terms += [(c, beta)] if c is not None and beta else []
    if a.dtype.is_integer and not (alpha.is_integer() and beta.is_integer()):
        terms = [(as_float(x), factor) for x, factor in terms]
    first, *others = [x if factor == 1 else mul(x, factor) for x, factor in terms]
    return implicit_cast(add(first, *others) if others else first, a.dtype)


def _enlarges(addend: Value, x: Value) -> bool:
    """Whether adding would broadcast an axis of `x`. Sizes of 1 are never symbolic."""
    pairs = zip(addend.shape[::-1], padded(x.shape, len(addend.shape))[::-1], strict=False)
    return any(is_same_formula(own, 1) and not is_same_formula(other, 1) for other, own in pairs)


@onnx_op("Einsum")
def einsum(*xs: Value, equation: str) -> Value:
    return op("Einsum", *xs, equation=equation)


def _as_conv2d_filter(weights: Value) -> Value:
    return permuted(weights, [*range(2, len(weights.shape)), 1, 0])


def _with_channel_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else op("BiasAdd", y, bias, data_format="NCHW")


def convolution_for(
    x: Value, weights: Value, *, group: int, kernel_shape: list[int] | None = None, **sliding: Any
) -> Convolve:
    """A Conv node's convolution, as a function of any operands with these spatial sizes."""
    if x.shape[1] != group * weights.shape[1]:
        raise ProgramError(f"{x.shape[1]} channels are not {group} groups of {weights.shape[1]}")
    slides = slides_of(x.shape[2:], window_of(weights, kernel_shape), **sliding)
    attrs = window_attributes(slides) | {"dilations": [slide.dilation for slide in slides]}
    return lambda x, weights: op("Conv2D", x, _as_conv2d_filter(weights), **attrs)


@onnx_op("Conv")
def conv(x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Value:
    convolve = convolution_for(x, weights, **attrs)
    y = convolution_of_bytes(x, weights, convolve, attrs["group"])
    return _with_channel_bias(convolve(x, weights) if y is None else y, bias)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **sliding: Any,
) -> Value:
    """The whole result is made, and the pads then crop it."""
    slides = slides_of(x.shape[2:], window_of(weights, kernel_shape), auto_pad=auto_pad, **sliding)
    whole = [(slide.size - 1) * slide.stride + slide.reach for slide in slides]
    paddings = [(0, 0), (0, 0)]
    for at, slide in enumerate(slides):
        extra, before, after = (
            output_padding[at] if output_padding else 0,
            slide.before,
            slide.after,
        )
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[at - len(slides)] if output_shape else slide.size * slide.stride
            excess = whole[at] + extra - wanted
            before, after = halves(excess, auto_pad) if excess > 0 else (0, excess)
        paddings.append((-before, extra - after))

    def convolve(x: Value, weights: Value) -> Value:
        y = op(
            "Conv2DBackpropInput",
            _as_conv2d_filter(weights),
            x,
            input_sizes=(x.shape[0], weights.shape[1] * group, *whole),
            dilations=[slide.dilation for slide in slides],
            **window_attributes([slide._replace(before=0, after=0) for slide in slides]),
        )
        return op("Pad", y, paddings=paddings)

    # With both strides and dilations a gather spreads the image out, and that needs floats.
    is_spread = any(x.stride > 1 for x in slides) and any(x.dilation > 1 for x in slides)
    y = None if is_spread else convolution_of_bytes(x, weights, convolve, group, is_transposed=True)
    return _with_channel_bias(convolve(x, weights) if y is None else y, bias)
