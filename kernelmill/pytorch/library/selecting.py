"""Ops that count, or whose results have sizes that data decides."""

from kernelmill.pytorch.rules import DType, Tensor, implements, np


@implements("nonzero")
def places_set(x: Tensor) -> Tensor:
    return np.argwhere(x)


@implements("nonzero_static")
def first_places_set(x: Tensor, size: int, fill_value: int) -> Tensor:
    found = np.searchsorted(np.cumsum(x.ravel() != 0), np.arange(1, size + 1))
    places = np.stack(np.unravel_index(np.minimum(found, x.size - 1), x.shape), -1)
    return np.where(found[:, None] < x.size, places, fill_value)


@implements("masked_select")
def picked(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = np.broadcast_arrays(x, mask)
    return x.ravel()[mask.ravel()]


@implements("repeat_interleave.Tensor")
def repeated_places(x: Tensor, output_size: int | None) -> Tensor:
    ends = np.cumsum(x)
    assert np.all(x >= 0), "repeats cannot be negative"
    if output_size is not None:
        assert np.sum(x) == output_size, "output_size is not the sum of the repeats"
    count = np.sum(x) if output_size is None else output_size
    return np.searchsorted(ends, np.arange(count, dtype=np.int64), "right")


@implements("_unique2 _unique", ignores="sorted")
def distinct(x: Tensor, return_inverse: bool, return_counts: bool = False) -> Tensor:
    """Each NaN differs from every other."""
    order = np.argsort(x.ravel(), kind="stable")
    values, runs, counts = runs_of(x.ravel()[order], True, return_counts)
    inverse = np.zeros(x.size, np.int64).at[order].set(runs).reshape(x.shape)
    return values, inverse if return_inverse else np.zeros(0, np.int64), counts


@implements("unique_consecutive")
def runs_of(x: Tensor, return_inverse: bool, return_counts: bool) -> Tensor:
    flat, nothing = x.ravel(), np.zeros(0, np.int64)
    is_first = np.concatenate([np.ones(1, np.bool_), flat[1:] != flat[:-1]])
    runs = np.cumsum(is_first) - 1
    counts = np.searchsorted(runs, runs, "right") - np.arange(x.size)
    return (
        flat[is_first],
        runs.reshape(x.shape) if return_inverse else nothing,
        counts[is_first] if return_counts else nothing,
    )


@implements("bincount")
def counted(x: Tensor, weights: Tensor, minlength: int, dtype: DType) -> Tensor:
    assert np.all(x >= 0), "bincount takes no negative number"
    length = np.maximum(np.max(x, initial=-1).astype(np.int64) + 1, minlength)
    return np.zeros(length, dtype).at[x].add(1 if weights is None else weights.astype(dtype))


@implements("histc")
def counted_in_bins(x: Tensor, bins: int, min: float, max: float) -> Tensor:
    x, low, high = x.ravel(), np.asarray(min, x.dtype), np.asarray(max, x.dtype)
    if min == max and x.size:
        low, high = np.min(x), np.max(x)
    assert np.isfinite(low) & np.isfinite(high), "the range of a histogram must be finite"
    low, high = np.where(low == high, low - 1, low), np.where(low == high, high + 1, high)
    places = np.minimum(((x - low) * bins / (high - low)).astype(np.int64), bins - 1)
    places = np.where((x >= low) & (x <= high), places, bins)
    return np.zeros(bins + 1, np.int64).at[places].add(1)[:bins].astype(x.dtype)
