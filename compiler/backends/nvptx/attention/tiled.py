"""Attention in ordinary arithmetic, for the operands that tensor cores do not take.

Eight threads share each group of queries. Each takes every eighth key of a tile, and hands its
weights to the others through shared memory. Then each sums its own runs of the columns.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.nvptx.attention.online_softmax import OnlineSoftmax
from compiler.backends.nvptx.threads import PtxBody, Vectors, split_vectors
from compiler.codegen.accumulators import compensate, pairwise
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.memory import read, write
from compiler.codegen.pointer import Pointer
from compiler.ir.loops import accesses_under
from compiler.ir.machine import fma, maximum, minimum, select
from compiler.ir.value import Value, const
from compiler.math.exp import exp_weight
from compiler.plan import ALIGNMENT

TEAM = 8
# A tile has this many queries, and this many keys.
SIDE = 32


class TiledAttention(NamedTuple):
    # The queries that each thread has a share of.
    rows: int
    # The steps of the depth that are in shared memory at once.
    slab: int
    is_one_slab: bool
    columns: int

    def emit(self, body: PtxBody) -> None:
        _Block(body, self).emit()


class _Matrix(NamedTuple):
    """32 rows in shared memory. Each is padded by one run, which spreads them over the banks."""

    memory: Pointer
    width: int
    pitch: int


class _Block:
    def __init__(self, body: PtxBody, schedule: TiledAttention) -> None:
        self.body, self.out, self.schedule = body, body.out, schedule
        self.softmax = OnlineSoftmax(body, (SIDE, schedule.columns), TEAM)
        self.nest = self.softmax.nest
        dtype, groups = self.nest.dtype, SIDE // schedule.rows
        self.run, self.threads = ALIGNMENT // dtype.itemsize, groups * TEAM
        widths = {"q": schedule.slab, "k": schedule.slab, "v": schedule.columns, "weights": SIDE}
        self.q, self.k, self.v, self.weights = (
            _Matrix(self.out.shared(name, dtype, SIDE * (x + self.run)), x, x + self.run)
            for name, x in widths.items()
        )
        self.thread = self.out.special("tid.x", self.softmax.index)
        self.member = self.thread % TEAM
        self.rows = [self.thread / TEAM + skip for skip in range(0, SIDE, groups)]
        self.keys = [self.member + skip for skip in range(0, SIDE, TEAM)]
        self.skips = range(0, schedule.columns, TEAM * self.run)
        self.share = Lanes(1, schedule.columns // TEAM)
        self.start, self.zero = const(0, self.softmax.index), const(0, dtype)

    def emit(self) -> None:
        out, softmax, rows = self.out, self.softmax, self.schedule.rows
        if self.schedule.is_one_slab:
            self._fetch_queries(self.start)()
        # For each row: its peak, and then its sums and its sum of weights, with what each has lost.
        own = [self.nest.lowest, *[self.zero] * 2 * (self.share.copies + 1)]
        span = softmax.start, softmax.stop, SIDE
        final = out.loop(*span, self._attend, own * rows, UNIFORM, compact=True)
        out.barrier()
        for row, (peak, totals, lost) in zip(self.rows, self._by_row(final), strict=True):
            *sums, total = out.pieces(totals + lost, Lanes(1, self.share.copies + 1))
            total = softmax.across_team(total, operator.add)
            results = [out.join(sums) * self.nest.factor(total)]
            runs = split_vectors(out, results, len(self.skips), self.run)
            for skip, run in zip(self.skips, runs, strict=True):
                place = row * self.v.pitch + self.member * self.run + skip
                write(out, self.v.memory, place, run, Lanes(1, self.run))
            for at, value in enumerate((peak, total) if self.nest.is_partial else ()):
                place = row * self.weights.pitch + self.member * 2 + at
                write(out, self.weights.memory, place, [value])
        out.barrier()

        def store(place: Value) -> None:
            row, column = place / self.v.width, place % self.v.width
            results = [*read(out, self.v.memory, row * self.v.pitch + column)]
            for at in (0, 1) if self.nest.is_partial else ():
                results += read(out, self.weights.memory, row * self.weights.pitch + at)
            softmax.store(1, row, column, results)

        out.loop(self.thread, SIDE * self.v.width, self.threads, store, compact=True)

    def _by_row(self, state: State) -> list[tuple[Value, Value, Value]]:
        count, join = self.share.copies + 1, self.out.join
        rows = [state[at : at + 2 * count + 1] for at in range(0, len(state), 2 * count + 1)]
        return [(x[0], join(x[1 : count + 1]), join(x[count + 1 :])) for x in rows]

    def _fetch(
        self, operand: Value, matrix: _Matrix, loops: tuple[int, int], corner: tuple[Value, Value]
    ) -> Callable[[], None]:
        """Load a tile, with zeros past its ends. Call the result to write it to shared memory."""
        softmax, elements = self.softmax, []
        is_transposed = any(
            x.step(loops[1]) != 1 == x.step(loops[0]) for x in accesses_under([operand])
        )
        length = SIDE if is_transposed else matrix.width
        for first in range(0, SIDE * matrix.width, self.threads):
            outer = self.thread / length + first // length
            inner = self.thread % length + first % length
            row, column = (inner, outer) if is_transposed else (outer, inner)
            wanted = dict(zip(loops, (corner[0] + row, corner[1] + column), strict=True))
            at = {loop: minimum(x, softmax.extent(loop) - 1) for loop, x in wanted.items()}
            point = Vectors(self.body, [softmax.batch | at], 1, softmax.index)
            inside = [x < softmax.extent(loop) for loop, x in wanted.items()]
            value = select(inside[0] & inside[1], self.body.instantiate([operand], point)[0], 0)
            elements.append((row * matrix.pitch + column, value))

        def finish() -> None:
            for place, value in elements:
                write(self.out, matrix.memory, place, [value])

        return finish

    def _fetch_queries(self, step: Value) -> Callable[[], None]:
        loops = self.nest.query, self.nest.depth
        return self._fetch(self.nest.q, self.q, loops, (self.softmax.top, step))

    def _run_at(self, matrix: _Matrix, row: Value, column: Value) -> Value:
        return read(self.out, matrix.memory, row * matrix.pitch + column, Lanes(1, self.run))[0]

    def _attend(self, first: Value, *state: Value) -> State:
        out, softmax, nest = self.out, self.softmax, self.nest
        lanes, zeros = Lanes(1, len(self.keys)), [self.zero] * len(self.rows)
        values = self._fetch(nest.v, self.v, (nest.key, nest.column), (first, softmax.left))

        def slab(step: Value, *copies: Callable[[], None]) -> State:
            copies += (self._fetch(nest.k, self.k, (nest.key, nest.depth), (first, step)),)
            out.barrier()
            for finish in copies:
                finish()
            out.barrier()
            return out.loop(self.start, self.q.width, self.run, self._add_products, zeros, lanes)

        def add_slab(step: Value, *sums: Value) -> State:
            return [x + y for x, y in zip(sums, slab(step, self._fetch_queries(step)), strict=True)]

        if self.schedule.is_one_slab:
            products = slab(self.start, values)
        else:
            out.barrier()
            values()
            depth = softmax.extent(nest.depth)
            products = out.loop(self.start, depth, self.q.width, add_slab, zeros, lanes, True)
        return self._weigh_values(first, products, state)

    def _add_products(self, step: Value, *sums: Value) -> State:
        out, run, following = self.out, Lanes(1, self.run), []
        keys = [out.pieces(self._run_at(self.k, key, step), run) for key in self.keys]
        for row, total in zip(self.rows, sums, strict=True):
            query = out.pieces(self._run_at(self.q, row, step), run)
            for element, *others in zip(query, *keys, strict=True):
                total = fma(element, out.join(others), total)
            following.append(total)
        return following

    def _weigh_values(self, first: Value, products: State, state: State) -> State:
        out, before, share = self.out, self._by_row(state), self.share
        longer, peaks, rescales, sums, totals = Lanes(1, share.copies + 1), [], [], [], []
        for row, product, (peak, _, lost) in zip(self.rows, products, before, strict=True):
            new_peak, total = self._weigh(row, first, product, peak)
            peaks.append(new_peak)
            rescales.append(self.nest.rescale(peak, new_peak))
            *carried, lost_total = out.pieces(lost * rescales[-1], longer)
            sums.append(out.join(carried))
            totals.append(lost_total + total)
        out.barrier()
        added = out.loop(self.start, SIDE, self.run, self._add_values, sums, share)
        following = []
        each = zip(peaks, rescales, before, added, totals, strict=True)
        for peak, rescale, (_, old, _), new, total in each:
            parts = compensate(old * rescale, out.join([*out.pieces(new, share), total]))
            following += [peak, *(x for part in parts for x in out.pieces(part, longer))]
        return following

    def _weigh(self, row: Value, first: Value, product: Value, peak: Value) -> tuple[Value, Value]:
        """Write a row's weights to shared memory, and give its new peak and this thread's sum."""
        out, softmax, lanes = self.out, self.softmax, Lanes(1, len(self.keys))
        skips, products = range(0, SIDE, TEAM), out.pieces(product, lanes)
        scores = softmax.scores(row, first + self.member, skips, products, is_open=False)
        peak = softmax.across_team(pairwise([peak, *scores], maximum), maximum)
        weights = exp_weight(out.join(scores) - peak, softmax.halvings)
        for key, weight in zip(
            self.keys, out.pieces(self.nest.usable(weights), lanes), strict=True
        ):
            write(out, self.weights.memory, row * self.weights.pitch + key, [weight])
        return peak, pairwise(out.pieces(weights, lanes), operator.add)

    def _add_values(self, first: Value, *sums: Value) -> State:
        out, run, following = self.out, Lanes(1, self.run), list(sums)
        weights = [out.pieces(self._run_at(self.weights, row, first), run) for row in self.rows]
        for key, own in enumerate(zip(*weights, strict=True)):
            columns = [self.member * self.run + skip for skip in self.skips]
            values = out.join([self._run_at(self.v, first + key, x) for x in columns], run)
            following = [fma(x, values, y) for x, y in zip(own, following, strict=True)]
        return following
