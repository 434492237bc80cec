"""What ONNX Runtime's optimiser fuses into one node. We write it out, and fuse it again."""

from collections.abc import Sequence
from typing import Any

from compiler.dtypes import FLOAT32, INT32
from compiler.errors import ProgramError, quoted
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops import activations
from compiler.frontend.onnx.ops.common import add, clipped, equal, mul
from compiler.frontend.onnx.ops.moving import cut
from compiler.frontend.onnx.ops.normalisation import group_norm, layer_norm, rms_norm
from compiler.frontend.onnx.ops.products import conv, gemm
from compiler.frontend.onnx.ops.quantisation import dequantise, integer_matmul, quantise_dynamically
from compiler.frontend.onnx.ops.table import extension_op
from compiler.frontend.tensors import cast, full, iota, on_axis, permuted, reshaped
from compiler.frontend.tracing import op
from compiler.ir.value import Value

# ONNX's number for float32, in which the statistics of a normalisation are given.
_STASH_TYPE = 1


def with_bias(x: Value, bias: Value | None) -> Value:
    return x if bias is None else add(x, implicit_cast(bias, x.dtype))


@extension_op("Gelu", "BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return op("Gelu", with_bias(x, bias))


@extension_op("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return op("Gelu", with_bias(x, bias), approximate=True)


@extension_op("GemmFastGelu")
def product_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(op("MatMul", x, weights), bias)


@extension_op("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return mul(x, op("Sigmoid", x if alpha == 1 else mul(x, alpha)))


@extension_op("BiasSplitGelu")
def split_gelu(x: Value, bias: Value) -> Value:
    values, gates = cut(add(x, bias), axis=-1, outputs=2)
    return mul(values, gelu(gates))


@extension_op("BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return add(add(x, bias), skip)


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


def _channels_first(x: Value) -> Value:
    return permuted(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def _channels_last(x: Value) -> Value:
    return permuted(x, [0, *range(2, len(x.shape)), 1])


@extension_op("NhwcConv", like="Conv")
def channels_last_conv(x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Value:
    return _channels_last(conv(_channels_first(x), _channels_first(weights), bias, **attrs))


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


# ONNX Runtime writes it in the opsets before ONNX had it, too.
extension_op("LayerNormalization", domain="", like="LayerNormalization")(layer_norm)


@extension_op("SimplifiedLayerNormalization", domain="", like="RMSNormalization")
def simplified_layer_norm(x: Value, scale: Value, **attrs: Any) -> list[Value]:
    axes = list(range(attrs["axis"] % len(x.shape), len(x.shape)))
    inverse = op("Rsqrt", add(op("Mean", mul(x, x), axis=axes, keepdims=True), attrs["epsilon"]))
    return [rms_norm(x, scale, **attrs), implicit_cast(inverse, FLOAT32)]


def _normalised(x: Value, gamma: Value, beta: Value | None, epsilon: float) -> list[Value]:
    return layer_norm(x, gamma, beta, axis=-1, epsilon=epsilon, stash_type=_STASH_TYPE)


@extension_op("SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = with_bias(add(x, skip), bias)
    return [*_normalised(total, gamma, beta, epsilon), total]


@extension_op("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = with_bias(add(x, skip), bias)
    y, inverse = simplified_layer_norm(
        total, gamma, axis=-1, epsilon=epsilon, stash_type=_STASH_TYPE
    )
    return [y, full(0, FLOAT32, inverse.shape), inverse, total]


@extension_op("EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    """The second result counts each sequence's tokens that are not padding."""
    positions = iota(tokens.shape[1]) if positions is None else positions
    total = add(op("GatherV2", token_table, tokens), op("GatherV2", position_table, positions))
    if segments is not None and segment_table is not None:
        total = add(total, op("GatherV2", segment_table, segments))
    lengths = full(0, INT32, tokens.shape[:1])
    if mask is not None:
        lengths = op("Sum", cast(equal(mask, 1), INT32), axis=1)
    return [_normalised(total, gamma, beta, epsilon)[0], lengths, total]


@extension_op("QEmbedLayerNormalization")
def quantised_embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    token_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    token_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    if segment_table is not None and segment_scale is not None:
        segment_table = dequantise(segment_table, segment_scale, segment_zero)
    return embed_layer_norm(
        tokens,
        segments,
        dequantise(token_table, token_scale, token_zero),
        dequantise(position_table, position_scale, position_zero),
        segment_table,
        dequantise(gamma, gamma_scale, gamma_zero),
        dequantise(beta, beta_scale, beta_zero),
        mask,
        epsilon=epsilon,
    )[:2]


@extension_op("GroupNorm")
def activated_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    y = _channels_first(x) if channels_last else x
    y = group_norm(y, gamma, beta, num_groups=groups, epsilon=epsilon)
    y = _channels_last(y) if channels_last else y
    return quick_gelu(y, alpha=1) if activation else y


@extension_op("SkipGroupNorm", like=activated_group_norm)
def skip_group_norm(
    x: Value, gamma: Value, beta: Value, skip: Value, bias: Value | None = None, **attrs: Any
) -> list[Value]:
    is_last = attrs.get("channels_last", 1)
    if len(skip.shape) == 2:
        batch, channels = skip.shape
        skip = reshaped(skip, (batch, 1, 1, channels) if is_last else (batch, channels, 1, 1))
    total = with_bias(add(x, skip), bias if bias is None or is_last else on_axis(bias, 1, 4))
    return [activated_group_norm(total, gamma, beta, **attrs), total]
