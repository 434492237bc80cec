"""Elementwise nests on the host. A task is a block of the two innermost loops."""

import math
from typing import NamedTuple

from compiler.backends.cpu.elementwise import interleaving, tiles
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    block_range,
    bypasses_cache,
    each_task,
    interleaved,
    launch_config,
    task_elements,
    vector_width,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.body import Coordinates
from compiler.codegen.crossing import find_crossing
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT64, sized
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import convert, select
from compiler.ir.sizes import (
    ceil_div,
    largest,
    power_of_two_for,
    round_up,
    smallest,
    surely_at_most,
)
from compiler.ir.value import Value, const

# Rows of fewer registers than this would waste much of their last one.
_SHORT_ROW = 4
# A gather loads one element at a time, so more lanes would only make more code.
_GATHER_WIDTH = 16


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    if crossing := find_crossing(fusion, tiles.MOST_STAGED, tiles.LEAST_SIDE):
        return tiles.schedule(fusion, crossing, processor)
    if config := interleaving.schedule(fusion, processor):
        return config
    *planes, rows, columns = (1, *fusion.extents)
    chosen, elements = _choose(fusion, processor), task_elements(fusion)
    task_rows = largest(1, elements // columns)
    if chosen.packs_rows:
        task_rows = round_up(task_rows, chosen.width)
        elements = max(elements, _SHORT_ROW * chosen.width)
    row_blocks, column_blocks = ceil_div(rows, task_rows), ceil_div(columns, elements)
    return launch_config(
        chosen,
        fusion,
        math.prod(planes) * row_blocks * column_blocks,
        smallest(rows, task_rows) * smallest(columns, elements),
        task_rows=task_rows,
        task_columns=elements,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
    )


def _choose(fusion: Fusion, processor: Processor) -> "Map":
    nest, width, columns = fusion.nest, vector_width(fusion.nest, processor), fusion.extents[-1]
    if not nest.has_dense_stores:
        lies_in_rows = all(store.access.step(-1) == 1 for store in nest.stores)
        width = min(width, _GATHER_WIDTH) if lies_in_rows else 1
        return Map(width, unrolls=False, packs_rows=False, streaming=False)
    steps = [x.step(-1) for x in nest.accesses if x.strided is not None and any(x.varies[-2:])]
    # Packed rows gather any operand that is not dense, which pays only for the very shortest.
    longest_packed = _SHORT_ROW * width - 1 if not steps else 4 if None in steps else 2
    packs_rows = nest.rank > 1 and surely_at_most(columns, longest_packed)
    unrolls = True
    if None in steps or (packs_rows and steps):
        # Along a long row, several gathers at once hide each other's waits.
        width = min(width, _GATHER_WIDTH)
        unrolls = not packs_rows and not surely_at_most(columns, 8 * width)
    elif steps and nest.rank > 1 and surely_at_most(columns, width):
        width, unrolls = power_of_two_for(columns, 4, width), False
    return Map(width, unrolls, packs_rows, bypasses_cache(fusion, width, flat_loops=1 + packs_rows))


class Map(NamedTuple):
    width: int
    # Whether a trip takes several registers.
    unrolls: bool
    # Whether short rows are taken together, as one flat run.
    packs_rows: bool
    # Whether the stores bypass the cache.
    streaming: bool

    def emit(self, body: CpuBody) -> None:
        row_numbers = _row_numbers(body, self.width) if self.packs_rows else None
        each_task(body, lambda task: self._task(body, task, row_numbers), self.streaming)

    def lanes(self, body: CpuBody) -> Lanes:
        return interleaved(body, self.width) if self.unrolls else Lanes(self.width)

    def _task(self, body: CpuBody, task: Value, row_numbers: Pointer | None) -> None:
        out, last = body.out, body.nest.rank - 1
        if last == 0:
            self._row(body, {}, task)
            return
        rest, column_block = out.divide(task, "column_blocks")
        plane, row_block = out.divide(rest, "row_blocks")
        at = body.coordinates(plane, range(last - 1))
        start, stop = block_range(row_block, body["task_rows"], body.extent(last - 1))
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

        start, stop = block_range(column_block, body["task_columns"], body.extent(last))
        if self.width == 1:
            body.out.loop(start, stop, 1, lambda column: visit(column, UNIFORM, None))
        else:
            body.out.sweep(start, stop, self.lanes(body), visit)


def _row_numbers(body: CpuBody, width: int) -> Pointer:
    """A table that, read from a column's place, gives how many rows further on each lane is."""
    out, columns = body.out, body.extent(body.nest.rank - 1)
    dtype = sized("unsigned", min(64, 8 * out.processor.vector_bytes // width))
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
    for each row is spread by a permute. One that is not dense is gathered.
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
        self.lanes, self.streaming = schedule.lanes(body), schedule.streaming
        self.columns, self.row_numbers = body.extent(self.last), row_numbers
        accesses = [access for access in body.nest.accesses if access.strided is None]
        self.repeated = {x: self._repeat(x) for x in accesses if x.varies[-2:] == (False, True)}

    def emit(self) -> None:
        self.out.sweep(const(0, INT64), self.rows * self.columns, self.lanes, self._visit)

    def _repeat(self, access: Access) -> Pointer:
        """A table on the stack that repeats the one row of an operand.

        The row's last register goes first, so what that holds past the row's end is overwritten.
        """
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
        """Divide a place by the row's length. In so short a task, a reciprocal is exact."""
        row = place * ((1 << 32) / self.columns + 1) >> 32
        return row, place - row * self.columns

    def _visit(self, place: Value, lanes: Lanes, mask: Value | None) -> None:
        cursor = Cursor(self.body, {**self.at, self.last: place}, lanes, mask, self.streaming)

        each_lane = Cursor(self.body, self._lane_points(place, lanes), lanes, mask, along=None)

        def load(access: Access, displacement: Value | None) -> Parts:
            if access in self.repeated:
                return read(self.out, self.repeated[access], self._row_and_column(place)[1], lanes)
            if access.strided is not None and any(access.varies[-2:]):
                return each_lane.read(access, displacement)
            if access.varies[-2:] != (True, False):
                return cursor.read(access, displacement)
            skips = range(0, lanes.total, lanes.width)
            copies = zip(*(self._spread(access, place + skip) for skip in skips), strict=True)
            return [self.out.join(part, lanes.single) for part in copies]

        self.body.store(self.body.nest.stores, each_lane, cursor.write, read=load)

    def _lane_points(self, place: Value, lanes: Lanes) -> Coordinates:
        """Each lane's own row and column. Nothing is written for them unless they are used."""
        places = place + self.out.lane_numbers(lanes, INT64)
        rows, columns = self._row_and_column(places)
        return {**self.at, self.last - 1: self.at[self.last - 1] + rows, self.last: columns}

    def _spread(self, access: Access, place: Value) -> Parts:
        """One register of an operand that has an element for each row."""
        out, lanes = self.out, self.lanes.single
        row, column = self._row_and_column(place)
        index, mask = (
            self.body.offset(access, self.at, INT64),
            out.first_lanes(self.rows - row, lanes),
        )
        parts = read(out, self.body.pointers[access.slot], index + row, lanes, mask)
        (picks,) = read(out, self.row_numbers, column, lanes)
        return [out.permute(part, picks, lanes) for part in parts]
