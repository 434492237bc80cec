"""Ops that read or write by index."""

from kernelmill.pytorch.library.axes import corner, positions_along, with_item
from kernelmill.pytorch.library.elementwise import is_whole
from kernelmill.pytorch.library.making import all_equal
from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np, tf


@helper
def from_start(index: Tensor, size: int) -> Tensor:
    """Most of PyTorch's ops refuse a negative index, so it is moved out of range."""
    return np.where(index < 0, size, index)


@helper
def as_key(indices: list[Tensor]) -> object:
    """To PyTorch an index of bytes is a mask."""
    return tuple(
        [slice(None) if x is None else x != 0 if x.dtype == np.uint8 else x for x in indices]
    )


@implements("embedding", ignores="padding_idx scale_grad_by_freq sparse")
def looked_up(x: Tensor, indices: Tensor) -> Tensor:
    return tf.GatherV2(x, from_start(indices, x.shape[0]))


@implements("index_select")
def rows_at(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return tf.GatherV2(x, from_start(index.ravel(), x.shape[dim]), axis=dim)


@implements("gather", ignores="sparse_grad")
def gathered(x: Tensor, dim: int, index: Tensor) -> Tensor:
    within = corner(x, with_item(index.shape, dim, None))
    return tf.TakeAlongAxis(within, from_start(index, x.shape[dim]), axis=dim)


@implements("index.Tensor")
def indexed(x: Tensor, indices: list[Tensor]) -> Tensor:
    return x[as_key(indices)]


@helper
def are_apart(x: Tensor, indices: list[Tensor]) -> bool:
    """Whether each of the last axes has a vector of places of its own, as in a resize."""
    given = [index for index in indices if index is not None]
    first = x.ndim - len(given)
    found = len(indices) == x.ndim and not [1 for index in indices[first:] if index is None]
    for at, index in list(enumerate(given)):
        alone = [index.size] + [1] * (len(given) - at - 1)
        found = found and list(index.shape) == alone and index.dtype in (np.int32, np.int64)
    return found


@helper
def summed_apart(x: Tensor, given: list[Tensor], values: Tensor) -> Tensor:
    """An axis at a time, so that each update is a whole slab and not one element."""
    first = x.ndim - len(given)
    shape = [*x.shape[:first], *[index.size for index in given]]
    values = np.broadcast_to(values.astype(x.dtype), shape)
    for axis, index in list(enumerate(given, first)):
        rows = np.moveaxis(values, axis, 0)
        empty = np.zeros([x.shape[axis], *rows.shape[1:]], x.dtype)
        values = np.moveaxis(tf.TensorScatterAdd(empty, index.reshape(-1, 1), rows), 0, axis)
    return x + values


@implements("_unsafe_index.Tensor")
def indexed_unchecked(x: Tensor, indices: list[Tensor]) -> Tensor:
    """Gathers along one axis at a time keep an image's layout."""
    if not are_apart(x, indices):
        return indexed(x, indices)
    given = [index for index in indices if index is not None]
    first = x.ndim - len(given)
    for at, index in list(enumerate(given)):
        wrapped = np.where(index < 0, index + x.shape[first + at], index).ravel()
        x = tf.GatherV2(x, wrapped, axis=first + at, mode="clip")
    return x


@implements("index_put _unsafe_index_put")
def with_indexed(x: Tensor, indices: list[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    if accumulate and indices[0] is None and are_apart(x, indices):
        return summed_apart(x, [index for index in indices if index is not None], values)
    place = x.at[as_key(indices)]
    return place.add(values.astype(x.dtype)) if accumulate else place.set(values.astype(x.dtype))


@implements("put")
def with_flat(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return with_indexed(x.ravel(), [index.ravel()], source.ravel(), accumulate).reshape(x.shape)


@helper
def combined(x: Tensor, places: Tensor, updates: Tensor, how: str | None) -> Tensor:
    if how is None:
        return tf.TensorScatterUpdate(x, places, updates)
    if how in ("prod", "multiply"):
        return tf.TensorScatterMul(x, places, updates)
    if how == "amax":
        return tf.TensorScatterMax(x, places, updates)
    if how == "amin":
        return tf.TensorScatterMin(x, places, updates)
    return tf.TensorScatterAdd(x, places, updates)


@helper
def reduced_into(
    x: Tensor, places: Tensor, updates: Tensor, how: str | None, include_self: bool
) -> Tensor:
    if not include_self:
        # Any of an element's updates can start an extreme.
        start = updates if how in ("amax", "amin") else all_equal(how == "prod", (), x.dtype)
        x = combined(x, places, start, None)
    total = combined(x, places, updates, how)
    if how != "mean":
        return total
    counts = np.full(x.shape, int(include_self), np.int32)
    counts = np.maximum(combined(counts, places, np.int32(1), "sum"), 1).astype(x.dtype)
    return total // counts if is_whole(x.dtype) else total / counts


@implements("scatter scatter_reduce")
def scattered(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor = None,
    value: Tensor = None,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if index.size == 0:
        return x
    updates = all_equal(value, (), x.dtype) if src is None else corner(src, index.shape)
    columns = [np.broadcast_to(positions_along(index, at), index.shape) for at in range(x.ndim)]
    columns[dim] = from_start(index, x.shape[dim]).astype(np.int64)
    return reduced_into(x, np.stack(columns, -1), updates, reduce, include_self)


@implements("scatter_add")
def scattered_sum(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scattered(x, dim, index, src, None, "sum")


@implements("index_reduce")
def reduced_rows(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    places = from_start(index, x.shape[dim]).reshape(index.size, 1)
    rows, updates = np.moveaxis(x, dim, 0), np.moveaxis(source, dim, 0)
    return np.moveaxis(reduced_into(rows, places, updates, reduce, include_self), 0, dim)


@implements("masked_scatter")
def filled_in_order(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = np.broadcast_arrays(x, mask)
    assert np.sum(mask) <= source.size, "the source has fewer elements than the mask picks"
    if source.size == 0:
        return x
    places = np.cumsum(mask.ravel()).reshape(mask.shape) - 1
    return np.where(mask, tf.GatherV2(source.ravel(), places, mode="clip"), x)


@implements("masked_scatter_backward", ignores="sizes")
def picked_in_order(x: Tensor, mask: Tensor, shape: Sizes) -> Tensor:
    flat = np.broadcast_to(mask, x.shape).ravel()
    empty = np.zeros(shape, x.dtype).ravel()
    places = np.where(flat, np.cumsum(flat) - 1, -1)[:, None]
    return tf.TensorScatterUpdate(empty, places, x.ravel(), mode="drop").reshape(shape)


@implements(
    "_embedding_bag _embedding_bag_forward_only",
    ignores="scale_grad_by_freq sparse include_last_offset",
)
def bags(
    x: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor,
    padding_idx: int,
    shape: Sizes,
) -> Tensor:
    """The modes are the sum, the mean and the maximum. Only a gradient needs the other results."""
    ends = np.concatenate([offsets[1:], np.full(1, indices.size, offsets.dtype)])
    totals, counts = np.zeros(shape, x.dtype), np.zeros(shape[0], np.int32)
    places = from_start(indices, x.shape[0])
    for bag in range(shape[0] if indices.size else 0):
        for at in range(offsets[bag], ends[bag]):
            if indices[at] != padding_idx or padding_idx < 0:
                row = x[places[at]]
                row = row if per_sample_weights is None else row * per_sample_weights[at]
                if mode == 2:
                    totals[bag] = row if counts[bag] == 0 else np.maximum(totals[bag], row)
                else:
                    totals[bag] += row
                counts[bag] += 1
    divisors = np.maximum(counts, 1).astype(x.dtype)[:, None]
    return totals / divisors if mode == 1 else totals, None, None, None


@helper
def by_taps(x: Tensor, axis: int, places: Tensor, weights: Tensor) -> Tensor:
    """Along an axis, result i sums `weights[i] * x[places[i]]`. A weight of 0 skips its tap."""
    taps = tf.GatherV2(x, places, axis=axis, mode="clip")
    factors = weights.astype(x.dtype).reshape([*weights.shape] + [1] * (x.ndim - axis - 1))
    return np.sum(tf.MulNoNan(taps, factors), axis + 1)


@helper
def back_by_taps(grad: Tensor, axis: int, places: Tensor, weights: Tensor, size: int) -> Tensor:
    """The gradient of `by_taps` with respect to an `x` of that size."""
    rows = np.moveaxis(grad, axis, 0)
    factors = weights.astype(grad.dtype).reshape([*weights.shape] + [1] * (grad.ndim - 1))
    empty = np.zeros([size, *rows.shape[1:]], grad.dtype)
    updates = tf.MulNoNan(rows[:, None], factors)
    return np.moveaxis(tf.TensorScatterAdd(empty, places[..., None], updates, mode="drop"), 0, axis)


@implements(
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
    ignores="self",
)
def edges_summed(x: Tensor, padding: Sizes, shape: Sizes) -> Tensor:
    for axis, before in [(x.ndim - 1 - at, padding[2 * at]) for at in range(len(padding) // 2)]:
        places = np.clip(np.arange(x.shape[axis]) - before, 0, shape[axis] - 1)[:, None]
        x = back_by_taps(x, axis, places, np.ones(places.shape), shape[axis])
    return x
