"""What both of the GPU's attention kernels share: the launch, the scores, and the online softmax.

A block has a tile of queries and of the result's columns, and takes the keys a tile at a time. Each
query's sums are scaled down whenever a tile raises its maximum, so no score is ever stored.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends.nvptx.threads import (
    PtxBody,
    Vectors,
    divisors,
    index_type,
    inner_extents,
    sizes,
)
from compiler.codegen.accumulators import pairwise
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig, Schedule
from compiler.codegen.memory import Parts
from compiler.ir.loops import Fusion
from compiler.ir.machine import convert, is_nan, maximum, minimum, select
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const
from compiler.math.exp import exp_weight


def launch(fusion: Fusion, schedule: Schedule, tile: tuple[int, int], block: int) -> LaunchConfig:
    queries, keys, _, columns = fusion.extents[-4:]
    down, across = ceil_div(queries, tile[0]), ceil_div(columns, tile[1])
    dtype = index_type(fusion.reach, keys)
    scalars = sizes(dtype, {"queries": queries, "headroom": keys.bit_length()})
    scalars |= divisors(dtype, {"query_tiles": down, "column_tiles": across})
    batches = fusion.extent(reduced=False) // (queries * columns)
    grid = (batches * down * across, 1, 1)
    return LaunchConfig(schedule, scalars | inner_extents(fusion, dtype), grid, block)


class Weighed(NamedTuple):
    """One query's step over a tile of keys."""

    peak: Value
    # What its earlier sums must be multiplied by.
    shrink: Value
    weights: list[Value]
    # Of this thread's own weights.
    total: Value


class OnlineSoftmax:
    """A block's view of an attention nest. `team` adjacent threads share each query's keys."""

    def __init__(self, body: PtxBody, tile: tuple[int, int], team: int) -> None:
        self.body, self.out, self.team = body, body.out, team
        *batches, self.query, self.key, self.depth, self.column = range(body.nest.rank)
        (self.result,), (self.product,) = body.nest.find("attention"), body.nest.find("dot")
        self.operands = (*self.product.args, self.result.args[1])
        self.dtype, self.index = self.result.dtype, body["queries"].dtype
        rest, across = self.out.divide(self.out.special("ctaid.x", self.index), "column_tiles")
        batch, down = self.out.divide(rest, "query_tiles")
        self.batch = body.coordinates(batch, batches)
        self.top, self.left = down * tile[0], across * tile[1]
        # From -inf, a first tile that is wholly masked would give NaN.
        self.lowest = const(-self.dtype.largest, self.dtype)
        # The weights are halved this often, so that no weighted sum of finite values overflows.
        self.halvings = convert(body["headroom"], self.dtype)

    def extent(self, loop: int) -> Value:
        return self.body["queries"] if loop == self.query else self.body.extent(loop)

    def weigh(self, row: Value, keys: Sequence[Value], products: Parts, peak: Value) -> Weighed:
        """For a row of the tile, from its products with this thread's keys."""
        out, count = self.out, self.extent(self.key)
        query = minimum(self.top + convert(row, self.index), self.extent(self.query) - 1)
        points = [{**self.batch, self.query: query, self.key: minimum(x, count - 1)} for x in keys]
        point, known = Vectors(self.body, points, 1, self.index), {self.product: out.join(products)}
        (score,) = out.compute(self.body.instantiate(self.result.args[:1], point, known))
        scores = [
            select(key < count, x, -float("inf"))
            for key, x in zip(keys, out.pieces(score, Lanes(1, len(keys))), strict=True)
        ]
        top = pairwise([peak, *scores], maximum)
        for partner in self._partners:
            top = maximum(top, out.exchange(top, partner))
        weights, lanes = self.weights(out.join(scores) - top), Lanes(1, len(keys))
        shrink = self._usable(exp_weight(peak - top, const(0, self.dtype)))
        total = pairwise(out.pieces(weights, lanes), Value.__add__)
        return Weighed(top, shrink, out.pieces(self._usable(weights), lanes), total)

    def weights(self, below_peak: Value) -> Value:
        return exp_weight(below_peak, self.halvings)

    def _usable(self, weight: Value) -> Value:
        return select(is_nan(weight), 0, weight) if self.result.attr.of else weight

    @property
    def _partners(self) -> list[int]:
        return [1 << bit for bit in range(self.team.bit_length() - 1)]

    def factor(self, total: Value) -> Value:
        """What a query's sums are multiplied by at the end, from each member's sum of weights."""
        for partner in self._partners:
            total += self.out.exchange(total, partner)
        return select(total > 0, 1 / total, 0) if self.result.attr.of else 1 / total

    def store(self, length: int, row: Value, across: Value, results: Parts) -> None:
        """Adjacent results from a place in the tile on, if that is inside."""
        query, column = self.top + convert(row, self.index), self.left + convert(across, self.index)
        at = {**self.batch, self.query: query, self.column: column}
        point, stores = Vectors(self.body, [at], length, self.index), self.body.nest.stores
        self.out.when(
            (query < self.extent(self.query)) & (column < self.extent(self.column)),
            functools.partial(
                self.body.store, stores, point, point.write, {self.result: results[0]}
            ),
        )
