"""Sorts, order statistics and searches. To PyTorch a NaN is the largest value."""

from kernelmill.pytorch.library.axes import key_on, positions_along
from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np, tf


@implements("sort", ignores="stable")
def in_order(x: Tensor, dim: int, descending: bool) -> Tensor:
    keys = x if x.dtype == np.bool_ else np.where(x == 0, 0, x)  # The two zeros are equal.
    if descending:
        order = x.shape[dim] - 1 - np.flip(tf.ArgSort(np.flip(keys, dim), axis=dim), dim)
    else:
        order = tf.ArgSort(keys, axis=dim)
    return tf.TakeAlongAxis(x, order, axis=dim, mode="clip"), order


@implements("topk", ignores="sorted")
def extremes(x: Tensor, k: int, dim: int, largest: bool) -> Tensor:
    if largest:
        return tuple([np.moveaxis(y, -1, dim) for y in tf.TopKV2(np.moveaxis(x, dim, -1), k=k)])
    return tuple([y[key_on(y, dim, slice(k))] for y in in_order(x, dim, False)])


@helper
def at_rank(ordered: Tensor, dim: int, rank: Tensor, shape: Sizes) -> Tensor:
    """Each row's value of that rank and its place, from what `in_order` gave."""
    return tuple([tf.TakeAlongAxis(x, rank, axis=dim, mode="clip").reshape(shape) for x in ordered])


@implements("kthvalue", ignores="keepdim")
def kth_smallest(x: Tensor, k: int, dim: int, shape: Sizes) -> Tensor:
    return at_rank(in_order(x, dim, False), dim, np.full([1] * x.ndim, k - 1), shape)


@implements("median.dim", ignores="keepdim")
def lower_median(x: Tensor, dim: int, shape: Sizes) -> Tensor:
    """It is the first NaN, if there is one."""
    numbers = np.sum(x == x, dim, keepdims=True)
    rank = np.where(numbers < x.shape[dim], numbers, (numbers - 1) // 2)
    return at_rank(in_order(x, dim, False), dim, rank, shape)


@implements("nanmedian.dim", ignores="keepdim")
def median_of_numbers(x: Tensor, dim: int, shape: Sizes) -> Tensor:
    rank = (np.sum(x == x, dim, keepdims=True) - 1) // 2
    return at_rank(in_order(x, dim, False), dim, rank, shape)


@implements("median.default")
def lower_median_of_all(x: Tensor) -> Tensor:
    return lower_median(x.ravel(), 0, ())[0]


@implements("nanmedian.default")
def median_of_all_numbers(x: Tensor) -> Tensor:
    return median_of_numbers(x.ravel(), 0, ())[0]


@implements("mode", ignores="keepdim")
def most_frequent(x: Tensor, dim: int, shape: Sizes) -> Tensor:
    """The smallest such value, at its last place."""
    values, order = in_order(x, dim, False)
    places = positions_along(x, dim)
    starts = tf.Cummax(np.where(values != np.roll(values, 1, dim), places, 0), axis=dim)
    return at_rank((values, order), dim, np.argmax(places - starts, dim, keepdims=True), shape)


@implements("searchsorted", "common", ignores="out_int32")
def places_among(x: Tensor, self: Tensor, right: bool, side: str | None, sorter: Tensor) -> Tensor:
    """A binary search of each row."""
    x = x if sorter is None else np.take_along_axis(x, sorter, -1)
    values = np.asarray(self, x.dtype)
    rows = values.ravel() if x.ndim == 1 else values
    low, high = np.zeros(rows.shape, np.int64), np.full(rows.shape, x.shape[-1], np.int64)
    width = x.shape[-1]
    while width > 0:
        middle = (low + high) >> 1
        found = tf.TakeAlongAxis(x, middle, axis=-1, mode="clip")
        is_before = found > rows if right or side == "right" else found >= rows
        low = np.where((low < high) & ~is_before, middle + 1, low)
        high = np.where(is_before, middle, high)
        width //= 2
    return low.reshape(values.shape)


@implements("bucketize", "common", ignores="out_int32")
def buckets(x: Tensor, boundaries: Tensor, right: bool) -> Tensor:
    return places_among(boundaries, x, right, None, None)
