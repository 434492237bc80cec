"""Matrix products on the host.

A task is a tall tile of the result, made of strips a few registers wide. For each run of the depth
it copies that much of B to the stack, where it stays in the first-level cache, and passes every row
of A over it: six rows and one strip at a time, with their sums in registers.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    MOST_TASK_COST,
    CpuBody,
    Cursor,
    block,
    each_task,
    launch_config,
)
from compiler.codegen.accumulators import compensate, multiply_add
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig, ceil_div, power_of_two_above
from compiler.codegen.memory import Parts, Pointer, read, write
from compiler.codegen.products import Matrices, Tiling, element_type, product_of
from compiler.dtypes import INT64
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import minimum
from compiler.ir.tensor import Transposes
from compiler.ir.value import Value, const
from compiler.passes.scalarise import work_per_element

_REGISTER_ROWS = 6
_MOST_TILE_ROWS = 32 * _REGISTER_ROWS
_LEAST_BITS = 16
# A run of B this wide takes 24 KiB.
_TILE_BYTES = 256


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    dtype, columns = element_type(fusion.nest), fusion.extents[-1]
    rows, depth, transposes = product_of(fusion)
    width = 8 * processor.vector_bytes // max(_LEAST_BITS, dtype.part.bits)
    width = min(width, max(4, power_of_two_above(columns)))
    most_copies = processor.vector_registers // (16 if dtype.kind == "complex" else 8)
    lanes = Lanes(width, min(most_copies, power_of_two_above(ceil_div(columns, width))))
    strips = _TILE_BYTES * 8 // (processor.vector_registers * processor.vector_bytes)
    tile_columns = min(strips * lanes.total, max(columns, width))
    row_cost = tile_columns * (depth + work_per_element(fusion.nest))
    most_rows = min(_MOST_TILE_ROWS, max(_REGISTER_ROWS, MOST_TASK_COST // row_cost))
    even_share = ceil_div(rows, ceil_div(rows, most_rows))
    tile_rows = ceil_div(even_share, _REGISTER_ROWS) * _REGISTER_ROWS
    tiling = Tiling.of(fusion, tile_rows, strips * lanes.total)
    return launch_config(
        Tiled(lanes, strips, transposes),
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
    transposes: Transposes

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Tile(body, task, self).emit())


class _Strip(NamedTuple):
    number: Value
    column: Value
    mask: Value


class _Tile:
    def __init__(self, body: CpuBody, task: Value, schedule: Tiled) -> None:
        self.body, self.out, self.lanes = body, body.out, schedule.lanes
        self.matrices = matrices = Matrices(body, task, schedule.transposes, _LEAST_BITS)
        self.first_row, end_row = block(matrices.row_tile, body["tile_rows"], body["rows"])
        self.height = end_row - self.first_row
        self.strips = schedule.strips
        self.columns = block(matrices.column_tile, self.strips * self.lanes.total, body["columns"])
        self.panel = self._stack(self.strips * matrices.longest_run)
        self.running = self._stack(self.strips * _MOST_TILE_ROWS)
        # Elements of A are broadcast one by one, so they are first converted, or split into parts.
        converts_a = (matrices.converts_a or matrices.parts == 2) and not matrices.transposes.a
        self.a_pitch = ceil_div(matrices.longest_run, self.lanes.width) * self.lanes.width
        self.a_rows = (
            self._stack(ceil_div(_REGISTER_ROWS * self.a_pitch, self.lanes.total)) * converts_a
        )
        self.totals = self._stack(self.strips * _MOST_TILE_ROWS) if matrices.compensates else []

    def _stack(self, rows: int) -> list[Pointer]:
        parts, dtype = self.matrices.parts, self.matrices.dtype
        return [self.out.stack(dtype, rows * self.lanes.total) for _ in range(parts)]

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
                if not self.matrices.transposes.b:
                    self._fetch_b(k + run, row)
                if self.a_rows:
                    self._copy_a(row, k, length)
                self._each_strip(lambda strip: self._multiply(strip, row, k, length))

            self._copy_b(k, length)
            out.loop(zero, self.height, _REGISTER_ROWS, six_rows)

        out.loop(zero, self.body["tile_rows"], 1, clear)
        out.loop(zero, self.body["depth"], run, one_run)
        out.loop(zero, self.height, 1, lambda row: self._each_strip(lambda x: self._store(x, row)))

    def _fetch_b(self, start: Value, row: Value) -> None:
        """Some of the run from `start`, whose rows lie too far apart for the processor to guess."""
        share, width = _REGISTER_ROWS // 2, self.strips * self.lanes.total
        for access in self.matrices.b_accesses:
            for k in range(share):
                index = self.matrices.index_in_b(access, start + (row >> 1) + k, self.columns[0])
                self.out.prefetch(self.body.pointers[access.slot], index, width)

    def _copy_b(self, start: Value, length: Value) -> None:
        out, matrices, pointers = self.out, self.matrices, self.body.pointers

        def row(strip: _Strip, k: Value) -> None:
            def load(access: Access) -> Parts:
                index = matrices.index_in_b(access, start + k, strip.column)
                return read(out, pointers[access.slot], index, self.lanes, strip.mask)

            self._put(self.panel, self._panel_at(strip, k), matrices.b(load))

        def element(strip: _Strip, lane: Value, k: Value) -> None:
            column = minimum(strip.column + lane, self.body["columns"] - 1)
            parts = matrices.b(
                lambda x: read(out, pointers[x.slot], matrices.index_in_b(x, start + k, column))
            )
            for array, part in zip(self.panel, parts, strict=True):
                write(out, array, lane + self._panel_at(strip, k) * self.lanes.total, [part])

        def columns(strip: _Strip) -> None:
            def column(lane: Value) -> None:
                out.loop(0, length, 1, lambda k: element(strip, lane, k))

            out.loop(const(0, INT64), self.lanes.total, 1, column)

        if matrices.transposes.b:
            self._each_strip(columns)
        else:
            out.loop(0, length, 1, lambda k: self._each_strip(lambda strip: row(strip, k)))

    def _read_a(
        self, row: Value, k: Value, lanes: Lanes = UNIFORM, mask: Value | None = None
    ) -> Parts:
        """Rows past the last repeat it, and are never stored."""
        matrices, source = self.matrices, self.first_row + minimum(row, self.height - 1)
        return matrices.a(
            lambda x: read(
                self.out, self.body.pointers[x.slot], matrices.index_in_a(x, source, k), lanes, mask
            )
        )

    def _copy_a(self, first: Value, start: Value, length: Value) -> None:
        def visit(k: Value, lanes: Lanes, mask: Value | None) -> None:
            for row in range(_REGISTER_ROWS):
                parts = self._read_a(first + row, start + k, lanes, mask)
                for array, part in zip(self.a_rows, parts, strict=True):
                    write(self.out, array, k + row * self.a_pitch, [part], lanes)

        self.out.sweep(const(0, INT64), length, self.lanes.single, visit)

    def _multiply(self, strip: _Strip, first: Value, start: Value, length: Value) -> None:
        out, matrices, parts = self.out, self.matrices, self.matrices.parts
        rows = [first + offset for offset in range(_REGISTER_ROWS)]
        places = [self._sums_at(strip, row) for row in rows]

        def a(index: int, k: Value) -> Parts:
            copied = [read(out, array, k + index * self.a_pitch)[0] for array in self.a_rows]
            return copied or self._read_a(rows[index], start + k)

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
        place = self._sums_at(strip, row)
        sums = self._get(self.running, place)
        if self.matrices.compensates:
            sums = [x + y for x, y in zip(self._get(self.totals, place), sums, strict=True)]
        nest = self.body.nest
        at = {**self.matrices.row_coordinates(self.first_row + row), nest.rank - 1: strip.column}
        Cursor(self.body, at, self.lanes, strip.mask).store(
            nest.stores, self.matrices.anchors(sums)
        )
