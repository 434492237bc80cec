"""Attention on the host, with an online softmax.

A task is two vectors of queries, one query to a lane. So a row's maximum and sum need no shuffles,
and the keys and values are broadcast from wherever they lie. It takes the keys a block at a time,
and scales down its sums whenever a block raises the maximum.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu.cursor import CpuBody, Cursor
from compiler.backends.cpu.emitter import CACHE_LINE
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.register_tiles import outer_products, stepped
from compiler.backends.cpu.tasks import each_task, launch_config
from compiler.codegen.accumulators import LONGEST_RUN, compensate
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, Pointer, read, write
from compiler.dtypes import HALF, INT64, DType
from compiler.ir.loops import Access, Fusion, accesses_under
from compiler.ir.machine import convert, is_nan, minimum, select
from compiler.ir.movement import stored_within
from compiler.ir.rewrite import chain_end, walk
from compiler.ir.sizes import ceil_div, surely_at_most
from compiler.ir.tensor import WIDEST_HEAD
from compiler.ir.value import Value, const
from compiler.math.exp import exp_weight

# A plain sum of this many products is still within the error bound.
_DEEPEST_RUN = 128


def prepared(attention: Value) -> Value:
    """Keys and values are read an element at a time, which is too slow a way to widen halves."""

    def widened(x: Value) -> Value:
        source = chain_end(x, lambda y: y.op in ("reshape", "broadcast", "view"))
        is_half = source.op == "cast" and source.args[0].dtype in HALF
        return stored_within(x, source) if is_half else x

    q, k, v, *extras = attention.args
    return attention.with_args((q, widened(k), widened(v), *extras))


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    queries, keys, depth, columns = fusion.extents[-4:]
    lanes = Lanes(processor.vector_bytes // fusion.nest.find("dot")[0].dtype.itemsize, 2)
    rows = 8 if processor.vector_registers >= 32 else 6
    query_tiles = ceil_div(queries, lanes.total)
    return launch_config(
        Attending(lanes, rows, 1 if surely_at_most(depth, _DEEPEST_RUN) else 2),
        fusion,
        fusion.extent(reduced=False) // (queries * columns) * query_tiles,
        lanes.total * keys,
        depth + columns,
        query_tiles=query_tiles,
        headroom=keys.bit_length(),
    )


class Attending(NamedTuple):
    lanes: Lanes
    # The keys, or the columns, whose sums are in registers together.
    rows: int
    depth_runs: int

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Queries(body, task, self).emit())


class _Queries:
    """Each array on the stack has a row of lanes for each key, step of the depth, or column."""

    def __init__(self, body: CpuBody, task: Value, schedule: Attending) -> None:
        self.body, self.out, self.schedule, self.lanes = body, body.out, schedule, schedule.lanes
        *batches, self.query, self.key, self.depth, self.column = range(body.nest.rank)
        (self.result,), (self.product,) = body.nest.find("attention"), body.nest.find("dot")
        self.dtype = self.result.dtype
        batch, tile = self.out.divide(task, "query_tiles")
        self.batch = body.coordinates(batch, batches)
        self.first = tile * self.lanes.total
        self.count = minimum(body.extent(self.query) - self.first, self.lanes.total)
        self.q, self.totals, self.lost = (self._stack(self.dtype, WIDEST_HEAD) for _ in range(3))
        self.scores = self._stack(self.dtype, LONGEST_RUN)
        loads = [x for x in walk(self.result.args[:1], {self.product}) if x.op == "load"]
        # Masks and biases that lie along the keys are turned a block at a time.
        self.turned = {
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

        q = functools.partial(body.instantiate, self.product.args[:1])
        self._turn(q, self.q, self.depth, const(0, INT64), body.extent(self.depth))
        out.loop(0, body.extent(self.column) + self.lanes.width, 1, clear)
        # From -inf, a block that is wholly masked would give NaN.
        start = [const(-self.dtype.largest, self.dtype), zero, zero]
        keys = body.extent(self.key)
        _, total, lost = out.loop(0, keys, LONGEST_RUN, self._block, start, self.lanes)
        self._store(total + lost)

    def _turn(
        self,
        source: Callable[[Cursor], Parts],
        array: Pointer,
        loop: int,
        start: Value,
        length: Value,
    ) -> None:
        """Copy what lies along `loop`, a square at a time. Lanes past the last query repeat it."""
        out, single = self.out, self.lanes.single

        def square(lane: Value, step: Value, mask: Value | None) -> None:
            def row(number: int) -> Value:
                query = self.first + minimum(lane + number, self.count - 1)
                at = {**self.batch, self.query: query, loop: start + step}
                return source(Cursor(self.body, at, single, mask, along=loop))[0]

            place = lane + step * self.lanes.total
            for number, turned in enumerate(out.turned([row(x) for x in range(single.width)])):
                write(out, array, place + number * self.lanes.total, [turned], single)

        def squares(lane: Value) -> None:
            out.sweep(const(0, INT64), length, single, lambda at, _, mask: square(lane, at, mask))

        out.loop(const(0, INT64), self.lanes.total, single.width, squares)

    def _block(self, start: Value, peak: Value, total: Value, lost: Value) -> State:
        out, lanes, rows = self.out, self.lanes, self.schedule.rows
        length = minimum(self.body.extent(self.key) - start, LONGEST_RUN)
        for access, array in self.turned.items():
            self._turn(
                functools.partial(Cursor.read, access=access), array, self.key, start, length
            )
        out.loop(0, length, rows, lambda key: self._multiply_keys(start, key, length))

        def score(key: Value, peak: Value) -> State:
            value = self._score(start, key)
            self._put(self.scores, key, value)
            return [select(value > peak, value, peak)]  # A NaN reaches the sum through its weight.

        (new_peak,) = out.loop(0, length, 1, score, [peak], lanes)
        # The weights are scaled to add up to less than 1, so that no sum of values overflows.
        headroom = convert(self.body["headroom"], self.dtype)

        def weigh(key: Value, running: Value) -> State:
            weight = exp_weight(self._get(self.scores, key) - new_peak, headroom)
            self._put(self.scores, key, self._usable(weight))
            return [running + weight]

        shrink = self._usable(exp_weight(peak - new_peak, const(0, self.dtype)))
        (running,) = out.loop(0, length, 1, weigh, [lost * shrink], lanes)
        add_values = functools.partial(self._add_values, start, length, shrink)
        out.loop(0, self.body.extent(self.column), rows, add_values)
        return [new_peak, *compensate(total * shrink, running)]

    def _usable(self, weight: Value) -> Value:
        return select(is_nan(weight), 0, weight) if self.result.attr.of else weight

    def _multiply_keys(self, start: Value, first: Value, length: Value) -> None:
        rows, depth = self.schedule.rows, self.body.extent(self.depth)
        lane = (start + first) / rows
        self.out.when(lane < self.lanes.total, lambda: self._fetch(lane))

        def run(skip: int) -> State:
            def k(row: int, step: Value) -> Parts:
                key = start + minimum(first + row, length - 1)
                at = {**self.batch, self.key: key, self.depth: const(skip, INT64)}
                return stepped(self.body, self.product.args[1:], at, self.depth, step)

            return outer_products(
                self.out,
                [const(0, self.dtype)] * rows,
                rows,
                self.lanes,
                minimum(depth - skip, _DEEPEST_RUN),
                k,
                lambda step: [self._get(self.q, step + skip)],
            )

        for number in range(self.schedule.depth_runs):
            for row, sums in enumerate(run(number * _DEEPEST_RUN)):
                place = first + row
                self._put(
                    self.scores, place, sums + self._get(self.scores, place) if number else sums
                )

    def _fetch(self, lane: Value) -> None:
        """One query of the next task, and one row of this one's results."""
        body, query = self.body, self.first + lane

        def row(access: Access, query: Value, loop: int) -> None:
            pointer = body.pointers[access.slot]

            def line(at: Value) -> None:
                index = body.offset(access, {**self.batch, self.query: query, loop: at}, INT64)
                self.out.prefetch(pointer, index, 1)

            self.out.loop(0, body.extent(loop), CACHE_LINE // pointer.dtype.itemsize, line)

        for access in accesses_under(self.product.args[:1]):
            row(access, query + self.lanes.total, self.depth)
        for store in body.nest.stores:
            row(store.access, query, self.column)

    def _score(self, start: Value, key: Value) -> Value:
        at = {**self.batch, self.query: self.first, self.key: start + key}
        mask = self.out.first_lanes(self.count, self.lanes)
        cursor = Cursor(self.body, at, self.lanes, mask, along=self.query)

        def load(access: Access, displacement: Value | None) -> Parts:
            if access in self.turned:
                return [self._get(self.turned[access], key)]
            return cursor.read(access, displacement)

        product = {self.product: self._get(self.scores, key)}
        return self.body.instantiate(self.result.args[:1], cursor, product, load)[0]

    def _add_values(self, start: Value, length: Value, shrink: Value, first: Value) -> None:
        columns = [first + row for row in range(self.schedule.rows)]

        def v(row: int, key: Value) -> Parts:
            column = minimum(columns[row], self.body.extent(self.column) - 1)
            at = {**self.batch, self.key: start, self.column: column}
            return stepped(self.body, self.result.args[1:], at, self.key, key)

        before = [self._get(self.lost, column) * shrink for column in columns]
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
            total, lost = compensate(self._get(self.totals, column) * shrink, running)
            self._put(self.totals, column, total)
            self._put(self.lost, column, lost)

    def _store(self, total: Value) -> None:
        out, single, zero = self.out, self.lanes.single, const(0, INT64)
        factor = select(total > 0, 1 / total, 0) if self.result.attr.of else 1 / total
        results = self.out.stack(self.dtype, single.width * single.width)

        def divide(column: Value) -> None:
            sums = self._get(self.totals, column) + self._get(self.lost, column)
            self._put(self.totals, column, sums * factor)

        def square(lane: Value, column: Value, mask: Value | None) -> None:
            place = lane + column * self.lanes.total
            places = [place + row * self.lanes.total for row in range(single.width)]
            registers = [read(out, self.totals, at, single)[0] for at in places]
            for row, turned in enumerate(out.turned(registers)):
                write(out, results, zero + row * single.width, [turned], single)

            def store(row: Value) -> None:
                at = {**self.batch, self.query: self.first + lane + row, self.column: column}
                (value,) = read(out, results, row * single.width, single)
                Cursor(self.body, at, single, mask).store(
                    self.body.nest.stores, {self.result: value}
                )

            out.loop(0, minimum(self.count - lane, single.width), 1, store)

        def squares(lane: Value) -> None:
            columns = self.body.extent(self.column)
            out.sweep(zero, columns, single, lambda at, _, mask: square(lane, at, mask))

        out.loop(0, self.body.extent(self.column), 1, divide)
        out.loop(0, self.count, single.width, squares)
