"""Scans, sorts and scatters, from NumPy's accumulations, Python's sort and plain loops."""

import bisect
import math

import numpy as np

from tests.reference.formats import group_of, widened
from tests.reference.registry import structured
from tests.reference.structured import SUM_EPSILONS, Accumulated


def _accumulate(ufunc, x, first, axis, exclusive, reverse):
    x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        x = np.concatenate([np.full_like(x[:1], first), x[:-1]])
    return np.moveaxis(ufunc.accumulate(x, dtype=x.dtype)[:: -1 if reverse else 1], 0, axis)


@structured("Cumsum", "I F C")
def cumsum(x, axis=0, exclusive=False, reverse=False):
    def running(terms):
        return _accumulate(np.add, terms, 0, axis, exclusive, reverse)

    if group_of(x.dtype) == "I":
        return running(x)
    return Accumulated(x.dtype, running(widened(x)), 2 * SUM_EPSILONS * running(abs(widened(x))))


@structured("Cumprod", "I F C")
def cumprod(x, axis=0, exclusive=False, reverse=False):
    if group_of(x.dtype) == "I":
        return _accumulate(np.multiply, x, 1, axis, exclusive, reverse)
    wide = widened(x).astype(np.clongdouble if group_of(x.dtype) == "C" else np.longdouble)
    value = _accumulate(np.multiply, wide, 1, axis, exclusive, reverse)
    factors = _accumulate(np.add, np.ones(x.shape), 0, axis, exclusive, reverse)
    return Accumulated(
        x.dtype, value, (2 if group_of(x.dtype) == "C" else 1) * factors * abs(value)
    )


def _limits(dtype):
    if group_of(dtype) == "I":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if group_of(dtype) == "B" else (-np.inf, np.inf)


@structured("Cummax", "B I F")
def cummax(x, axis=0, exclusive=False, reverse=False):
    return _accumulate(np.maximum, x, _limits(x.dtype)[0], axis, exclusive, reverse)


@structured("Cummin", "B I F")
def cummin(x, axis=0, exclusive=False, reverse=False):
    return _accumulate(np.minimum, x, _limits(x.dtype)[1], axis, exclusive, reverse)


def _numbers(x):
    return (x.astype(np.float64) if group_of(x.dtype) == "F" else x).tolist()


def _rank(number, sign=1):
    """NaN comes last, in either direction."""
    return (1, 0) if number != number else (0, sign * number)


def _order(x, axis, key, reverse=False):
    rows = np.moveaxis(x, axis, -1)
    order = np.empty(rows.shape, np.int64)
    for at in np.ndindex(rows.shape[:-1]):
        keys = list(map(key, _numbers(rows[at])))
        order[at] = sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)
    return np.moveaxis(order, -1, axis)


@structured("ArgSort", "B I F")
def arg_sort(x, axis=-1, descending=False):
    return _order(x, axis, lambda number: _rank(number, -1 if descending else 1))


@structured("Sort", "B I F")
def sort(x, axis=-1, descending=False):
    sign = -1 if descending else 1
    order = _order(x, axis, lambda number: (_rank(number, sign), sign * math.copysign(1, number)))
    return np.take_along_axis(x, order, axis)


@structured("TopKV2", "B I F")
def top_k(x, k=1):
    order = _order(x, -1, _rank, reverse=True)[..., :k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


@structured("SearchSorted", "B I F")
def search_sorted(sequence, values, side="left"):
    find = bisect.bisect_left if side == "left" else bisect.bisect_right
    ranks = list(map(_rank, _numbers(sequence)))
    found = [find(ranks, _rank(number)) for number in _numbers(values.ravel())]
    return np.array(found, np.int64).reshape(values.shape)


def _scatter(meet):
    def compute(tensor, indices, updates, mode="error"):
        result, depth = tensor.copy(), indices.shape[-1]
        updates = np.broadcast_to(updates, (*indices.shape[:-1], *tensor.shape[depth:]))
        for at in np.ndindex(indices.shape[:-1]):
            position = tuple(indices[at].tolist())
            if mode == "error" or all(
                0 <= i < n for i, n in zip(position, tensor.shape, strict=False)
            ):
                result[position] = meet(result[position], updates[at])
        return result

    return compute


_add = _scatter(np.add)
structured("TensorScatterUpdate", "B I F C")(_scatter(lambda _, update: update))
structured("TensorScatterAdd", "B I F C")(_add)
structured("TensorScatterMin", "B I F")(_scatter(np.minimum))
structured("TensorScatterMax", "B I F")(_scatter(np.maximum))


@structured("TensorScatterMul", "B I F C")
def scatter_mul(tensor, indices, updates, mode="error"):
    """NumPy leaves the rounding within a complex product to the processor."""
    if group_of(tensor.dtype) != "C":
        return _scatter(np.multiply)(tensor, indices, updates, mode)
    value = _scatter(np.multiply)(widened(tensor), indices, widened(updates), mode)
    factors = _add(np.zeros(tensor.shape), indices, np.ones(()), mode)
    return Accumulated(tensor.dtype, value, 2 * factors * abs(value))


@structured("UnsortedSegmentSum", "I F C")
def segment_sum(data, segment_ids, num_segments):
    zeros = np.zeros((num_segments, *data.shape[segment_ids.ndim :]), data.dtype)
    return _add(zeros, segment_ids[..., None], data, "drop")
