"""Elementwise nests on the host. A task is a block of the two innermost loops."""

import math
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    CpuBody,
    Cursor,
    block,
    each_task,
    interleaved,
    launch_config,
    streams,
    task_elements,
    vector_width,
)
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import Coordinates, LaunchConfig, ceil_div
from compiler.codegen.memory import Parts, Pointer, read, write
from compiler.dtypes import INT64, sized
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import convert, select
from compiler.ir.value import Value, const

# Rows of fewer registers than this would waste much of their last one.
_SHORT_ROW = 4


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    nest, width = fusion.nest, vector_width(fusion.nest, processor)
    *planes, rows, columns = (1, *fusion.extents)
    packs_rows = nest.rank > 1 and columns < _SHORT_ROW * width
    elements = task_elements(nest)
    task_rows = max(1, elements // columns)
    if packs_rows:
        task_rows = ceil_div(task_rows, width) * width
    row_blocks, column_blocks = ceil_div(rows, task_rows), ceil_div(columns, elements)
    return launch_config(
        Map(width, packs_rows, streams(fusion, width, flat_loops=1 + packs_rows)),
        fusion,
        math.prod(planes) * row_blocks * column_blocks,
        min(rows, task_rows) * min(columns, elements),
        task_rows=task_rows,
        task_columns=elements,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
    )


class Map(NamedTuple):
    width: int
    packs_rows: bool
    streaming: bool

    def emit(self, body: CpuBody) -> None:
        row_numbers = _row_numbers(body, self.width) if self.packs_rows else None
        each_task(body, lambda task: self._task(body, task, row_numbers), self.streaming)

    def _task(self, body: CpuBody, task: Value, row_numbers: Pointer | None) -> None:
        out, last = body.out, body.nest.rank - 1
        if last == 0:
            self._row(body, {}, task)
            return
        rest, column_block = out.divide(task, "column_blocks")
        plane, row_block = out.divide(rest, "row_blocks")
        at = body.coordinates(plane, range(last - 1))
        start, stop = block(row_block, body["task_rows"], body.extent(last - 1))
        if row_numbers:
            _PackedRows(body, self, at, start, stop, row_numbers).emit()
        else:
            out.loop(
                start, stop, 1, lambda row: self._row(body, at | {last - 1: row}, column_block)
            )

    def _row(self, body: CpuBody, at: Coordinates, column_block: Value) -> None:
        last = body.nest.rank - 1

        def visit(column: Value, lanes: Lanes, mask: Value | None) -> None:
            Cursor(body, {**at, last: column}, lanes, mask, self.streaming).store(body.nest.stores)

        start, stop = block(column_block, body["task_columns"], body.extent(last))
        body.out.sweep(start, stop, interleaved(body, self.width), visit)


def _row_numbers(body: CpuBody, width: int) -> Pointer:
    """Read from a column's place, it gives how many rows further on each lane is."""
    out, columns = body.out, body.extent(body.nest.rank - 1)
    dtype = sized("unsigned", 8 * out.processor.vector_bytes // width)
    table = out.stack(dtype, (_SHORT_ROW + 1) * width)

    def put(place: Value, row: Value, column: Value) -> State:
        write(out, table, place, [convert(row, dtype)])
        goes_on = column + 1 < columns
        return [select(goes_on, row, row + 1), select(goes_on, column + 1, 0)]

    out.loop(0, columns + width, 1, put, [const(0, INT64)] * 2)
    return table


class _PackedRows:
    """Short rows as one flat run, so that every lane is used.

    An operand that all rows share is laid out repeatedly on the stack, and one that has an element
    for each row is spread by a permute.
    """

    def __init__(
        self,
        body: CpuBody,
        schedule: Map,
        plane: Coordinates,
        start: Value,
        stop: Value,
        row_numbers: Pointer,
    ) -> None:
        self.body, self.out, self.last = body, body.out, body.nest.rank - 1
        self.at, self.rows = {**plane, self.last - 1: start}, stop - start
        self.lanes, self.streaming = interleaved(body, schedule.width), schedule.streaming
        self.columns, self.row_numbers = body.extent(self.last), row_numbers
        accesses = dict.fromkeys(load.attr.of for load in body.nest.find("load"))
        self.repeated = {x: self._repeat(x) for x in accesses if x.varies[-2:] == (False, True)}

    def emit(self) -> None:
        self.out.sweep(const(0, INT64), self.rows * self.columns, self.lanes, self._visit)

    def _repeat(self, access: Access) -> Pointer:
        """The row's last register goes first, so what it holds past the end is overwritten."""
        out, pointer, lanes = self.out, self.body.pointers[access.slot], self.lanes.single
        table = out.stack(pointer.dtype, (_SHORT_ROW + 1) * lanes.width + self.lanes.total)
        first = self.body.offset(access, {**self.at, self.last: const(0, INT64)}, INT64)

        def copy_piece(step: Value) -> None:
            column = (self.columns - 1 & -lanes.width) - step
            mask = out.first_lanes(self.columns - column, lanes)
            piece = read(out, pointer, first + column, lanes, mask)
            end = self.columns + self.lanes.total
            out.loop(column, end, self.columns, lambda at: write(out, table, at, piece, lanes))

        out.loop(0, self.columns, lanes.width, copy_piece)
        return table

    def _row_and_column(self, place: Value) -> tuple[Value, Value]:
        """A task is short enough for this rounded reciprocal to divide exactly."""
        row = place * ((1 << 32) / self.columns + 1) >> 32
        return row, place - row * self.columns

    def _visit(self, place: Value, lanes: Lanes, mask: Value | None) -> None:
        cursor = Cursor(self.body, {**self.at, self.last: place}, lanes, mask, self.streaming)

        def load(access: Access) -> Parts:
            if access in self.repeated:
                return read(self.out, self.repeated[access], self._row_and_column(place)[1], lanes)
            if access.varies[-2:] != (True, False):
                return cursor.read(access)
            skips = range(0, lanes.total, lanes.width)
            copies = zip(*(self._spread(access, place + skip) for skip in skips), strict=True)
            return [self.out.join(part, lanes.single) for part in copies]

        self.body.store(self.body.nest.stores, load, cursor.write)

    def _spread(self, access: Access, place: Value) -> Parts:
        out, lanes = self.out, self.lanes.single
        row, column = self._row_and_column(place)
        index, mask = (
            self.body.offset(access, self.at, INT64),
            out.first_lanes(self.rows - row, lanes),
        )
        parts = read(out, self.body.pointers[access.slot], index + row, lanes, mask)
        (picks,) = read(out, self.row_numbers, column, lanes)
        return [out.permute(part, picks, lanes) for part in parts]
