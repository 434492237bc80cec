"""Normalisations, most of them fused with a residual connection or an embedding."""

from typing import Any

from compiler.dtypes import FLOAT32, INT32
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import (
    add,
    equal,
    mul,
    to_channels_first,
    to_channels_last,
    with_bias,
)
from compiler.frontend.onnx.ops.extensions.activations import quick_gelu
from compiler.frontend.onnx.ops.normalisation import group_norm, layer_norm, rms_norm
from compiler.frontend.onnx.ops.quantisation import dequantise
from compiler.frontend.onnx.ops.table import extension_op
from compiler.frontend.tensors import cast, full, iota, on_axis, reshaped
from compiler.frontend.tracing import op
from compiler.ir.value import Value

# ONNX's number for float32, in which the statistics of a normalisation are given.
_STASH_TYPE = 1

# ONNX Runtime also writes this op in opsets from before ONNX had it.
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
    y = to_channels_first(x) if channels_last else x
    y = group_norm(y, gamma, beta, num_groups=groups, epsilon=epsilon)
    y = to_channels_last(y) if channels_last else y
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
