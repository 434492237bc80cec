"""Elementwise nests on the host. A task is a block of the two innermost loops."""

import math
from typing import NamedTuple

from compiler.backends.function import Lanes
from compiler.backends.host.processor import Processor
from compiler.backends.host.tasks import (
    TASK_ELEMENTS,
    Cursor,
    HostBody,
    block,
    each_task,
    interleaved,
    launching,
    streams,
    vector_width,
)
from compiler.backends.kernel import Coordinates, Launching, ceil_div
from compiler.backends.memory import Parts, read
from compiler.dtypes import INT32, INT64
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import convert, minimum
from compiler.ir.value import Value, const


def schedule(fusion: Fusion, processor: Processor) -> Launching:
    nest, width = fusion.nest, vector_width(fusion.nest, processor)
    *planes, rows, columns = (1, *fusion.extents)
    task_rows = max(1, TASK_ELEMENTS // columns)
    row_blocks, column_blocks = ceil_div(rows, task_rows), ceil_div(columns, TASK_ELEMENTS)
    return launching(
        Map(
            width,
            packs_rows=nest.rank > 1 and 2 * columns <= width,
            streaming=streams(fusion, width),
        ),
        fusion,
        math.prod(planes) * row_blocks * column_blocks,
        min(rows, task_rows) * min(columns, TASK_ELEMENTS),
        task_rows=task_rows,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
    )


class Map(NamedTuple):
    width: int
    packs_rows: bool
    streaming: bool

    def emit(self, body: HostBody) -> None:
        each_task(body, lambda task: self._task(body, task), self.streaming)

    def _task(self, body: HostBody, task: Value) -> None:
        out, last = body.out, body.nest.rank - 1
        if last == 0:
            self._row(body, {}, task)
            return
        rest, column_block = out.divide(task, "column_blocks")
        plane, row_block = out.divide(rest, "row_blocks")
        at = body.coordinates(plane, range(last - 1))
        start, stop = block(row_block, body["task_rows"], body.extent(last - 1))
        if self.packs_rows:
            self._short_rows(body, at, start, stop)
        else:
            out.loop(
                start, stop, 1, lambda row: self._row(body, at | {last - 1: row}, column_block)
            )

    def _row(self, body: HostBody, at: Coordinates, column_block: Value) -> None:
        last = body.nest.rank - 1

        def visit(column: Value, lanes: Lanes, mask: Value | None) -> None:
            Cursor(body, {**at, last: column}, lanes, mask, self.streaming).store(body.nest.stores)

        start, stop = block(column_block, TASK_ELEMENTS, body.extent(last))
        body.out.sweep(start, stop, interleaved(body, self.width), visit)

    def _short_rows(self, body: HostBody, plane: Coordinates, start: Value, stop: Value) -> None:
        """Several whole rows in each register, so that a broadcast is one fixed permute."""
        out, last, lanes = body.out, body.nest.rank - 1, Lanes(self.width)
        columns = body.extent(last)
        numbers, length = out.lane_numbers(lanes, INT32), convert(columns, INT32)
        lane_row = numbers / length
        lane_column = numbers - lane_row * length
        step = self.width / columns

        def visit(row: Value) -> None:
            rows = minimum(stop - row, step)
            at = {**plane, last - 1: row, last: const(0, INT64)}
            cursor = Cursor(body, at, lanes, out.first_lanes(rows * columns, lanes))

            def spread(access: Access) -> Parts:
                by_row, by_column = access.varies[-2:]
                if by_row == by_column:
                    return cursor.read(access)
                count, picks = (rows, lane_row) if by_row else (columns, lane_column)
                index, mask = body.offset(access, at, INT64), out.first_lanes(count, lanes)
                parts = read(out, body.pointers[access.slot], index, lanes, mask)
                return [out.permute(part, picks, lanes) for part in parts]

            body.store(body.nest.stores, spread, cursor.write)

        out.loop(start, stop, step, visit)
