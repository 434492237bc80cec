"""Matrix products and convolutions that are fused with an activation or a transpose."""

from collections.abc import Sequence
from typing import Any

from compiler.errors import ProgramError, quoted
from compiler.frontend.onnx.ops import activations
from compiler.frontend.onnx.ops.common import (
    clipped,
    mul,
    to_channels_first,
    to_channels_last,
    with_bias,
)
from compiler.frontend.onnx.ops.extensions.activations import fast_gelu
from compiler.frontend.onnx.ops.products import conv, gemm
from compiler.frontend.onnx.ops.table import extension_op
from compiler.frontend.tensors import permuted
from compiler.frontend.tracing import op
from compiler.ir.value import Value


@extension_op("GemmFastGelu")
def product_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(op("MatMul", x, weights), bias)


def _activated(x: Value, activation: str, numbers: Sequence[float]) -> Value:
    match activation, numbers:
        case "", _:
            return x
        case "Relu" | "Sigmoid" | "Tanh" | "Softplus" | "Softsign", _:
            return op(activation, x)
        case "HardSwish", _:
            return mul(x, activations.hard_sigmoid(x, alpha=1 / 6, beta=0.5))
        case "LeakyRelu", [alpha, *_]:
            return activations.leaky_relu(x, alpha)
        case "ThresholdedRelu", [alpha, *_]:
            return activations.thresholded_relu(x, alpha=alpha)
        case "Elu", [alpha, *_]:
            return activations.elu(x, alpha=alpha)
        case "Selu", [alpha, gamma]:
            return activations.selu(x, alpha=alpha, gamma=gamma)
        case "HardSigmoid", [alpha, beta]:
            return activations.hard_sigmoid(x, alpha=alpha, beta=beta)
        case "Clip", [least, most]:
            return clipped(x, least, most)
    raise ProgramError(
        f"the activation {quoted(activation)} with {len(numbers)} parameters is not supported"
    )


@extension_op("FusedGemm", like="Gemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attrs: Any,
) -> Value:
    numbers = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    return _activated(gemm(a, b, c, **attrs), activation, numbers)


@extension_op("FusedConv", like="Conv")
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    **attrs: Any,
) -> Value:
    y = with_bias(conv(x, weights, bias, **attrs), skip)
    return _activated(y, activation, activation_params or ())


@extension_op("NhwcConv", like="Conv")
def channels_last_conv(x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Value:
    return to_channels_last(conv(to_channels_first(x), to_channels_first(weights), bias, **attrs))


@extension_op("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    """With transBatch, an operand's first axis is that of its matrices' rows."""
    a, b = (
        permuted(x, [*range(1, len(x.shape) - 1), 0, len(x.shape) - 1]) if is_moved else x
        for x, is_moved in ((a, transBatchA), (b, transBatchB))
    )
    y = op("MatMul", a, b, transpose_a=bool(transA), transpose_b=bool(transB))
    return y if alpha == 1 else mul(y, alpha)
