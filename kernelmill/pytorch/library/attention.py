"""PyTorch's fused attention ops, spelled out. The compiler finds one kernel in the formula."""

from kernelmill.pytorch.rules import Tensor, helper, implements, np, tf


@helper
def for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Each head of keys or values, once for each head of queries in its group."""
    if min(x.ndim, query.ndim) < 3 or query.shape[-3] == 1:
        return x
    *batch, groups, length, size = x.shape
    shape = [*batch, groups, query.shape[-3] // groups, length, size]
    return np.broadcast_to(x[..., None, :, :], shape).reshape(
        [*batch, query.shape[-3], length, size]
    )


@helper
def scale_of(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


@helper
def scores_of(
    query: Tensor, key: Tensor, mask: Tensor, is_causal: bool, scale: float | None
) -> Tensor:
    """The scores, and for each query whether it sees any key: None if it surely does."""
    scores = tf.MatMul(query, for_each_head(key, query).mT) * scale_of(query, scale)
    seen = None
    if mask is not None:
        mask = np.where(mask, 0, -np.inf).astype(query.dtype) if mask.dtype == np.bool_ else mask
        scores, seen = scores + mask, np.atleast_2d(mask != -np.inf)
    if is_causal:
        rows, columns = [np.arange(size, dtype=np.int32) for size in scores.shape[-2:]]
        is_past = columns <= rows[:, None]
        scores, seen = np.where(is_past, scores, -np.inf), None if seen is None else seen & is_past
    return scores, None if seen is None else np.any(seen, -1, keepdims=True)


@helper
def zero_unless(sees_any: Tensor, x: Tensor) -> Tensor:
    return x if sees_any is None else np.where(sees_any, x, 0)


@implements("_scaled_dot_product_flash_attention_for_cpu")
def attended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor,
    scale: float | None,
) -> Tensor:
    """A query that sees no key gives zeros."""
    scores, sees_any = scores_of(query, key, attn_mask, is_causal, scale)
    result = tf.MatMul(tf.Softmax(scores), for_each_head(value, query))
    peak = np.max(scores, -1, keepdims=True)
    log_sum = peak + np.log(np.sum(np.exp(scores - peak), -1, keepdims=True))
    return zero_unless(sees_any, result.astype(query.dtype)), zero_unless(sees_any, log_sum)[..., 0]


@implements("scaled_dot_product_attention", ignores="enable_gqa")
def attended_alone(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor,
    scale: float | None,
) -> Tensor:
    return attended(query, key, value, is_causal, attn_mask, scale)[0]


@implements(
    """_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_flash_attention.default""",
    ignores="compute_log_sumexp",
)
def attended_on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    attn_bias: Tensor = None,
) -> Tensor:
    """Only PyTorch's gradient kernels need the other results, so it runs all of training's."""
    return attended(query, key, value, is_causal, attn_bias, scale)[0], None


@helper
def summed_by_group(x: Tensor, like: Tensor) -> Tensor:
    return np.sum(x.reshape([*like.shape[:2], -1, *like.shape[2:]]), 2)


@implements("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    is_causal: bool,
    attn_mask: Tensor,
    scale: float | None,
) -> Tensor:
    scores, _ = scores_of(query, key, attn_mask, is_causal, scale)
    weights = np.exp(scores - logsumexp[..., None]).astype(query.dtype)
    of_weights = tf.MatMul(grad_out, for_each_head(value, query).mT)
    of_scores = weights * (of_weights - np.sum(grad_out * out, -1, keepdims=True))
    of_scores = of_scores * scale_of(query, scale)
    return (
        tf.MatMul(of_scores, for_each_head(key, query)),
        summed_by_group(tf.MatMul(of_scores.mT, query), key),
        summed_by_group(tf.MatMul(weights.mT, grad_out), value),
    )
