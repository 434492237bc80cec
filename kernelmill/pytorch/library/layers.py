"""Whole layers that PyTorch runs as one op: its transformer's fast path, and recurrences."""

from kernelmill.pytorch.library.normalisation import layer_normalised
from kernelmill.pytorch.rules import Tensor, helper, implements, np, tf


@helper
def linear_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = tf.MatMul(x, weight, transpose_b=True)
    return y if bias is None else y + bias


@implements("_native_multi_head_attention", ignores="need_weights")
def attention_layer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor,
    average_attn_weights: bool,
    mask_type: int | None,
) -> Tensor:
    """The mask hides a key wherever it is not 0. One of type 1 has a row for each sequence."""
    size, heads = embed_dim // num_head, []
    for at, x in [(0, query), (1, key), (2, value)]:
        own = slice(at * embed_dim, (at + 1) * embed_dim)
        y = linear_layer(x, qkv_weight[own], qkv_bias[own])
        heads.append(y.reshape([*x.shape[:2], num_head, size]).transpose(0, 2, 1, 3))
    scores = tf.MatMul(heads[0], heads[1].mT) * size**-0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask
        scores = np.where(mask != 0, -np.inf, scores)
    weights = tf.Softmax(scores)
    joined = tf.MatMul(weights, heads[2]).transpose(0, 2, 1, 3).reshape(query.shape)
    y = linear_layer(joined, proj_weight, proj_bias)
    return y, np.mean(weights, 1) if average_attn_weights else weights


@implements("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor,
    mask_type: int | None,
) -> Tensor:
    y = layer_normalised(x, [1], norm_weight_1, norm_bias_1, eps)[0] if norm_first else x
    own = embed_dim, num_heads, qkv_weight, qkv_bias, proj_weight, proj_bias
    x = x + attention_layer(y, y, y, *own, mask, False, mask_type)[0]
    x = x if norm_first else layer_normalised(x, [1], norm_weight_1, norm_bias_1, eps)[0]
    y = layer_normalised(x, [1], norm_weight_2, norm_bias_2, eps)[0] if norm_first else x
    y = linear_layer(y, ffn_weight_1, ffn_bias_1)
    x = x + linear_layer(tf.Gelu(y) if use_gelu else tf.Relu(y), ffn_weight_2, ffn_bias_2)
    return x if norm_first else layer_normalised(x, [1], norm_weight_2, norm_bias_2, eps)[0]


@helper
def next_state(cell: str, given: Tensor, h: Tensor, c: Tensor, own: list[Tensor]) -> Tensor:
    """`own` are a direction's two weights, its two biases, and an LSTM's projection."""
    fed_back = linear_layer(h, own[1], own[3])
    if cell == "gru":
        (r, z, n), (rh, zh, nh) = np.split(given, 3, -1), np.split(fed_back, 3, -1)
        new = np.tanh(n + tf.Sigmoid(r + rh) * nh)
        return new + tf.Sigmoid(z + zh) * (h - new), c
    if cell != "lstm":
        return np.tanh(given + fed_back) if cell == "rnn_tanh" else tf.Relu(given + fed_back), c
    i, f, g, o = np.split(given + fed_back, 4, -1)
    c = tf.Sigmoid(f) * c + tf.Sigmoid(i) * np.tanh(g)
    h = tf.Sigmoid(o) * np.tanh(c)
    return linear_layer(h, own[4], None) if own[4:] else h, c


@helper
def along_time(cell: str, x: Tensor, h: Tensor, c: Tensor, own: list[Tensor]) -> Tensor:
    given, ys = linear_layer(x, own[0], own[2]), np.zeros([x.shape[0], *h.shape], x.dtype)
    for step in range(x.shape[0]):
        h, c = next_state(cell, given[step], h, c, own)
        ys[step] = h
    return ys, h, c


@implements("lstm.input gru.input rnn_tanh.input rnn_relu.input", ignores="num_layers")
def recurrent_layers(
    x: Tensor,
    op: str,
    hx: Tensor,
    params: list[Tensor],
    has_biases: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Tensor:
    assert not (train and dropout > 0), "dropout between recurrent layers"
    hx = hx if op == "lstm" else [hx]
    x, directions = np.swapaxes(x, 0, 1) if batch_first else x, 2 if bidirectional else 1
    count, hs, cs = len(params) // hx[0].shape[0], [], []
    for layer in list(range(hx[0].shape[0] // directions)):
        ys = []
        for at, step in [(layer * directions + i, 1 - 2 * i) for i in range(directions)]:
            own = params[at * count : (at + 1) * count]
            own = own if has_biases else [*own[:2], None, None, *own[2:]]
            y, h, c = along_time(op, x[::step], hx[0][at], hx[-1][at], own)
            ys.append(y[::step])
            hs.append(h)
            cs.append(c)
        x = np.concatenate(ys, -1)
    return np.swapaxes(x, 0, 1) if batch_first else x, np.stack(hs), np.stack(cs)
