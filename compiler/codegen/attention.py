"""What all the attention kernels share: the parts of their nest, and the steps of the softmax.

The softmax is online: it takes the keys a block at a time. A query's peak is its largest score so
far, a key's weight is the exponential of its score less that peak, and the total is the sum of the
weights. The open score is the score's formula for the keys that no mask hides.
"""

from compiler.ir.hlo.attention import PARTIAL_RESULTS, KeyRange
from compiler.ir.loops import Nest, loops_under
from compiler.ir.machine import is_nan, select
from compiler.ir.value import Value, const
from compiler.math.exp import exp_weight


class AttentionNest:
    """The parts of a nest whose loops are the batches, queries, keys, depth and columns."""

    def __init__(self, nest: Nest) -> None:
        *self.batches, self.query, self.key, self.depth, self.column = range(nest.rank)
        self._results, (self.product,) = nest.find("attention"), nest.find("dot")
        self.score, self.open_score, self.v, *bounds = self._results[0].args
        (self.q, self.k), self.keys = self.product.args, KeyRange(*bounds)
        role, self.zeroes_nan, self.is_masked = self._results[0].attr.of
        self.is_partial = role in PARTIAL_RESULTS
        self.ranges_vary = [loops_under([x], nest.rank)[self.query] for x in self.keys]
        self.dtype = self.product.dtype
        # From -inf, a first block of keys that is wholly masked would give NaN.
        self.lowest = const(-self.dtype.largest, self.dtype)

    def usable(self, weight: Value) -> Value:
        """The weight, or 0 for a NaN if the program makes a wholly masked row 0."""
        return select(is_nan(weight), 0, weight) if self.zeroes_nan else weight

    def rescale(self, peak: Value, new_peak: Value) -> Value:
        """What a row's earlier sums are multiplied by when its peak rises."""
        return self.usable(exp_weight(peak - new_peak, const(0, self.dtype)))

    def factor(self, total: Value) -> Value:
        """What a row's sums are multiplied by at the end, given the sum of its weights."""
        if self.is_partial:
            return const(1, self.dtype)
        return select(total > 0, 1 / total, 0) if self.zeroes_nan else 1 / total

    def anchors(self, *results: Value) -> dict[Value, Value]:
        """The value of each `attention` node of the nest.

        `results` are the sums times their factor, and then the peak and the total if the keys are
        split.
        """
        given = dict(zip(PARTIAL_RESULTS, results, strict=False))
        return {x: given.get(x.attr.of[0], results[0]) for x in self._results}


def higher(peak: Value, score: Value) -> Value:
    """The higher of a peak and a score. A NaN is ignored, and reaches the total by its weight."""
    return select(score > peak, score, peak)
