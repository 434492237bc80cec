"""Reductions and scans."""

from kernelmill.pytorch.library.axes import positions_along
from kernelmill.pytorch.rules import DType, Sizes, Tensor, helper, implements, np, tf


@helper
def reduced_axes(dim: Sizes) -> Sizes:
    """An empty list means every axis."""
    return None if dim is None or dim == [] else dim


@implements("sum", "result")
def summed(x: Tensor, dim: Sizes = None, keepdim: bool = False) -> Tensor:
    if x.dtype == np.bool_:
        return tf.Any(x, axis=reduced_axes(dim), keepdims=keepdim)
    return tf.Sum(x, axis=reduced_axes(dim), keepdims=keepdim)


@implements("prims.sum", "result")
def summed_over(x: Tensor, dims: Sizes) -> Tensor:
    return tf.Sum(x, axis=dims)


@implements("mean", "result")
def averaged(x: Tensor, dim: Sizes = None, keepdim: bool = False) -> Tensor:
    return tf.Mean(x, axis=reduced_axes(dim), keepdims=keepdim)


@implements("prod", "result")
def multiplied(x: Tensor, dim: Sizes = None, keepdim: bool = False) -> Tensor:
    return np.prod(x, dim, x.dtype, keepdims=keepdim)


@implements("amax max.default")
def largest(x: Tensor, dim: Sizes = None, keepdim: bool = False) -> Tensor:
    return np.max(x, reduced_axes(dim), keepdims=keepdim)


@implements("amin min.default")
def smallest(x: Tensor, dim: Sizes = None, keepdim: bool = False) -> Tensor:
    return np.min(x, reduced_axes(dim), keepdims=keepdim)


@implements("argmax")
def place_of_largest(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return np.argmax(x, dim, keepdims=keepdim)


@implements("argmin")
def place_of_smallest(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return np.argmin(x, dim, keepdims=keepdim)


@implements("max.dim")
def largest_with_place(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return largest(x, dim, keepdim), place_of_largest(x, dim, keepdim)


@implements("min.dim")
def smallest_with_place(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return smallest(x, dim, keepdim), place_of_smallest(x, dim, keepdim)


@implements("any")
def any_set(x: Tensor, dtype: DType, dim: Sizes = None, keepdim: bool = False) -> Tensor:
    """Here an empty list means no axis."""
    return tf.Any(x.astype(np.bool_), axis=dim, keepdims=keepdim).astype(dtype)


@implements("all")
def all_set(x: Tensor, dtype: DType, dim: Sizes = None, keepdim: bool = False) -> Tensor:
    return tf.All(x.astype(np.bool_), axis=dim, keepdims=keepdim).astype(dtype)


@implements("var_mean.correction")
def moments(x: Tensor, dim: Sizes, correction: float | None, keepdim: bool) -> Tensor:
    axes = reduced_axes(dim)
    mean = tf.Mean(x, axis=axes, keepdims=True)
    squares = np.abs(x - mean) ** 2 if np.iscomplexobj(x) else tf.Square(x - mean)
    total = tf.Sum(squares, axis=axes, keepdims=keepdim)
    freedom = x.size // mean.size - (1 if correction is None else correction)
    return total / max(freedom, 0), mean.reshape(total.shape)


@implements("var.correction")
def variance_of(x: Tensor, dim: Sizes, correction: float | None, keepdim: bool) -> Tensor:
    return moments(x, dim, correction, keepdim)[0]


@implements("_softmax", "result", ignores="half_to_float")
def soft_max(x: Tensor, dim: int) -> Tensor:
    return tf.Softmax(x, axis=dim)


@implements("_log_softmax", "result", ignores="half_to_float")
def log_soft_max(x: Tensor, dim: int) -> Tensor:
    shifted = x - tf.Max(x, axis=dim, keepdims=True)
    return shifted - np.log(tf.Sum(np.exp(shifted), axis=dim, keepdims=True))


@implements("cumsum", "result")
def running_sum(x: Tensor, dim: int) -> Tensor:
    return tf.Cumsum(x, axis=dim)


@implements("cumprod", "result")
def running_product(x: Tensor, dim: int) -> Tensor:
    return tf.Cumprod(x, axis=dim)


@helper
def with_last_place(best: Tensor, x: Tensor, dim: int) -> Tensor:
    is_best = (x == best) | (x != x)
    return best, tf.Cummax(np.where(is_best, positions_along(x, dim), 0), axis=dim)


@implements("cummax")
def running_largest(x: Tensor, dim: int) -> Tensor:
    return with_last_place(tf.Cummax(x, axis=dim), x, dim)


@implements("cummin")
def running_smallest(x: Tensor, dim: int) -> Tensor:
    return with_last_place(tf.Cummin(x, axis=dim), x, dim)


@implements("logcumsumexp")
def running_log_sum(x: Tensor, dim: int) -> Tensor:
    """Each step doubles the number of terms that every element holds."""
    places, reach = positions_along(x, dim), 1
    while reach < x.shape[dim]:
        earlier = tf.GatherV2(x, places.ravel() - reach, axis=dim, mode="clip")
        x = np.where(places >= reach, np.logaddexp(x, earlier), x)
        reach *= 2
    return x
