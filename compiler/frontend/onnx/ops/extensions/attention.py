"""The attention ops that ONNX Runtime's optimiser and model builders write."""

from typing import Any

from compiler.dtypes import INT32
from compiler.errors import ProgramError
from compiler.frontend.onnx.ops.attention import (
    attend,
    join_heads,
    key_positions,
    per_batch,
    query_positions,
    split_heads,
    window_conditions,
    with_past,
)
from compiler.frontend.onnx.ops.common import (
    add,
    both,
    equal,
    known_number,
    less,
    sub,
    with_bias,
    within,
)
from compiler.frontend.onnx.ops.moving import onnx_slice, onnx_split
from compiler.frontend.onnx.ops.quantisation import scaled_integer_matmul
from compiler.frontend.onnx.ops.rotary import at_positions, rotated
from compiler.frontend.onnx.ops.table import extension_op, supports_only
from compiler.frontend.tensors import cast, iota, reshaped, scalar, select
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import largest, surely_equal
from compiler.ir.value import Value

# This is added to the score of a key that is padding, unless the node says otherwise.
_PADDING_SCORE = -10000.0


def _kept_keys(mask: Value, q: Value, k: Value) -> Value:
    """Which keys are not padding. A vector has each sequence's end, and perhaps then its start."""
    batch, keys = q.shape[0], key_positions(k)
    if len(mask.shape) in (2, 3):
        return less(0, reshaped(mask, (mask.shape[0], 1, *(1, *mask.shape[1:])[-2:])))
    if len(mask.shape) != 1 or mask.size not in (batch, 2 * batch):
        raise ProgramError(f"a mask of shape {list(mask.shape)} is not supported")
    kept = less(keys, per_batch(onnx_slice(mask, [0], [batch], [0])))
    if mask.size == batch:
        return kept
    return both(kept, op("LessEqual", per_batch(onnx_slice(mask, [batch], [2 * batch], [0])), keys))


def _multi_head(
    heads: list[Value],
    pasts: list[Value | None],
    mask: Value | None,
    bias: Value | None,
    scale: float,
    mask_filter_value: float,
    unidirectional: int,
) -> list[Value]:
    """The result, the present keys and values, and the scaled scores."""
    q, (k, v) = heads[0], map(with_past, pasts, heads[1:])
    first = 0 if pasts[0] is None else pasts[0].shape[2]
    is_causal = bool(unidirectional) and q.shape[2] != 1
    conditions = window_conditions(
        key_positions(k), query_positions(q, first), -1, 0 if is_causal else -1
    )
    padding = None
    if mask is not None:
        dtype = q.dtype.carrier
        padding = select(_kept_keys(mask, q, k), scalar(0, dtype), mask_filter_value)
        if conditions and mask_filter_value < 2 * _PADDING_SCORE:
            # ONNX Runtime scores a future key as the lowest float, not -inf. With padding that
            # is about as low, a query that sees only padding gives weight to those keys too.
            padding = select(conditions.pop(), padding, -dtype.largest)
    attended = attend(q, k, v, scale or None, [bias, padding], conditions)
    return [join_heads(attended.result), k, v, attended.scaled]


def _attend_to_projection(
    qkv: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _PADDING_SCORE,
    unidirectional: int = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    """Attention over one projection. The past and the present are keys stacked on values."""
    heads = [
        split_heads(x, num_heads) for x in onnx_split(qkv, qkv_hidden_sizes, axis=2, outputs=3)
    ]
    pasts: list[Value | None] = [None, None]
    if past is not None:
        pasts = [reshaped(x, past.shape[1:]) for x in onnx_split(past, axis=0, outputs=2)]
    y, k, v, _ = _multi_head(heads, pasts, mask, bias, scale, mask_filter_value, unidirectional)
    return [y, op("Pack", k, v)] if k.shape[3] == v.shape[3] else [y]


@extension_op("Attention", like=_attend_to_projection)
@supports_only(do_rotary=0, past_present_share_buffer=0)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    qkv = with_bias(op("MatMul", x, weights), bias)
    return _attend_to_projection(qkv, mask, past, attention_bias, **attrs)


@extension_op("QAttention", like=_attend_to_projection)
@supports_only(do_rotary=0, past_present_share_buffer=0)
def quantised_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    qkv = scaled_integer_matmul(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _attend_to_projection(qkv, mask, past, **attrs)


@extension_op("MultiHeadAttention")
@supports_only(past_sequence_length=None, cache_indirection=None)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = _PADDING_SCORE,
    unidirectional: int = 0,
) -> list[Value]:
    """The bias is not added to keys and values that come already split into heads."""
    parts = [y for x in (query, key, value) if x is not None for y in _split_packed(x)]
    if len(parts) != 3:
        raise ProgramError("it needs one query, one key and one value, packed or apart")
    if bias is not None:
        sizes = [x.shape[2] if len(x.shape) == 3 else x.shape[1] * x.shape[3] for x in parts]
        biases = onnx_split(bias, sizes, axis=0, outputs=3)
        parts = [add(x, y) if len(x.shape) == 3 else x for x, y in zip(parts, biases, strict=True)]
    heads = [split_heads(x, num_heads) if len(x.shape) == 3 else x for x in parts]
    pasts = [past_key, past_value]
    return _multi_head(heads, pasts, mask, attention_bias, scale, mask_filter_value, unidirectional)


def _split_packed(x: Value) -> list[Value]:
    """Splits operands that are packed as [batch, tokens, heads, operands, size]."""
    if len(x.shape) != 5:
        return [x]
    batch, tokens, heads, count, size = x.shape
    return [
        reshaped(y, (batch, tokens, heads * size))
        for y in onnx_split(x, axis=3, outputs=int(count))
    ]


@extension_op("GroupQueryAttention")
@supports_only(qk_output=0)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
) -> list[Value]:
    """`seqlens_k` has the position of each sequence's last token. The cache may be longer."""
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = onnx_split(packed, [num_heads, kv_num_heads, kv_num_heads], axis=1, outputs=3)
    else:
        q, k, v = map(split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    tokens, total = q.shape[2], known_number(total_sequence_length, "total_sequence_length")
    most = 0 if past_key is None else past_key.shape[2]
    room = most + tokens if total == most + tokens else largest(total, most)
    lengths = add(per_batch(seqlens_k), 1)
    # A first prompt may be padded at its end, and still starts at 0.
    is_first_prompt = equal(scalar(total, INT32), tokens)
    first = select(is_first_prompt, 0, sub(lengths, tokens))
    fits = both(within(first, 0, most), within(lengths, 1, room))
    checked = current().builder.check(
        first, op("LogicalNot", fits), "seqlens_k does not fit the cache and the new tokens"
    )
    queries = query_positions(q, first)
    if do_rotary:
        if cos is None or sin is None:
            raise ProgramError("do_rotary needs the inputs cos_cache and sin_cache")
        places = reshaped(queries, (q.shape[0], tokens))
        if positions is not None:
            # A first prompt's tokens count on from the very first position that is given.
            start = onnx_slice(positions, [0, 0], [1, 1])
            places = select(is_first_prompt, add(start, cast(places, start.dtype)), positions)
        cos, sin = at_positions(places, cos, sin)
        q, k = (rotated(x, cos, sin, rotary_interleaved, heads_axis=1) for x in (q, k))
    k, v = _present_cache(past_key, k, checked, room), _present_cache(past_value, v, checked, room)
    keys = key_positions(k)
    before = local_window_size - 1 if local_window_size > 0 else -1
    # A query of padding sees what the last token does, so that no row is left with no key.
    queries = op("Minimum", queries, sub(lengths, 1))
    conditions = window_conditions(keys, queries, before, 0) if causal else [less(keys, lengths)]
    if attention_bias is not None:
        paddings = [(0, 0), (0, 0), (0, 0), (0, room - attention_bias.shape[3])]
        attention_bias = op("Pad", attention_bias, paddings=paddings)
    if head_sink is None and smooth_softmax == 1:
        head_sink = scalar(0, q.dtype)
    y = attend(q, k, v, scale or None, [attention_bias], conditions, softcap, head_sink).result
    return [join_heads(y), k, v]


def _present_cache(past: Value | None, new: Value, first: Value, room: int) -> Value:
    """A cache of `room` tokens: each sequence's past up to `first`, its new tokens, then zeros."""
    step = sub(reshaped(iota(room, dtype=INT32), (room, 1)), first)
    latest = op("TakeAlongAxis", new, step, axis=2, mode="clip")
    latest = select(less(step, new.shape[2]), latest, 0)
    if past is None:
        return latest
    paddings = [(0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)]
    cache = select(less(step, 0), op("Pad", past, paddings=paddings), latest)
    if not surely_equal(room, past.shape[2] + new.shape[2]):
        return cache
    # Appending is spelled as a concatenation, so that a cache that is kept grows in place.
    goes_last = op("All", equal(first, past.shape[2]))
    return select(goes_last, op("ConcatV2", past, new, axis=2), cache)
