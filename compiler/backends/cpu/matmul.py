"""Matrix products on the host.

A task is a tall tile of the result, made of strips a few registers wide. For each run of the depth
it copies that much of B to the stack, where it stays in the first-level cache, and passes every row
of A over it: six rows and one strip at a time, with their sums in registers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu.cursor import CpuBody, Cursor
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import MOST_TASK_COST, block, each_run, each_task, launch_config
from compiler.codegen.accumulators import compensate, multiply_add
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import Coordinates, LaunchConfig
from compiler.codegen.memory import Parts, Pointer, read, write
from compiler.codegen.products import Matrices, ProductLoops, Tiling, element_type
from compiler.dtypes import INT64
from compiler.ir.loops import Fusion
from compiler.ir.machine import minimum
from compiler.ir.sizes import (
    ceil_div,
    largest,
    power_of_two_for,
    round_up,
    smallest,
)
from compiler.ir.value import Value, const
from compiler.passes.scalarise import work_per_element

_REGISTER_ROWS = 6
_MOST_TILE_ROWS = 32 * _REGISTER_ROWS
_LEAST_BITS = 16
# A run of B this wide takes 24 KiB.
_TILE_BYTES = 256


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    dtype, loops = element_type(fusion.nest), ProductLoops.of(fusion.nest)
    _, rows, depth, columns = sizes = loops.sizes(fusion)
    full_width = 8 * processor.vector_bytes // max(_LEAST_BITS, dtype.part.bits)
    width = power_of_two_for(columns, 4, full_width)
    most_copies = processor.vector_registers // (16 if dtype.kind == "complex" else 8)
    lanes = Lanes(width, power_of_two_for(ceil_div(columns, width), 1, most_copies))
    strips = _TILE_BYTES * 8 // (processor.vector_registers * processor.vector_bytes)
    tile_columns = smallest(strips * lanes.total, largest(columns, width))
    affordable = MOST_TASK_COST // (tile_columns * (depth + work_per_element(fusion.nest)))
    most_rows = smallest(_MOST_TILE_ROWS, largest(_REGISTER_ROWS, affordable))
    tile_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), _REGISTER_ROWS)
    tiling = Tiling.of(sizes, tile_rows, strips * lanes.total)
    return launch_config(
        Tiled(lanes, strips, loops),
        fusion,
        tiling.tiles,
        tile_rows * tile_columns,
        depth,
        tile_rows=tile_rows,
        **tiling._asdict(),
    )


class Tiled(NamedTuple):
    lanes: Lanes
    strips: int
    loops: ProductLoops

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Tile(body, task, self).emit())


class _Strip(NamedTuple):
    number: Value
    column: Value
    mask: Value


class _Tile:
    def __init__(self, body: CpuBody, task: Value, schedule: Tiled) -> None:
        self.body, self.out, self.lanes = body, body.out, schedule.lanes
        self.matrices = matrices = Matrices(body, task, schedule.loops, _LEAST_BITS)
        self.loops = loops = schedule.loops
        self.first_row, end_row = block(matrices.row_tile, body["tile_rows"], body["rows"])
        self.height = end_row - self.first_row
        self.strips = schedule.strips
        self.columns = block(matrices.column_tile, self.strips * self.lanes.total, body["columns"])
        self.panel = self._stack(self.strips * matrices.longest_run)
        self.running = self._stack(self.strips * _MOST_TILE_ROWS)
        # Elements of A are broadcast one by one, so they are first converted, or split into parts.
        converts_a = matrices.converts_a or matrices.parts == 2
        converts_a = len(loops.depth) > 1 or (converts_a and loops.a_along_depth)
        self.a_pitch = round_up(matrices.longest_run, self.lanes.width) + self.lanes.width
        self.a_rows = (
            self._stack(ceil_div(_REGISTER_ROWS * self.a_pitch, self.lanes.total)) * converts_a
        )
        self.totals = self._stack(self.strips * _MOST_TILE_ROWS) if matrices.compensates else []

    def _stack(self, rows: int) -> list[Pointer]:
        """With a row to spare, as a vector may start anywhere in the last."""
        parts, dtype = self.matrices.parts, self.matrices.dtype
        return [self.out.stack(dtype, (rows + 1) * self.lanes.total) for _ in range(parts)]

    def _get(self, arrays: list[Pointer], row: Value) -> Parts:
        return [read(self.out, x, row * self.lanes.total, self.lanes)[0] for x in arrays]

    def _put(self, arrays: list[Pointer], row: Value, values: Parts) -> None:
        for array, value in zip(arrays, values, strict=True):
            write(self.out, array, row * self.lanes.total, [value], self.lanes)

    def _each_strip(self, visit: Callable[[_Strip], None]) -> None:
        first, end = self.columns

        def one(number: Value) -> None:
            column = first + number * self.lanes.total
            visit(_Strip(number, column, self.out.first_lanes(end - column, self.lanes)))

        if self.strips == 1:
            one(const(0, INT64))
        else:
            self.out.loop(0, (end - first + (self.lanes.total - 1)) / self.lanes.total, 1, one)

    def _sums_at(self, strip: _Strip, row: Value) -> Value:
        return row * self.strips + strip.number

    def _panel_at(self, strip: _Strip, k: Value) -> Value:
        return strip.number * self.matrices.longest_run + k

    def emit(self) -> None:
        out, zero, run = self.out, const(0, INT64), self.matrices.longest_run
        sums = [*self.running, *self.totals]
        zeros = [const(0, self.matrices.dtype)] * len(sums)

        def clear(row: Value) -> None:
            self._each_strip(lambda strip: self._put(sums, self._sums_at(strip, row), zeros))

        def one_run(k: Value) -> None:
            length = minimum(self.body["depth"] - k, run)

            def six_rows(row: Value) -> None:
                if not self.loops.b_along_depth and len(self.loops.depth + self.loops.columns) == 2:
                    self._fetch_b(k + run, row)
                if self.a_rows:
                    self._copy_a(row, k, length)
                self._each_strip(lambda strip: self._multiply(strip, row, k, length))

            self._copy_b(k, length)
            out.loop(zero, self.height, _REGISTER_ROWS, six_rows)

        out.loop(zero, self.body["tile_rows"], 1, clear)
        if len(self.loops.columns) > 1:  # Lanes that no column fills must not hold subnormals.
            out.loop(
                zero,
                self.strips * run,
                1,
                lambda k: self._put(self.panel, k, zeros[: len(self.panel)]),
            )
        out.loop(zero, self.body["depth"], run, one_run)
        out.loop(zero, self.height, 1, lambda row: self._each_strip(lambda x: self._store(x, row)))

    def _fetch_b(self, start: Value, row: Value) -> None:
        """Some of the run from `start`, whose rows lie too far apart for the processor to guess."""
        share, width = _REGISTER_ROWS // 2, self.strips * self.lanes.total
        for access in self.matrices.b_accesses:
            for k in range(share):
                at = self.matrices.at(k=start + (row >> 1) + k, column=self.columns[0])
                index = self.body.offset(access, at, INT64)
                self.out.prefetch(self.body.pointers[access.slot], index, width)

    def _each_vector(self, strip: _Strip, visit: Callable[[Cursor, Value], None]) -> None:
        """A strip's columns, with their distance from its first. Each lies along a single loop."""
        out, loops, zero = self.out, self.loops.columns, const(0, INT64)
        if len(loops) == 1:
            at = self.matrices.at(column=strip.column)
            visit(Cursor(self.body, at, self.lanes, strip.mask), zero)
            return

        def run(first: Coordinates, done: Value, length: Value) -> None:
            def vector(step: Value, lanes: Lanes, mask: Value | None) -> None:
                at = {**self.matrices.at(), **first, loops[-1]: first[loops[-1]] + step}
                visit(Cursor(self.body, at, lanes, mask), done + step)

            out.sweep(zero, length, self.lanes.single, vector)

        stop = minimum(strip.column + self.lanes.total, self.columns[1])
        each_run(self.body, loops, strip.column, stop, run)

    def _copy_b(self, start: Value, length: Value) -> None:
        out, loops = self.out, self.loops
        if loops.b_along_depth and len(loops.depth) == 1:
            self._each_strip(lambda strip: self._copy_b_turned(strip, start, length))
            return

        def copy(strip: _Strip, columns: Cursor, skip: Value) -> None:
            # Several runs of columns share a row of the panel, so each leaves the others alone.
            mask = columns.mask if len(loops.columns) > 1 else None

            def run(first: Coordinates, done: Value, count: Value) -> None:
                def row(k: Value) -> None:
                    at = {**columns.at, **first, loops.depth[-1]: first[loops.depth[-1]] + k}
                    place = skip + self._panel_at(strip, done + k) * self.lanes.total
                    parts = self.matrices.b(columns._replace(at=at))
                    for array, part in zip(self.panel, parts, strict=True):
                        write(out, array, place, [part], columns.lanes, mask)

                out.loop(0, count, 1, row)

            each_run(self.body, loops.depth, start, start + length, run)

        self._each_strip(lambda strip: self._each_vector(strip, functools.partial(copy, strip)))

    def _copy_b_turned(self, strip: _Strip, start: Value, length: Value) -> None:
        """Where B's columns lie along memory: a square at a time, turned in registers."""
        out, lanes, zero = self.out, self.lanes.single, const(0, INT64)

        def square(skip: Value, k: Value, mask: Value | None) -> None:
            def column(lane: int) -> Parts:
                position = minimum(strip.column + skip + lane, self.body["columns"] - 1)
                at = self.matrices.at(k=start + k, column=position)
                return self.matrices.b(
                    Cursor(self.body, at, lanes, mask, along=self.loops.depth[0])
                )

            by_part = zip(*map(column, range(lanes.width)), strict=True)
            for array, registers in zip(self.panel, by_part, strict=True):
                for row, register in enumerate(out.turned(registers)):
                    place = skip + self._panel_at(strip, k) * self.lanes.total
                    write(out, array, place + row * self.lanes.total, [register], lanes)

        def squares(skip: Value) -> None:
            out.sweep(zero, length, lanes, lambda k, _, mask: square(skip, k, mask))

        out.loop(zero, self.lanes.total, lanes.width, squares)

    def _row_at(self, row: Value) -> Coordinates:
        """Rows past the last repeat it, and are never stored."""
        return self.matrices.at(row=self.first_row + minimum(row, self.height - 1))

    def _copy_a(self, first_row: Value, start: Value, length: Value) -> None:
        inner = self.loops.depth[-1]

        def run(first: Coordinates, done: Value, count: Value) -> None:
            def visit(k: Value, lanes: Lanes, mask: Value | None) -> None:
                for row in range(_REGISTER_ROWS):
                    at = {**self._row_at(first_row + row), **first, inner: first[inner] + k}
                    parts = self.matrices.a(Cursor(self.body, at, lanes, mask, along=inner))
                    for array, part in zip(self.a_rows, parts, strict=True):
                        write(self.out, array, done + k + row * self.a_pitch, [part], lanes)

            self.out.sweep(const(0, INT64), count, self.lanes.single, visit)

        each_run(self.body, self.loops.depth, start, start + length, run)

    def _multiply(self, strip: _Strip, first: Value, start: Value, length: Value) -> None:
        out, matrices, parts = self.out, self.matrices, self.matrices.parts
        rows = [first + offset for offset in range(_REGISTER_ROWS)]
        places = [self._sums_at(strip, row) for row in rows]

        def a(index: int, k: Value) -> Parts:
            copied = [read(out, array, k + index * self.a_pitch)[0] for array in self.a_rows]
            at = {**self._row_at(rows[index]), self.loops.depth[-1]: start + k}
            return copied or matrices.a(Cursor(self.body, at))

        def step(k: Value, *sums: Value) -> State:
            b = self._get(self.panel, self._panel_at(strip, k))
            after: list[Value] = []
            for index in range(_REGISTER_ROWS):
                after += multiply_add(sums[index * parts : (index + 1) * parts], a(index, k), b)
                out.emit(after)  # Row by row, so that one element of A is live at a time.
            return after

        before = [part for place in places for part in self._get(self.running, place)]
        sums = out.loop(0, length, 1, step, before, self.lanes)
        for index, place in enumerate(places):
            running = sums[index * parts : (index + 1) * parts]
            if matrices.compensates:
                totals, running = zip(
                    *map(compensate, self._get(self.totals, place), running), strict=True
                )
                self._put(self.totals, place, totals)
            self._put(self.running, place, running)

    def _store(self, strip: _Strip, row: Value) -> None:
        def store(columns: Cursor, skip: Value) -> None:
            def get(arrays: list[Pointer]) -> Parts:
                place = self._sums_at(strip, row) * self.lanes.total + skip
                return [read(self.out, array, place, columns.lanes)[0] for array in arrays]

            sums = get(self.running)
            if self.matrices.compensates:
                sums = [x + y for x, y in zip(get(self.totals), sums, strict=True)]
            cursor = columns._replace(at={**columns.at, **self.matrices.at(self.first_row + row)})
            cursor.store(self.body.nest.stores, self.matrices.anchors(sums))

        self._each_vector(strip, store)
