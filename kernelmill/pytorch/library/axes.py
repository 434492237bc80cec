"""Helpers for the functions that work along a tensor's axes."""

from kernelmill.pytorch.rules import Sizes, Tensor, helper, np, tf


@helper
def with_item(items: Sizes, at: int, item: object) -> Sizes:
    changed = list(items)
    changed[at] = item
    return changed


@helper
def on_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return vector.reshape(with_item([1] * rank, axis, vector.size))


@helper
def positions_along(x: Tensor, axis: int) -> Tensor:
    return on_axis(np.arange(x.shape[axis], dtype=np.int64), axis, x.ndim)


@helper
def key_on(x: Tensor, axis: int, entry: object) -> object:
    """The key that indexes one axis of `x`."""
    return tuple([slice(None)] * (axis % x.ndim) + [entry])


@helper
def per_axis(numbers: Sizes, rank: int) -> Sizes:
    """ATen takes one number in place of a list of equal ones."""
    return list(numbers) * rank if len(numbers) == 1 else list(numbers)


@helper
def corner(x: Tensor, sizes: Sizes) -> Tensor:
    """The start of each of its first axes. A size of None keeps the whole axis."""
    return tf.StridedSlice(x, begin=[0] * len(sizes), end=sizes)
