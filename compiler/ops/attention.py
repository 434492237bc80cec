"""Attention as its formula, which `compiler/passes/attention` turns into one kernel."""

import math

from compiler.dtypes import FLOAT
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import index_dtype, iota, swapped
from compiler.ir.machine import select
from compiler.ir.value import Value, broadcast, common_shape
from compiler.ops.attributes import Flag, OptionalReal
from compiler.ops.contraction import matmul, product_op
from compiler.ops.reduction import softmax


@product_op("Attention", FLOAT)
def attention(
    q: Value, k: Value, v: Value, *, causal: Flag = False, scale: OptionalReal = None
) -> Value:
    """softmax(q @ k.T * scale) @ v over the last two axes. The scale defaults to one over the root
    of q's last size. With `causal`, query i sees keys 0 to i."""
    return _weighted(_scores(q, k, v, scale), v, causal)


@product_op("MaskedAttention", FLOAT)
def masked_attention(
    q: Value, k: Value, v: Value, bias: Value, *, causal: Flag = False, scale: OptionalReal = None
) -> Value:
    """Attention, with a bias added to the scaled scores. A row that is all -inf gives NaN."""
    scores = _scores(q, k, v, scale)
    shape = common_shape([scores.shape, bias.shape])
    if shape[-2:] != scores.shape[-2:]:
        raise ProgramError(
            f"the bias {list(bias.shape)} must broadcast to the scores, {list(scores.shape)}"
        )
    if shape != scores.shape:
        scores = _scores(broadcast(q, shape[:-1] + q.shape[-1:]), k, v, scale)
    return _weighted(scores + bias, v, causal)


def _scores(q: Value, k: Value, v: Value, scale: float | None) -> Value:
    is_matrices = all(len(x.shape) >= 2 for x in (q, k, v))
    if not is_matrices or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ProgramError(
            "attention needs q [..., queries, depth], k [..., keys, depth] and "
            f"v [..., keys, columns], not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    scale = 1 / math.sqrt(int(q.shape[-1]) or 1) if scale is None else scale
    return matmul(q, swapped(k)) * scale


def _weighted(scores: Value, v: Value, causal: bool) -> Value:
    if causal and scores.size:
        shape = scores.shape[-2:]
        dtype = index_dtype(sum(shape))
        scores = select(iota(shape, 1, dtype) <= iota(shape, 0, dtype), scores, -math.inf)
    return matmul(softmax(scores), v)
