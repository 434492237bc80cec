"""What the GPU's attention kernels share: the launch, each block's keys, the scores, the stores.

A block has a tile of queries and of the result's columns, and takes the keys that its queries see a
tile at a time. A query's sums are scaled down when a tile raises its peak, so no score is stored.
"""

import functools
import math
from collections.abc import Callable, Sequence

from compiler.backends.nvptx.threads import (
    WARP,
    PtxBody,
    Vectors,
    divisor_scalars,
    extent_scalars,
    index_type,
    size_scalars,
)
from compiler.codegen.accumulators import pairwise
from compiler.codegen.attention import AttentionNest
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig, Schedule
from compiler.codegen.memory import Parts
from compiler.dtypes import INT32, UINT32
from compiler.ir.hlo.tensor import is_zero
from compiler.ir.loops import Fusion
from compiler.ir.machine import convert, maximum, minimum, select
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const

# A block's first key is a multiple of this, so that its copies are aligned however the keys lie.
_ALIGNED_KEYS = 16

Merge = Callable[[Value, Value], Value]


def launch(fusion: Fusion, schedule: Schedule, tile: tuple[int, int], block: int) -> LaunchConfig:
    """The launch of either attention kernel, with a block for each tile of queries and columns."""
    queries, keys, _, columns = fusion.extents[-4:]
    down, across = ceil_div(queries, tile[0]), ceil_div(columns, tile[1])
    dtype = index_type(fusion.reach, keys)
    scalars = size_scalars(dtype, {"queries": queries, "headroom": keys.bit_length()})
    scalars |= divisor_scalars(dtype, {"query_tiles": down, "column_tiles": across})
    batches = fusion.extent(reduced=False) // (queries * columns)
    grid = (batches * down * across, 1, 1)
    return LaunchConfig(schedule, scalars | extent_scalars(fusion, dtype), grid, block)


class OnlineSoftmax:
    """A block's view of an attention nest. `team` adjacent threads share each query's keys."""

    def __init__(self, body: PtxBody, tile: tuple[int, int], team: int) -> None:
        self.body, self.out, self.team = body, body.out, team
        nest = self.nest = AttentionNest(body.nest)
        self.index = body["queries"].dtype
        rest, across = self.out.divide(self.out.special("ctaid.x", self.index), "column_tiles")
        batch, down = self.out.divide(rest, "query_tiles")
        self.batch = body.coordinates(batch, nest.batches)
        # Under a causal mask the last queries take the longest, so they start first.
        self.top, self.left = (body["query_tiles"] - 1 - down) * tile[0], across * tile[1]
        # The weights are halved this often, so that no weighted sum of finite values overflows.
        self.halvings = convert(body["headroom"], nest.dtype)
        self.lane = self.out.special("tid.x", UINT32) % WARP
        start, stop, _ = self._bounds(const(0, UINT32), tile[0], [minimum, maximum, maximum])
        self.start = convert(start & -_ALIGNED_KEYS, self.index)
        self.stop = convert(maximum(stop, 0), self.index)

    def extent(self, loop: int) -> Value:
        return self.body["queries"] if loop == self.nest.query else self.body.extent(loop)

    def _at(self, row: Value) -> dict[int, Value]:
        """The point of a row's query. Rows past the last query repeat it."""
        query = minimum(self.top + convert(row, self.index), self.body["queries"] - 1)
        return {**self.batch, self.nest.query: query}

    def _range(self, row: Value) -> list[Value]:
        point = Vectors(self.body, [self._at(row)], 1, self.index)
        return self.body.instantiate(self.nest.keys, point)

    def _bounds(self, first: Value, rows: int, merges: Sequence[Merge]) -> list[Value]:
        """Each part of a row's range, merged over some rows by the threads of each warp."""
        own = [self._range(first + self.lane % rows + x) for x in range(0, rows, WARP)]
        return [
            self._uniform(self._across(pairwise(each, merge), min(rows, WARP), merge))
            if varies
            else each[0]
            for merge, varies, *each in zip(merges, self.nest.ranges_vary, *own, strict=True)
        ]

    def _uniform(self, value: Value) -> Value:
        """The first thread's value, so the assembler knows that a branch on it splits no warp."""
        return self.out.assembly("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [INT32], [value])[0]

    def open_range(self, first: Value, rows: int) -> tuple[Value, Value]:
        """The keys for which all these rows of the tile may use the open score."""
        start, _, stop = self._bounds(first, rows, [maximum, minimum, minimum])
        return convert(start, self.index), convert(maximum(stop, 0), self.index)

    def _across(self, value: Value, threads: int, merge: Merge) -> Value:
        for bit in range(threads.bit_length() - 1):
            value = merge(value, self.out.shuffle_xor(value, 1 << bit))
        return value

    def across_team(self, value: Value, merge: Merge) -> Value:
        return self._across(value, self.team, merge)

    def scores(
        self, row: Value, first: Value, skips: Sequence[int], products: Parts, is_open: bool
    ) -> list[Value]:
        """A row's scores, from its products with the keys that lie `skips` after the first."""
        out, nest, last = self.out, self.nest, self.extent(self.nest.key) - 1
        keys = [first + skip if is_open else minimum(first + skip, last) for skip in skips]
        point = Vectors(self.body, [self._at(row) | {nest.key: x} for x in keys], 1, self.index)
        formula, known = nest.open_score if is_open else nest.score, out.join(products)
        (score,) = out.compute(self.body.instantiate([formula], point, {nest.product: known}))
        scores = out.pieces(score, Lanes(1, len(skips)))
        if is_open:
            return scores
        start, stop = (x - convert(first, INT32) for x in self._range(row)[:2])
        inside = [
            stop > x if is_zero(nest.keys.start) else (stop > x) & (start <= x) for x in skips
        ]
        return [select(*pair, -math.inf) for pair in zip(inside, scores, strict=True)]

    def store(self, length: int, row: Value, across: Value, results: Parts) -> None:
        """Store `length` adjacent results from a place in the tile, if that is in the result."""
        nest, stores = self.nest, self.body.nest.stores
        query, column = self.top + convert(row, self.index), self.left + convert(across, self.index)
        at = {**self.batch, nest.query: query, nest.column: column}
        point = Vectors(self.body, [at], length, self.index)
        self.out.when(
            (query < self.extent(nest.query)) & (column < self.extent(nest.column)),
            functools.partial(self.body.store, stores, point, point.write, nest.anchors(*results)),
        )
