"""Pools and their gradients, over the last `rank` axes of an image or of a batch of them."""

import math

from kernelmill.pytorch.library.axes import per_axis
from kernelmill.pytorch.library.elementwise import is_whole
from kernelmill.pytorch.library.indexing import back_by_taps, by_taps
from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np, tf


@helper
def slides_of(rank: int, window: Sizes, stride: Sizes, padding: Sizes) -> Sizes:
    return [per_axis(one, rank) for one in (window, stride or window, padding)]


@helper
def window_places(count: int, window: int, stride: int, before: int, dilation: int) -> Tensor:
    """Along one axis, a row for each window, with the places that it covers."""
    return np.arange(count)[:, None] * stride + np.arange(window) * dilation - before


@helper
def adaptive_places(size: int, count: int) -> Tensor:
    """As `window_places`. The windows differ in length, and a short one's row ends with -1."""
    steps = np.arange(count)[:, None]
    places = steps * size // count + np.arange((size + count - 1) // count + 1)
    return np.where(places < ((steps + 1) * size + count - 1) // count, places, -1)


@helper
def maximum_at(x: Tensor, by_axis: list[Tensor]) -> Tensor:
    """The maximum of each window, and its place in the plane: the last NaN's, or else the first."""
    rank, flat, inside = len(by_axis), np.int64(0), np.bool_(True)
    for at, places in list(enumerate(by_axis)):
        spaced = [1] * (2 * rank)
        spaced[at], spaced[rank + at] = places.shape
        places, size = places.reshape(spaced), x.shape[at - rank]
        flat, inside = flat * size + places, inside & (places >= 0) & (places < size)
    planes, taps = x.reshape([*x.shape[:-rank], -1]), tuple(range(-rank, 0))
    lowest = np.iinfo(x.dtype).min if is_whole(x.dtype) else -np.inf
    windows = np.where(inside, tf.GatherV2(planes, flat, axis=-1, mode="clip"), lowest)
    best = np.max(windows, taps, keepdims=True)
    last_nan = np.max(np.where(windows != windows, flat, -1), taps)
    first = np.min(np.where((windows == best) & inside, flat, 2**62), taps)
    return best.reshape(first.shape), np.where(last_nan >= 0, last_nan, first)


@implements("max_pool2d_with_indices max_pool3d_with_indices")
def max_pooled(
    x: Tensor,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    shape: Sizes,
) -> Tensor:
    window, stride, padding = slides_of(rank, kernel_size, stride, padding)
    dilation, axes = per_axis(dilation, rank), range(-rank, 0)
    by_axis = [window_places(shape[i], window[i], stride[i], padding[i], dilation[i]) for i in axes]
    best, places = maximum_at(x, by_axis)
    if dilation != [1] * rank or x.ndim != rank + 2:
        return best, places
    after = padding
    if ceil_mode:
        ends = [(shape[i] - 1) * stride[i] + window[i] - padding[i] for i in axes]
        after = [max(ends[i] - x.shape[i], 0) for i in axes]
    pairs = [[padding[i], after[i]] for i in axes]
    best = tf.MaxPool(
        x,
        ksize=window,
        strides=stride,
        padding="EXPLICIT",
        explicit_paddings=pairs,
        data_format="NCHW",
    )
    return best, places


@implements("adaptive_max_pool2d adaptive_max_pool3d", ignores="output_size")
def adaptive_max_pooled(x: Tensor, rank: int, shape: Sizes) -> Tensor:
    return maximum_at(x, [adaptive_places(x.shape[i], shape[i]) for i in range(-rank, 0)])


@implements(
    """max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward""",
    ignores="self kernel_size stride padding dilation ceil_mode",
)
def max_pool_gradient(x: Tensor, indices: Tensor, rank: int, shape: Sizes) -> Tensor:
    planes, pixels = math.prod(shape[:-rank]), math.prod(shape[-rank:])
    flat = indices.reshape(planes, -1) + np.arange(planes)[:, None] * pixels
    return np.zeros(planes * pixels, x.dtype).at[flat.ravel()].add(x.ravel()).reshape(shape)


@helper
def average_taps(sizes: Sizes, counts: Sizes, slides: Sizes, counts_padding: bool) -> Sizes:
    """For each axis: its windows' places, which of those are inside, and how many each counts."""
    window, stride, padding = slides
    found = []
    for i in list(range(-len(window), 0)):
        places = window_places(counts[i], window[i], stride[i], padding[i], 1)
        inside = (places >= 0) & (places < sizes[i])
        counted = places < sizes[i] + padding[i] if counts_padding else inside
        found.append((len(sizes) + i, places, inside, np.sum(counted, 1, keepdims=True)))
    return found


@implements("avg_pool2d avg_pool3d")
def average_pooled(
    x: Tensor,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    shape: Sizes,
) -> Tensor:
    slides = slides_of(rank, kernel_size, stride, padding)
    if ceil_mode or divisor_override is not None or x.ndim != rank + 2:
        for axis, places, inside, count in average_taps(x.shape, shape, slides, count_include_pad):
            x = by_taps(x, axis, places, inside if divisor_override else inside / count)
        return x / divisor_override if divisor_override else x
    window, stride, padding = slides
    pairs = [[size, size] for size in padding]
    if count_include_pad:
        x, pairs = tf.Pad(x, paddings=[[0, 0], [0, 0], *pairs]), [[0, 0]] * rank
    return tf.AvgPool(
        x,
        ksize=window,
        strides=stride,
        padding="EXPLICIT",
        explicit_paddings=pairs,
        data_format="NCHW",
    )


@implements("avg_pool2d_backward avg_pool3d_backward", ignores="self ceil_mode")
def average_pool_gradient(
    x: Tensor,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    count_include_pad: bool,
    divisor_override: int | None,
    shape: Sizes,
) -> Tensor:
    slides = slides_of(rank, kernel_size, stride, padding)
    for axis, places, inside, count in average_taps(shape, x.shape, slides, count_include_pad):
        weights = inside if divisor_override else inside / count
        x = back_by_taps(x, axis, places, weights, shape[axis])
    return x / divisor_override if divisor_override else x


@helper
def shares(places: Tensor) -> Tensor:
    return (places >= 0) / np.sum(places >= 0, 1, keepdims=True)


@implements("_adaptive_avg_pool2d _adaptive_avg_pool3d", ignores="output_size")
def adaptive_average_pooled(x: Tensor, rank: int, shape: Sizes) -> Tensor:
    for axis in list(range(x.ndim - rank, x.ndim)):
        places = adaptive_places(x.shape[axis], shape[axis])
        x = by_taps(x, axis, places, shares(places))
    return x


@implements("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward", ignores="self")
def adaptive_average_gradient(x: Tensor, rank: int, shape: Sizes) -> Tensor:
    for axis in list(range(x.ndim - rank, x.ndim)):
        places = adaptive_places(shape[axis], x.shape[axis])
        x = back_by_taps(x, axis, places, shares(places), shape[axis])
    return x
