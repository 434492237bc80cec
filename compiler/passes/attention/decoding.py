"""Attention with few queries, whose time is that of reading its keys and values once.

Heads that share keys and values become the queries of one head, so that those are read once for all
of them. If that leaves too few tasks, the keys are split, as in flash decoding:

    attention(q, k, v)    ->    sums, peaks, totals = attention over each range of the keys
                                w = exp(peaks - max(peaks))
                                sum(w * sums) / sum(w * totals)
"""

import math

from compiler.dtypes import INT32
from compiler.ir.hlo.attention import PARTIAL_RESULTS, Attention, KeyRange
from compiler.ir.hlo.flow import results_of
from compiler.ir.hlo.movement import iota, stored
from compiler.ir.hlo.tensor import count, reduce, reshape
from compiler.ir.index import Digits
from compiler.ir.machine import is_nan, select
from compiler.ir.sizes import (
    ceil_div,
    hint_of,
    largest,
    smallest,
    surely_at_most,
    surely_equal,
    surely_multiple,
)
from compiler.ir.value import Value, broadcast
from compiler.math.exp import exp
from compiler.passes.attention.dependence import Dependence, is_moved, without_repeats

_SHORTEST_SPLIT = 128


def with_groups_as_queries(attention: Attention) -> Attention:
    """Heads of one query that share their keys and values become the queries of one head."""
    *batch, queries, keys = attention.scores
    if not surely_equal(queries, 1):
        return attention
    fewer, more = sorted(map(_repeats, (attention.k, attention.v)), key=hint_of)
    if fewer == 1 or not surely_multiple(more, fewer):
        return attention
    heads = math.prod(batch) // fewer

    def shared(x: Value) -> Value:
        first = without_repeats(
            x, [(heads, True), (fewer, False), (keys, True), (x.shape[-1], True)]
        )
        return reshape(first, (heads, *x.shape[-2:]))

    return Attention(
        reshape(attention.q, (heads, fewer, attention.q.shape[-1])),
        shared(attention.k),
        shared(attention.v),
        KeyRange._make(reshape(x, (heads, fewer)) for x in attention.keys),
        tuple(reshape(x, (heads, fewer, keys)) for x in attention.extras),
        attention.scoring,
    )


def _repeats(x: Value) -> int:
    """How many times in a row each matrix of a batch comes."""
    size, varies = [(1, True), *Dependence.of([x], is_moved).batches(x.size)][-1]
    return 1 if varies else size


def are_few(queries: int, keys: int, most: int) -> bool:
    """Whether there are at most `most` queries, and more keys than queries.

    A short sequence that attends to itself is left out, so that it shares the kernels of longer
    ones.
    """
    return not surely_at_most(keys, queries) and surely_at_most(queries, most)


def splits_for(tiles: int, enough: int, keys: int) -> int:
    """Into how many ranges the keys are cut, so that these tiles of queries become `enough`."""
    if surely_at_most(keys, 2 * _SHORTEST_SPLIT) or surely_at_most(enough, tiles):
        return 1
    return largest(2, smallest(ceil_div(keys, _SHORTEST_SPLIT), ceil_div(enough, tiles)))


def is_row_major(x: Value) -> bool:
    """Whether the elements of each row are neighbours in memory."""
    terms = [term for _, at in Dependence.of([x], is_moved).sources for term in at.flat.terms]
    return any(
        isinstance(digits, Digits) and digits.low == 1 and surely_equal(stride, 1)
        for digits, stride in terms
    )


def split_keys(attention: Attention, splits: int) -> Value:
    """Attention over each of `splits` ranges of every row's keys, and then their weighted mean.

    The splits are the last axis of the batches, so that tasks follow each other in memory.
    """
    axis = len(attention.scores) - 2

    def repeated(x: Value) -> Value:
        batch, rest = x.shape[:axis], x.shape[axis:]
        return broadcast(reshape(x, (*batch, 1, *rest)), (*batch, splits, *rest))

    scores = (*attention.scores[:axis], splits, *attention.scores[axis:])
    place = (broadcast(x, scores) for x in (iota(scores, axis, INT32), count(splits, INT32)))
    partial = Attention(
        repeated(attention.q),
        repeated(attention.k),
        repeated(attention.v),
        KeyRange._make(map(repeated, attention.keys)),
        (*map(repeated, attention.extras), *place),
        attention.scoring._replace(is_partial=True),
    ).node
    sums, peaks, totals = map(stored, results_of(partial, [partial] * len(PARTIAL_RESULTS)))
    shrink, zeroes_nan = (
        exp(peaks - repeated(reduce(peaks, "max", (axis,)))),
        attention.scoring.zeroes_nan,
    )
    total = reduce(totals * shrink, "add", (axis,))
    if not zeroes_nan:
        return reduce(sums * shrink, "add", (axis,)) / total
    result = reduce(sums * select(is_nan(shrink), 0, shrink), "add", (axis,))
    return select(total > 0, result / total, result * 0)
