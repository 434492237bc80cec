"""Elementwise nests on the host with a load that runs across them. A task is a tile.

Such an operand is read along its own rows, transposed in registers and laid out on the stack. The
body then reads it from there as it would a dense operand.
"""

import math
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    block_range,
    each_task,
    interleaved,
    launch_config,
    task_elements,
    vector_width,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.body import Coordinates
from compiler.codegen.crossing import Crossing
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import minimum
from compiler.ir.sizes import ceil_div, smallest
from compiler.ir.value import Value

# At most this many operands are transposed. Any others are gathered.
MOST_STAGED = 4
# Thinner operands are read with a short stride, or as packed rows.
LEAST_SIDE = 5
_ROWS, _COLUMNS = 64, 64
# Transposing a square of registers takes side * log2(side) shuffles.
_MOST_SIDE = 16


def schedule(fusion: Fusion, crossing: Crossing, processor: Processor) -> LaunchConfig:
    rows, columns = fusion.extents[crossing.loop], fusion.extents[-1]
    task_rows = min(_ROWS, task_elements(fusion) // _COLUMNS)
    row_blocks, column_blocks = ceil_div(rows, task_rows), ceil_div(columns, _COLUMNS)
    planes = math.prod(x for loop, x in enumerate(fusion.extents[:-1]) if loop != crossing.loop)
    return launch_config(
        TiledMap(vector_width(fusion.nest, processor), crossing),
        fusion,
        planes * row_blocks * column_blocks,
        smallest(rows, task_rows) * smallest(columns, _COLUMNS),
        task_rows=task_rows,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
    )


class TiledMap(NamedTuple):
    width: int
    crossing: Crossing

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Tile(body, self, task).emit())


class _Tile:
    def __init__(self, body: CpuBody, schedule: TiledMap, task: Value) -> None:
        self.body, self.out, self.last = body, body.out, body.nest.rank - 1
        self.width, (self.across, self.accesses) = schedule
        rest, column_block = self.out.divide(task, "column_blocks")
        plane, row_block = self.out.divide(rest, "row_blocks")
        self.plane = body.coordinates(plane, [x for x in range(self.last) if x != self.across])
        self.rows = block_range(row_block, body["task_rows"], body.extent(self.across))
        self.columns = block_range(column_block, _COLUMNS, body.extent(self.last))

    def _at(self, row: Value, column: Value) -> Coordinates:
        return {**self.plane, self.across: row, self.last: column}

    def _place(self, row: Value, column: Value) -> Value:
        return (row - self.rows[0]) * _COLUMNS + (column - self.columns[0])

    def emit(self) -> None:
        body, out = self.body, self.out
        staged = {access: self._stage(access) for access in self.accesses}
        lanes = interleaved(body, self.width)
        lanes = Lanes(self.width, min(lanes.copies, _COLUMNS // self.width))

        def one_row(row: Value) -> None:
            def visit(column: Value, lanes: Lanes, mask: Value | None) -> None:
                cursor = Cursor(body, self._at(row, column), lanes, mask)

                def load(access: Access, displacement: Value | None) -> Parts:
                    if access not in staged:
                        return cursor.read(access, displacement)
                    return [
                        read(out, x, self._place(row, column), lanes)[0] for x in staged[access]
                    ]

                body.store(body.nest.stores, cursor, cursor.write, read=load)

            out.sweep(*self.columns, lanes, visit)

        out.loop(*self.rows, 1, one_row)

    def _stage(self, access: Access) -> list[Pointer]:
        out, pointer = self.out, self.body.pointers[access.slot]
        lanes = Lanes(min(_MOST_SIDE, out.processor.vector_bytes // pointer.part.itemsize))
        arrays = [out.stack(pointer.part, _ROWS * _COLUMNS) for _ in range(pointer.parts)]

        def square(row: Value, column: Value) -> None:
            mask = out.first_lanes(self.rows[1] - row, lanes)
            columns = [minimum(column + i, self.columns[1] - 1) for i in range(lanes.width)]
            cursors = [
                Cursor(self.body, self._at(row, x), lanes, mask, along=self.across) for x in columns
            ]
            by_part = zip(*(cursor.read(access) for cursor in cursors), strict=True)
            for array, registers in zip(arrays, by_part, strict=True):
                for i, register in enumerate(out.transposed(registers)):
                    write(out, array, self._place(row, column) + i * _COLUMNS, [register], lanes)

        def strip(column: Value) -> None:
            out.loop(*self.rows, lanes.width, lambda row: square(row, column))

        out.loop(*self.columns, lanes.width, strip)
        return arrays
