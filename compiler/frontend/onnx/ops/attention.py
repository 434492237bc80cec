"""ONNX's Attention, and the steps that it shares with ONNX Runtime's attention ops.

They spell out the formula, which `compiler/passes/attention` turns into one kernel. Heads are laid
out as [batch, heads, tokens, size].
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, FLOAT64, INT32
from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.graph import dtype_of
from compiler.frontend.onnx.ops.common import add, both, div, equal, less, mul, sub
from compiler.frontend.onnx.ops.moving import onnx_slice
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import broadcast_to, cast, iota, permuted, reshaped, select, swapped
from compiler.frontend.tracing import op
from compiler.ir.value import Value


class Attended(NamedTuple):
    """The result, and the scores after each step. Only those that a graph uses are computed."""

    result: Value
    scaled: Value
    capped: Value
    masked: Value
    weights: Value


def split_heads(x: Value, heads: int) -> Value:
    batch, tokens, hidden = x.shape
    if heads <= 0 or hidden % heads:
        raise ProgramError(f"{hidden} features cannot be split into {heads} heads")
    return permuted(reshaped(x, (batch, tokens, heads, hidden // heads)), [0, 2, 1, 3])


def join_heads(x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return reshaped(permuted(x, [0, 2, 1, 3]), (batch, tokens, heads * size))


def with_past(past: Value | None, new: Value) -> Value:
    return new if past is None else op("ConcatV2", past, new, axis=2)


def per_batch(numbers: Value) -> Value:
    """Shapes one integer for each sequence of a batch so that it broadcasts to the scores."""
    return reshaped(cast(numbers, INT32), (numbers.size, 1, 1, 1))


def key_positions(k: Value) -> Value:
    return iota(k.shape[2], dtype=INT32)


def query_positions(q: Value, first: Value | int) -> Value:
    """Where each query stands among the keys."""
    return add(reshaped(iota(q.shape[2], dtype=INT32), (q.shape[2], 1)), first)


def window_conditions(keys: Value, queries: Value, before: int, beyond: int) -> list[Value]:
    """The conditions that a key is at most `before` places before its query, and `beyond` after.

    A negative distance means no limit.
    """
    return [
        *([op("LessEqual", sub(queries, min(before, 2**30)), keys)] if before >= 0 else []),
        *([op("LessEqual", keys, add(queries, min(beyond, 2**30)))] if beyond >= 0 else []),
    ]


def attend(
    q: Value,
    k: Value,
    v: Value,
    scale: float | None,
    biases: Sequence[Value | None] = (),
    conditions: Sequence[Value] = (),
    softcap: float = 0.0,
    sinks: Value | None = None,
    in_float64: bool = False,
) -> Attended:
    """Attention over the keys for which all the conditions hold.

    A sink is a further score for each head, which takes part in the softmax but has no value.
    """
    k, v = (_repeated_heads(x, q.shape[1]) for x in (k, v))
    scale = 1 / math.sqrt(int(q.shape[3]) or 1) if scale is None else scale
    scaled = mul(op("MatMul", q, swapped(k)), scale)
    masked = capped = mul(op("Tanh", div(scaled, softcap)), softcap) if softcap > 0 else scaled
    for bias in biases:
        masked = (
            masked
            if bias is None
            else add(masked, _broadcast_like(implicit_cast(bias, q.dtype), scaled))
        )
    if conditions:
        masked = select(
            _broadcast_like(functools.reduce(both, conditions), scaled), masked, -math.inf
        )
    logits = implicit_cast(masked, FLOAT64) if in_float64 else masked
    if sinks is not None:
        column = broadcast_to(reshaped(sinks, (sinks.size, 1, 1)), (*logits.shape[:3], 1))
        logits = op("ConcatV2", logits, implicit_cast(column, logits.dtype), axis=3)
    weights = op("Softmax", logits, axis=-1)
    weights = weights if sinks is None else onnx_slice(weights, [0], [k.shape[2]], [3])
    weights = implicit_cast(weights, v.dtype)
    return Attended(
        implicit_cast(op("MatMul", weights, v), q.dtype), scaled, capped, masked, weights
    )


def _broadcast_like(mask: Value, scores: Value) -> Value:
    """A mask may not enlarge the scores, as it would by broadcasting both ways."""
    return broadcast_to(mask, scores.shape)


def _repeated_heads(x: Value, heads: int) -> Value:
    """Repeats each head for every query head of its group, as a view that is never stored."""
    batch, groups, *rest = x.shape
    if heads % groups:
        raise ProgramError(f"{heads} heads of queries cannot share {groups} of keys and values")
    spread = broadcast_to(
        reshaped(x, (batch, groups, 1, *rest)), (batch, groups, heads // groups, *rest)
    )
    return x if heads == groups else reshaped(spread, (batch, heads, *rest))


@onnx_op("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    version: int,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    """A query that sees no key gives zeros."""
    is_split = len(q.shape) == 4
    if not is_split:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    k, v = with_past(past_key, k), with_past(past_value, v)
    first: Value | int = 0 if past_key is None else past_key.shape[2]
    keys, conditions, bias = key_positions(k), [], None
    if lengths is not None:
        first = sub(per_batch(lengths), q.shape[2])
        conditions.append(less(keys, per_batch(lengths)))
    beyond = 0 if is_causal else right_window_size
    conditions += window_conditions(keys, query_positions(q, first), left_window_size, beyond)
    # Opset 23 broadcasts a mask along the keys. Later ones hide the keys that a short mask lacks.
    if version >= 24 and mask is not None and mask.shape and mask.shape[-1] < k.shape[2]:
        paddings = [*[(0, 0)] * (len(mask.shape) - 1), (0, k.shape[2] - mask.shape[-1])]
        fill = False if mask.dtype is BOOLEAN else mask.dtype.lowest
        mask = op("PadV2", mask, fill, paddings=paddings)
    if mask is not None and mask.dtype is BOOLEAN:
        conditions.append(mask)
    else:
        bias = mask
    is_wide = bool(softmax_precision) and dtype_of(softmax_precision) is FLOAT64
    y, *stages = attend(q, k, v, scale, [bias], conditions, softcap, in_float64=is_wide)
    if mask is not None or lengths is not None or left_window_size >= 0:
        if bias is not None:
            conditions.append(op("LogicalNot", equal(implicit_cast(bias, q.dtype), -math.inf)))
        seen = functools.reduce(both, conditions)
        sees_any = op("Any", reshaped(seen, seen.shape or (1,)), axis=-1, keepdims=True)
        y, stages[3] = (select(sees_any, x, 0) for x in (y, stages[3]))
    return [
        y if is_split else join_heads(y),
        k,
        v,
        implicit_cast(stages[qk_matmul_output_mode], q.dtype),
    ]
