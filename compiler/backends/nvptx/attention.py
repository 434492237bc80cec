"""Attention in ordinary arithmetic, for the operands that tensor cores do not take.

Eight threads share each group of queries. Each takes every eighth key of a tile, and hands its
weights to the others through shared memory. Then each sums its own runs of the columns.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.nvptx import tensor_attention
from compiler.backends.nvptx.online_softmax import OnlineSoftmax, launch
from compiler.backends.nvptx.threads import MULTIPROCESSORS, PtxBody, Vectors, split_vectors
from compiler.codegen.accumulators import compensate
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Pointer, read, write
from compiler.ir.loops import Fusion, accesses_under
from compiler.ir.machine import fma, minimum, select
from compiler.ir.sizes import power_of_two_for, surely_at_most
from compiler.ir.value import Value, const
from compiler.plan import ALIGNMENT

_TEAM = 8
# A tile has this many queries, and this many keys.
_SIDE = 32
# Of a row of the queries or the keys, and of the values, so that all fit in shared memory.
_SLAB_BYTES, _COLUMN_BYTES = 256, 512


def schedule(fusion: Fusion, capability: int) -> LaunchConfig:
    if config := tensor_attention.schedule(fusion, capability):
        return config
    queries, _, depth, columns = fusion.extents[-4:]
    itemsize = fusion.nest.find("dot")[0].dtype.itemsize
    slab = power_of_two_for(depth, _SIDE, _SLAB_BYTES // itemsize)
    width = power_of_two_for(columns, _SIDE, _COLUMN_BYTES // itemsize)
    # More rows to a thread do more for each load, but leave fewer threads to fill the card.
    is_many = surely_at_most(MULTIPROCESSORS, fusion.extent(reduced=False) // (queries * columns))
    rows = 4 if is_many and width * itemsize < _COLUMN_BYTES else 2
    chosen = Attending(rows, slab, surely_at_most(depth, slab), width)
    return launch(fusion, chosen, (_SIDE, width), _SIDE // rows * _TEAM)


class Attending(NamedTuple):
    # The queries that each thread has a share of.
    rows: int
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
    def __init__(self, body: PtxBody, schedule: Attending) -> None:
        self.body, self.out, self.schedule = body, body.out, schedule
        self.softmax = OnlineSoftmax(body, (_SIDE, schedule.columns), _TEAM)
        dtype, groups = self.softmax.dtype, _SIDE // schedule.rows
        self.run, self.threads = ALIGNMENT // dtype.itemsize, groups * _TEAM
        widths = {"q": schedule.slab, "k": schedule.slab, "v": schedule.columns, "weights": _SIDE}
        self.q, self.k, self.v, self.weights = (
            _Matrix(self.out.shared(name, dtype, _SIDE * (x + self.run)), x, x + self.run)
            for name, x in widths.items()
        )
        self.thread = self.out.special("tid.x", self.softmax.index)
        self.member = self.thread % _TEAM
        self.rows = [self.thread / _TEAM + skip for skip in range(0, _SIDE, groups)]
        self.keys = [self.member + skip for skip in range(0, _SIDE, _TEAM)]
        self.skips = range(0, schedule.columns, _TEAM * self.run)
        self.share = Lanes(1, schedule.columns // _TEAM)
        self.start, self.zero = const(0, self.softmax.index), const(0, dtype)

    def emit(self) -> None:
        out, softmax, rows = self.out, self.softmax, self.schedule.rows
        if self.schedule.is_one_slab:
            self._fetch_queries(self.start)()
        # For each row: its peak, and then its sums and its sum of weights, with what each has lost.
        own = [softmax.lowest, *[self.zero] * 2 * (self.share.copies + 1)]
        count = softmax.extent(softmax.key)
        final = out.loop(self.start, count, _SIDE, self._attend, own * rows, UNIFORM, compact=True)
        out.barrier()
        for row, (_, totals, lost) in zip(self.rows, self._by_row(final), strict=True):
            *sums, total = out.pieces(totals + lost, Lanes(1, self.share.copies + 1))
            results = [out.join(sums) * softmax.factor(total)]
            runs = split_vectors(out, results, len(self.skips), self.run)
            for skip, run in zip(self.skips, runs, strict=True):
                place = row * self.v.pitch + self.member * self.run + skip
                write(out, self.v.memory, place, run, Lanes(1, self.run))
        out.barrier()

        def store(at: Value) -> None:
            row, column = at / self.v.width, at % self.v.width
            softmax.store(1, row, column, read(out, self.v.memory, row * self.v.pitch + column))

        out.loop(self.thread, _SIDE * self.v.width, self.threads, store, compact=True)

    def _by_row(self, state: State) -> list[tuple[Value, Value, Value]]:
        count, join = self.share.copies + 1, self.out.join
        rows = [state[at : at + 2 * count + 1] for at in range(0, len(state), 2 * count + 1)]
        return [(x[0], join(x[1 : count + 1]), join(x[count + 1 :])) for x in rows]

    def _fetch(
        self, operand: Value, matrix: _Matrix, loops: tuple[int, int], corner: tuple[Value, Value]
    ) -> Callable[[], None]:
        """Load a tile, with zeros past its ends. The result writes it to shared memory."""
        softmax, elements = self.softmax, []
        is_turned = any(
            x.step(loops[1]) != 1 == x.step(loops[0]) for x in accesses_under([operand])
        )
        length = _SIDE if is_turned else matrix.width
        for first in range(0, _SIDE * matrix.width, self.threads):
            outer = self.thread / length + first // length
            inner = self.thread % length + first % length
            row, column = (inner, outer) if is_turned else (outer, inner)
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
        softmax = self.softmax
        loops = softmax.query, softmax.depth
        return self._fetch(softmax.operands[0], self.q, loops, (softmax.top, step))

    def _run_at(self, matrix: _Matrix, row: Value, column: Value) -> Value:
        return read(self.out, matrix.memory, row * matrix.pitch + column, Lanes(1, self.run))[0]

    def _attend(self, first: Value, *state: Value) -> State:
        out, softmax, (_, k, v) = self.out, self.softmax, self.softmax.operands
        lanes, zeros = Lanes(1, len(self.keys)), [self.zero] * len(self.rows)
        values = self._fetch(v, self.v, (softmax.key, softmax.column), (first, softmax.left))

        def slab(step: Value, *copies: Callable[[], None]) -> State:
            copies += (self._fetch(k, self.k, (softmax.key, softmax.depth), (first, step)),)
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
            depth = softmax.extent(softmax.depth)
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
        keys, longer = [first + key for key in self.keys], Lanes(1, share.copies + 1)
        weighed, sums, totals = [], [], []
        for row, product, (peak, _, lost) in zip(self.rows, products, before, strict=True):
            step = self.softmax.weigh(row, keys, out.pieces(product, Lanes(1, len(keys))), peak)
            for key, weight in zip(self.keys, step.weights, strict=True):
                write(out, self.weights.memory, row * self.weights.pitch + key, [weight])
            *carried, total = out.pieces(lost * step.shrink, longer)
            weighed.append(step)
            sums.append(out.join(carried))
            totals.append(total + step.total)
        out.barrier()
        added = out.loop(self.start, _SIDE, self.run, self._add_values, sums, share)
        following = []
        for step, (_, old, _), new, total in zip(weighed, before, added, totals, strict=True):
            parts = compensate(old * step.shrink, out.join([*out.pieces(new, share), total]))
            following += [step.peak, *(x for part in parts for x in out.pieces(part, longer))]
        return following

    def _add_values(self, first: Value, *sums: Value) -> State:
        out, run, following = self.out, Lanes(1, self.run), list(sums)
        weights = [out.pieces(self._run_at(self.weights, row, first), run) for row in self.rows]
        for key, own in enumerate(zip(*weights, strict=True)):
            columns = [self.member * self.run + skip for skip in self.skips]
            values = out.join([self._run_at(self.v, first + key, x) for x in columns], run)
            following = [fma(x, values, y) for x, y in zip(own, following, strict=True)]
        return following
