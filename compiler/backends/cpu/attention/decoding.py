"""Attention with few queries on the host, which reads each key and value once, where it lies.

A task has up to four queries. The lanes go along the depth for the products, along the keys for the
softmax, and along the columns for the sums.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import each_task, launch_config
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.register_tiles import outer_products
from compiler.codegen.accumulators import compensate, pairwise
from compiler.codegen.attention import AttentionNest, higher
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig, Schedule
from compiler.codegen.memory import Parts, read, shuffle, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT32, INT64
from compiler.ir.hlo.attention import WIDEST_HEAD
from compiler.ir.loops import Fusion, accesses_under
from compiler.ir.machine import convert, fma, maximum, minimum, select
from compiler.ir.sizes import ceil_div, surely_at_most, surely_multiple
from compiler.ir.value import Value, const
from compiler.math.exp import exp_weight

MOST_ROWS = 4
# With so few keys at a time, keys and values both arrive in a steady stream.
_BLOCK = 16


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    queries, _, depth, _ = fusion.extents[-4:]
    width = processor.vector_bytes // fusion.nest.find("dot")[0].dtype.itemsize
    rows = next((x for x in range(1, MOST_ROWS) if surely_at_most(queries, x)), MOST_ROWS)
    copies = min(processor.vector_registers // (2 * MOST_ROWS), width)
    return launch(
        fusion, DecodingAttention(Lanes(width, copies), rows, surely_multiple(depth, width)), rows
    )


def launch(fusion: Fusion, schedule: Schedule, rows: int) -> LaunchConfig:
    """The launch of either attention kernel, with a task for each tile of `rows` queries."""
    queries, keys, depth, columns = fusion.extents[-4:]
    query_tiles = ceil_div(queries, rows)
    return launch_config(
        schedule,
        fusion,
        fusion.extent(reduced=False) // (queries * columns) * query_tiles,
        rows * keys,
        depth + columns,
        query_tiles=query_tiles,
        headroom=keys.bit_length(),
    )


class DecodingAttention(NamedTuple):
    # Each query has this many registers of sums at a time: for that many keys, or for the columns.
    lanes: Lanes
    rows: int
    has_whole_vectors: bool

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Queries(body, task, self).emit())


class _Rows(NamedTuple):
    """An array on the stack with a row for each query."""

    body: CpuBody
    memory: Pointer
    pitch: int

    def get(self, row: Value | int, at: Value | int, lanes: Lanes) -> Value:
        return read(self.body.out, self.memory, self._place(row, at), lanes)[0]

    def put(self, row: Value | int, at: Value | int, value: Value, lanes: Lanes) -> None:
        write(self.body.out, self.memory, self._place(row, at), [value], lanes)

    def _place(self, row: Value | int, at: Value | int) -> Value:
        return const(0, INT64) + row * self.pitch + at


class _Queries:
    """One task: a few queries, and their running sums on the stack."""

    def __init__(self, body: CpuBody, task: Value, schedule: DecodingAttention) -> None:
        self.body, self.out, self.schedule = body, body.out, schedule
        nest = self.nest = AttentionNest(body.nest)
        self.vector, self.zero = schedule.lanes.single, const(0, nest.dtype)
        batch, tile = self.out.divide(task, "query_tiles")
        self.batch, self.first = body.coordinates(batch, nest.batches), tile * schedule.rows
        self.count = minimum(body.extent(nest.query) - self.first, schedule.rows)
        self.q, self.sums, self.lost = (self._rows(WIDEST_HEAD) for _ in range(3))
        self.scores = self._rows(_BLOCK)
        # Each of these is one vector. A total's lanes have the weights of different keys.
        self.peaks, self.rescales, self.totals, self.lost_totals = (
            self._rows(self.vector.width) for _ in range(4)
        )

    def _rows(self, pitch: int) -> _Rows:
        return _Rows(self.body, self.out.stack(self.nest.dtype, self.schedule.rows * pitch), pitch)

    def _at(self, row: Value) -> dict[int, Value]:
        """The point of a row's query. Rows past the last query repeat it."""
        return {**self.batch, self.nest.query: self.first + minimum(row, self.count - 1)}

    def _load(
        self, x: Value, at: Coordinates, loop: int, lanes: Lanes, mask: Value | None = None
    ) -> Value:
        return self.body.instantiate([x], Cursor(self.body, at, lanes, mask, along=loop))[0]

    def _range(self, row: Value) -> list[Value]:
        return self.body.instantiate(self.nest.keys[:2], Cursor(self.body, self._at(row)))

    def emit(self) -> None:
        out, rows = self.out, self.schedule.rows
        bounds = [convert(self.body.extent(self.nest.key), INT32), const(0, INT32)]
        start, stop = out.loop(const(0, INT64), rows, 1, self._prepare, bounds)
        self.stop = convert(stop, INT64)
        out.loop(convert(start, INT64), self.stop, _BLOCK, self._block)
        out.loop(0, self.count, 1, self._store)

    def _prepare(self, row: Value, first: Value, last: Value) -> State:
        """Set a row up, and widen the task's range of keys to hold the row's own."""
        out, nest, vector = self.out, self.nest, self.vector

        def copy(step: Value, _: Lanes, mask: Value) -> None:
            value = self._load(nest.q, self._at(row) | {nest.depth: step}, nest.depth, vector, mask)
            self.q.put(row, step, select(mask, value, 0), vector)

        def clear(column: Value) -> None:
            for array in (self.sums, self.lost):
                array.put(row, column, self.zero, vector)

        out.sweep(const(0, INT64), self.body.extent(nest.depth), vector, copy)
        out.loop(0, self.body.extent(nest.column), vector.width, clear)
        self.peaks.put(row, 0, nest.lowest, vector)
        for array in (self.totals, self.lost_totals):
            array.put(row, 0, self.zero, vector)
        start, stop = self._range(row)
        return [minimum(first, start), maximum(last, stop)]

    def _block(self, start: Value) -> None:
        out, length = self.out, minimum(self.stop - start, _BLOCK)
        out.loop(0, length, self.vector.width, functools.partial(self._multiply_keys, start))
        weigh = functools.partial(self._weigh, start, length)
        out.loop(const(0, INT64), self.schedule.rows, 1, weigh)
        add_values = functools.partial(self._add_values, start, length)
        columns = self.body.extent(self.nest.column)
        out.sweep(const(0, INT64), columns, self.schedule.lanes, add_values)

    def _load_and_prefetch(
        self, x: Value, key: Value, loop: int, at: Value, lanes: Lanes, mask: Value | None
    ) -> Value:
        """Load part of a key or a value, and prefetch the same part a block later."""
        point = {**self.batch, self.nest.key: key, loop: at}
        for access in accesses_under([x]):
            index = self.body.offset(access, point | {self.nest.key: key + _BLOCK}, INT64)
            self.out.prefetch(self.body.pointers[access.slot], index, lanes.total, soon=True)
        return self._load(x, point, loop, lanes, mask)

    def _multiply_keys(self, start: Value, skip: Value) -> None:
        """Leave each query's products with one vector of keys on the stack."""
        together, width = self.schedule.lanes.copies, self.vector.width
        parts = [self._products(start + skip + at) for at in range(0, width, together)]
        for row, sums in enumerate(zip(*parts, strict=True)):
            self.scores.put(row, skip, pairwise(sums, self._pair_sums), self.vector)

    def _products(self, first: Value) -> State:
        """For each query, a register with the partial products of a few keys, one after another."""
        out, nest, vector, (_, rows, is_whole) = self.out, self.nest, self.vector, self.schedule
        keys = [minimum(first + at, self.stop - 1) for at in range(self.schedule.lanes.copies)]
        depth = self.body.extent(nest.depth)

        def step(at: Value, *sums: Value) -> State:
            mask = None if is_whole else out.first_lanes(depth - at, vector)
            queries, added = [self.q.get(row, at, vector) for row in range(rows)], list[Value]()
            for key in keys:
                k = self._load_and_prefetch(nest.k, key, nest.depth, at, vector, mask)
                k = k if mask is None else select(mask, k, 0)
                added += [fma(q, k, x) for q, x in zip(queries, sums[len(added) :], strict=False)]
            return added

        sums = out.loop(0, depth, vector.width, step, [self.zero] * (rows * len(keys)), vector)
        return out.compute([pairwise(sums[row::rows], self._pair_sums) for row in range(rows)])

    def _pair_sums(self, x: Value, y: Value) -> Value:
        """The sums of neighbouring lanes: those of `x`, and then those of `y`."""
        out, width = self.out, self.vector.width
        names = [*out.names(x, self.vector), *out.names(y, self.vector)]
        even, odd = (
            out.register(x.dtype, [shuffle(out, x.dtype, width, names, picks)], width)
            for picks in (range(0, 2 * width, 2), range(1, 2 * width, 2))
        )
        return even + odd

    def _weigh(self, first: Value, length: Value, row: Value) -> None:
        """Replace a row's products by its weights, and update its peak and its total."""
        out, nest, vector, zero = self.out, self.nest, self.vector, const(0, INT64)
        (start, stop), peak = self._range(row), self.peaks.get(row, 0, vector)

        def score(skip: Value, _: Lanes, mask: Value, top: Value) -> State:
            at = self._at(row) | {nest.key: first + skip}
            cursor = Cursor(self.body, at, vector, mask, along=nest.key)
            product = {nest.product: self.scores.get(row, skip, vector)}
            (value,) = self.body.instantiate([nest.score], cursor, product)
            key = cursor.coordinate(nest.key, INT32)
            value = select((start <= key) & (key < stop), value, -float("inf"))
            self.scores.put(row, skip, value, vector)
            return [higher(top, value)]

        def weigh(skip: Value, running: Value) -> State:
            weight = exp_weight(self.scores.get(row, skip, vector) - new_peak, headroom)
            self.scores.put(row, skip, nest.usable(weight), vector)
            return [running + weight]

        tops = out.sweep(zero, length, vector, score, [peak])
        (new_peak,) = out.merged_lanes(tops, vector.width, lambda x, y: [higher(x[0], y[0])])
        # The weights are scaled to add up to less than 1, so that no sum of values overflows.
        headroom, rescale = convert(self.body["headroom"], nest.dtype), nest.rescale(peak, new_peak)
        lost = self.lost_totals.get(row, 0, vector) * rescale
        (running,) = out.loop(0, length, vector.width, weigh, [lost], vector)
        totals = compensate(self.totals.get(row, 0, vector) * rescale, running)
        arrays = (self.peaks, self.rescales, self.totals, self.lost_totals)
        for array, value in zip(arrays, (new_peak, rescale, *totals), strict=True):
            array.put(row, 0, value, vector)

    def _add_values(
        self, start: Value, length: Value, column: Value, lanes: Lanes, mask: Value | None
    ) -> None:
        nest, rows = self.nest, range(self.schedule.rows)

        def v(key: Value) -> Parts:
            return [self._load_and_prefetch(nest.v, start + key, nest.column, column, lanes, mask)]

        def rescaled(array: _Rows) -> Sequence[Value]:
            return [array.get(x, column, lanes) * self.rescales.get(x, 0, Lanes()) for x in rows]

        def weight(row: int, key: Value) -> Parts:
            return [self.scores.get(row, key, Lanes())]

        added = outer_products(self.out, rescaled(self.lost), len(rows), lanes, length, weight, v)
        for row, before, running in zip(rows, rescaled(self.sums), added, strict=True):
            total, lost = compensate(before, running)
            self.sums.put(row, column, total, lanes)
            self.lost.put(row, column, lost, lanes)

    def _store(self, row: Value) -> None:
        out, nest, vector = self.out, self.nest, self.vector
        totals = self.totals.get(row, 0, vector) + self.lost_totals.get(row, 0, vector)
        (total,) = out.merged_lanes([totals], vector.width, lambda x, y: [x[0] + y[0]])
        peak = self.peaks.get(row, 0, vector)

        def store(column: Value, _: Lanes, mask: Value) -> None:
            sums = self.sums.get(row, column, vector) + self.lost.get(row, column, vector)
            cursor = Cursor(self.body, self._at(row) | {nest.column: column}, vector, mask)
            cursor.store(
                self.body.nest.stores, nest.anchors(sums * nest.factor(total), peak, total)
            )

        out.sweep(const(0, INT64), self.body.extent(nest.column), vector, store)
