"""The normalisations that models run most. PyTorch decomposes the rest, and every gradient."""

from kernelmill.pytorch.library.axes import on_axis
from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np, tf


@helper
def scaled_and_shifted(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@implements("native_layer_norm")
def layer_normalised(
    x: Tensor, normalized_shape: Sizes, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    axes = list(range(x.ndim - len(normalized_shape), x.ndim))
    mean = tf.Mean(x, axis=axes, keepdims=True)
    inverse = tf.Rsqrt(tf.Mean(tf.Square(x - mean), axis=axes, keepdims=True) + eps)
    return scaled_and_shifted((x - mean) * inverse, weight, bias), mean, inverse


@implements("native_group_norm", ignores="N C HxW")
def group_normalised(x: Tensor, weight: Tensor, bias: Tensor, group: int, eps: float) -> Tensor:
    """A group's moments are put together from its channels', so the image keeps its layout."""
    pixels, grouped = list(range(2, x.ndim)), (x.shape[0], group, x.shape[1] // group)
    own = tf.Mean(x, axis=pixels, keepdims=True)
    spread = tf.Mean(tf.Square(x - own), axis=pixels, keepdims=True).reshape(grouped)
    mean = tf.Mean(own.reshape(grouped), axis=2, keepdims=True)
    shift = own.reshape(grouped) - mean
    inverse = tf.Rsqrt(tf.Mean(spread + shift * shift, axis=2, keepdims=True) + eps)
    factor = np.broadcast_to(inverse, grouped).reshape(own.shape)
    factor = factor if weight is None else factor * on_axis(weight, 1, x.ndim)
    offset = shift.reshape(own.shape) * factor
    offset = offset if bias is None else offset + on_axis(bias, 1, x.ndim)
    return (x - own) * factor + offset, mean.reshape(grouped[:2]), inverse.reshape(grouped[:2])


@implements("_native_batch_norm_legit_no_training", ignores="momentum")
def batch_normalised(
    x: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor, eps: float
) -> Tensor:
    factor = scaled_and_shifted(tf.Rsqrt(running_var + eps), weight, None)
    offset = scaled_and_shifted(-running_mean, factor, bias)
    y = x * on_axis(factor, 1, x.ndim) + on_axis(offset, 1, x.ndim)
    return y, np.zeros(0, x.dtype), np.zeros(0, x.dtype)


@implements("_weight_norm_interface_backward")
def weight_norm_gradients(
    x: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int
) -> Tensor:
    """Of `g * v / norm(v)`, where the norm is over all axes but one."""
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    g, norms = on_axis(saved_g, dim, x.ndim), on_axis(saved_norms, dim, x.ndim)
    of_g = tf.Sum(x * saved_v, axis=others, keepdims=True) / norms
    return g / norms * (x - saved_v * (of_g / norms)), of_g.reshape(saved_g.shape)
