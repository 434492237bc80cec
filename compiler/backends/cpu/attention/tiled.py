"""Attention with many queries on the host, with an online softmax.

A task is two vectors of queries, one query to a lane. So a row's maximum and sum need no shuffles,
and the keys and values are broadcast from wherever they lie. It takes the keys a block at a time,
and scales down its sums whenever a block raises the maximum. Keys that none of its queries sees are
skipped. `decoding.py` has the kernel for few queries.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu.attention.rounded import RoundedOperands
from compiler.backends.cpu.tasks import each_task
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import CACHE_LINE
from compiler.backends.cpu.vectors.register_tiles import outer_products, stepped
from compiler.codegen.accumulators import LONGEST_RUN, compensate, pairwise
from compiler.codegen.attention import AttentionNest, higher
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT32, INT64, DType
from compiler.ir.hlo.attention import WIDEST_HEAD
from compiler.ir.loops import Access, accesses_under
from compiler.ir.machine import convert, maximum, minimum, select
from compiler.ir.rewrite import walk
from compiler.ir.value import Value, const
from compiler.math.exp import exp_weight

# A plain sum of this many products is still within the error bound.
DEEPEST_RUN = 128


class TiledAttention(NamedTuple):
    lanes: Lanes
    # The keys, or the columns, whose sums are in registers together.
    rows: int
    # How many runs the depth is cut into, to keep a score within the error bound.
    depth_runs: int
    # Whether it multiplies in bfloat16.
    rounds: bool

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Queries(body, task, self).emit())


class _Queries:
    """One task's queries. An array on the stack has a row of lanes for each key, step or column."""

    def __init__(self, body: CpuBody, task: Value, schedule: TiledAttention) -> None:
        self.body, self.out, self.schedule, self.lanes = body, body.out, schedule, schedule.lanes
        nest = self.nest = AttentionNest(body.nest)
        self.query, self.key, self.depth, self.column = range(nest.query, body.nest.rank)
        self.dtype = nest.dtype
        batch, tile = self.out.divide(task, "query_tiles")
        self.batch = body.coordinates(batch, nest.batches)
        self.first = tile * self.lanes.total
        self.count = minimum(body.extent(self.query) - self.first, self.lanes.total)
        self.q, self.totals, self.lost = (self._stack(self.dtype, WIDEST_HEAD) for _ in range(3))
        self.scores = self._stack(self.dtype, LONGEST_RUN)
        self.rounded = (
            RoundedOperands(body, self.batch, self.lanes, schedule.rows)
            if schedule.rounds
            else None
        )
        loads = [x for x in walk([nest.score], {nest.product}) if x.op == "load"]
        # Masks and biases that lie along the keys are transposed a block at a time.
        self.transposed = {
            x.attr.of: self._stack(body.pointers[x.attr.of.slot].part, LONGEST_RUN)
            for x in loads
            if not x.args and x.attr.of.step(self.key) == 1 and x.attr.of.step(self.query) is None
        }

    def _stack(self, dtype: DType, rows: int) -> Pointer:
        return self.out.stack(dtype, (rows + self.lanes.width) * self.lanes.total)

    def _get(self, array: Pointer, row: Value) -> Value:
        return read(self.out, array, row * self.lanes.total, self.lanes)[0]

    def _put(self, array: Pointer, row: Value, value: Value) -> None:
        write(self.out, array, row * self.lanes.total, [value], self.lanes)

    def emit(self) -> None:
        out, body, zero = self.out, self.body, const(0, self.dtype)

        def clear(column: Value) -> None:
            self._put(self.totals, column, zero)
            self._put(self.lost, column, zero)

        q = functools.partial(body.instantiate, [self.nest.q])
        self._transpose(q, self.q, self.depth, const(0, INT64), body.extent(self.depth))
        if self.rounded:
            self.rounded.pair_rows(self.q, body.extent(self.depth))
        out.loop(0, body.extent(self.column) + self.lanes.width, 1, clear)
        self.start, self.stop, *self.open = self._bounds()
        state = [self.nest.lowest, zero, zero]
        _, total, lost = out.loop(
            self.start, self.stop, LONGEST_RUN, self._block, state, self.lanes
        )
        self._store(total + lost)

    def _cursor(self, at: Coordinates) -> Cursor:
        point = {**self.batch, self.query: self.first, **at}
        mask = self.out.first_lanes(self.count, self.lanes)
        return Cursor(self.body, point, self.lanes, mask, along=self.query)

    def _bounds(self) -> list[Value]:
        """The range of keys that any query sees, and then the range that is open to all."""
        out, cursor = self.out, self._cursor({})
        start, stop, open_stop = out.compute(self.body.instantiate(self.nest.keys, cursor))
        self.ranges = start, stop

        def merged(x: Value, merge: Callable[[Value, Value], Value]) -> Value:
            if out.lanes_of(x).width > 1:
                assert cursor.mask is not None
                x = select(cursor.mask, x, INT32.max if merge is minimum else INT32.min)
                x = pairwise(out.pieces(x, self.lanes), merge)
                (x,) = out.merged_lanes([x], self.lanes.width, lambda y, z: [merge(*y, *z)])
            return convert(x, INT64)

        pairs = (start, minimum), (stop, maximum), (start, maximum), (open_stop, minimum)
        return [merged(*pair) for pair in pairs]

    def _transpose(
        self,
        source: Callable[[Cursor], Parts],
        array: Pointer,
        loop: int,
        start: Value,
        length: Value,
    ) -> None:
        """Copy what lies along `loop` to an array, with a query in each lane.

        It goes a square of registers at a time. Lanes past the last query repeat it.
        """
        out, single = self.out, self.lanes.single

        def square(lane: Value, step: Value, mask: Value | None) -> None:
            def row(number: int) -> Value:
                query = self.first + minimum(lane + number, self.count - 1)
                at = {**self.batch, self.query: query, loop: start + step}
                return source(Cursor(self.body, at, single, mask, along=loop))[0]

            place = lane + step * self.lanes.total
            for number, register in enumerate(
                out.transposed([row(x) for x in range(single.width)])
            ):
                write(out, array, place + number * self.lanes.total, [register], single)

        def squares(lane: Value) -> None:
            out.sweep(const(0, INT64), length, single, lambda at, _, mask: square(lane, at, mask))

        out.loop(const(0, INT64), self.lanes.total, single.width, squares)

    def _block(self, start: Value, peak: Value, total: Value, lost: Value) -> State:
        """Attend to one block of keys, and give the new peak, total and compensation."""
        out, lanes, rows = self.out, self.lanes, self.schedule.rows
        length = minimum(self.stop - start, LONGEST_RUN)
        if self.rounded:
            self.rounded.copy_block(start, length)
        out.loop(0, length, rows, lambda key: self._multiply_keys(start, key, length))
        is_open = (self.open[0] <= start) & (start + length <= self.open[1])
        scores = functools.partial(self._scores, start, length, peak)
        if self.nest.is_masked:
            (new_peak,) = out.when(is_open, lambda: scores(True), lambda: scores(False), lanes)
        else:
            (new_peak,) = scores(True)
        # The weights are scaled to add up to less than 1, so that no sum of values overflows.
        headroom = convert(self.body["headroom"], self.dtype)

        def weigh(key: Value, running: Value) -> State:
            weight = exp_weight(self._get(self.scores, key) - new_peak, headroom)
            self._put(self.scores, key, self.nest.usable(weight))
            return [running + weight]

        rescale = self.nest.rescale(peak, new_peak)
        (running,) = out.loop(0, length, 1, weigh, [lost * rescale], lanes)
        if self.rounded:
            self.rounded.pair_rows(self.scores, length)
        add_values = functools.partial(self._add_values, start, length, rescale)
        out.loop(0, self.body.extent(self.column), rows, add_values)
        return [new_peak, *compensate(total * rescale, running)]

    def _multiply_keys(self, start: Value, first: Value, length: Value) -> None:
        rows, depth = self.schedule.rows, self.body.extent(self.depth)
        lane = (start - self.start + first) / rows
        self.out.when(lane < self.lanes.total, lambda: self._prefetch(lane))
        if self.rounded:
            for row, sums in enumerate(self.rounded.scores(self.q, first)):
                self._put(self.scores, first + row, sums)
            return

        def run(skip: int) -> State:
            def k(row: int, step: Value) -> Parts:
                key = start + minimum(first + row, length - 1)
                at = {**self.batch, self.key: key, self.depth: const(skip, INT64)}
                return stepped(self.body, [self.nest.k], at, self.depth, step)

            return outer_products(
                self.out,
                [const(0, self.dtype)] * rows,
                rows,
                self.lanes,
                minimum(depth - skip, DEEPEST_RUN),
                k,
                lambda step: [self._get(self.q, step + skip)],
            )

        for number in range(self.schedule.depth_runs):
            for row, sums in enumerate(run(number * DEEPEST_RUN)):
                place = first + row
                self._put(
                    self.scores, place, sums + self._get(self.scores, place) if number else sums
                )

    def _prefetch(self, lane: Value) -> None:
        """Prefetch one query of the next task, and one row of this task's results."""
        body, query = self.body, self.first + lane

        def row(access: Access, query: Value, loop: int) -> None:
            pointer = body.pointers[access.slot]

            def line(at: Value) -> None:
                index = body.offset(access, {**self.batch, self.query: query, loop: at}, INT64)
                self.out.prefetch(pointer, index, 1)

            self.out.loop(0, body.extent(loop), CACHE_LINE // pointer.dtype.itemsize, line)

        for access in accesses_under([self.nest.q]):
            row(access, query + self.lanes.total, self.depth)
        for store in body.nest.stores:
            row(store.access, query, self.column)

    def _scores(self, first: Value, length: Value, peak: Value, is_open: bool) -> State:
        """Replace a block's products by its scores, and give the new peak."""
        nest, (start, stop) = self.nest, self.ranges
        formula = nest.open_score if is_open else nest.score
        for access in accesses_under([formula]):
            if access in self.transposed:
                source = functools.partial(Cursor.read, access=access)
                self._transpose(source, self.transposed[access], self.key, first, length)

        def score(skip: Value, peak: Value) -> State:
            cursor, key = self._cursor({self.key: first + skip}), convert(first + skip, INT32)

            def load(access: Access, displacement: Value | None) -> Parts:
                if access in self.transposed:
                    return [self._get(self.transposed[access], skip)]
                return cursor.read(access, displacement)

            product = {nest.product: self._get(self.scores, skip)}
            (value,) = self.body.instantiate([formula], cursor, product, load)
            value = value if is_open else select((start <= key) & (key < stop), value, -math.inf)
            self._put(self.scores, skip, value)
            return [higher(peak, value)]

        return self.out.loop(0, length, 1, score, [peak], self.lanes)

    def _add_values(self, start: Value, length: Value, rescale: Value, first: Value) -> None:
        columns = [first + row for row in range(self.schedule.rows)]

        def v(row: int, key: Value) -> Parts:
            column = minimum(columns[row], self.body.extent(self.column) - 1)
            at = {**self.batch, self.key: start, self.column: column}
            return stepped(self.body, [self.nest.v], at, self.key, key)

        before = [self._get(self.lost, column) * rescale for column in columns]
        if self.rounded:
            sums = self.rounded.weighted(before, self.scores, length, first)
        else:
            sums = outer_products(
                self.out,
                before,
                len(before),
                self.lanes,
                length,
                v,
                lambda key: [self._get(self.scores, key)],
            )
        for column, running in zip(columns, sums, strict=True):
            total, lost = compensate(self._get(self.totals, column) * rescale, running)
            self._put(self.totals, column, total)
            self._put(self.lost, column, lost)

    def _store(self, total: Value) -> None:
        out, single, zero = self.out, self.lanes.single, const(0, INT64)
        factor = self.nest.factor(total)
        results = self.out.stack(self.dtype, single.width * single.width)

        def divide(column: Value) -> None:
            sums = self._get(self.totals, column) + self._get(self.lost, column)
            self._put(self.totals, column, sums * factor)

        def square(lane: Value, column: Value, mask: Value | None) -> None:
            place = lane + column * self.lanes.total
            places = [place + row * self.lanes.total for row in range(single.width)]
            registers = [read(out, self.totals, at, single)[0] for at in places]
            for row, register in enumerate(out.transposed(registers)):
                write(out, results, zero + row * single.width, [register], single)

            def store(row: Value) -> None:
                at = {**self.batch, self.query: self.first + lane + row, self.column: column}
                (value,) = read(out, results, row * single.width, single)
                Cursor(self.body, at, single, mask).store(
                    self.body.nest.stores, self.nest.anchors(value)
                )

            out.loop(0, minimum(self.count - lane, single.width), 1, store)

        def squares(lane: Value) -> None:
            columns = self.body.extent(self.column)
            out.sweep(zero, columns, single, lambda at, _, mask: square(lane, at, mask))

        out.loop(0, self.body.extent(self.column), 1, divide)
        out.loop(0, self.count, single.width, squares)
