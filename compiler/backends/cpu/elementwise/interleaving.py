"""Elementwise nests on the host whose last loop is tiny, and whose loads run along the one before.

Such are a channel shuffle, a stack of a few tensors along a new last axis, and an image's colours
moved there. Each column is computed for a register's worth of rows, and they are interleaved.
"""

import math
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    block_range,
    each_task,
    launch_config,
    task_elements,
    vector_width,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.body import Coordinates
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import shuffle
from compiler.dtypes import FLOAT16, INT64
from compiler.ir.loops import Fusion
from compiler.ir.sizes import ceil_div, largest, smallest, surely_at_most
from compiler.ir.value import Value, const
from compiler.passes.scalar.cost import work_per_element

_MOST_COLUMNS, _LEAST_ROWS = 4, 8
# The body is written once for each column, and may take this many instructions in all.
_MOST_UNROLLED = 2000


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig | None:
    """The launch of an interleaving kernel, or None if the nest does not suit one."""
    nest, (*planes, rows, columns) = fusion.nest, (1, *fusion.extents)
    if nest.rank < 2 or not nest.has_dense_stores or any(x.args for x in nest.find("load")):
        return None
    steps = {x.step(-2) for x in nest.accesses if x.strided is not None}
    if 1 not in steps or None in steps or not surely_at_most(columns, _MOST_COLUMNS):
        return None
    # LLVM would move halves one at a time.
    is_simple = all(x.kind != "complex" and x is not FLOAT16 for x in nest.buffers)
    if not is_simple or surely_at_most(rows, _LEAST_ROWS - 1):
        return None
    if work_per_element(nest) * _MOST_COLUMNS > _MOST_UNROLLED:
        return None
    elements, planes_count = task_elements(fusion), math.prod(planes)
    task_rows, task_planes = elements // _MOST_COLUMNS, largest(1, elements // (rows * columns))
    row_blocks = ceil_div(rows, task_rows)
    return launch_config(
        Interleaved(vector_width(nest, processor), int(columns)),
        fusion,
        ceil_div(planes_count, task_planes) * row_blocks,
        smallest(planes_count, task_planes) * smallest(rows, task_rows) * columns,
        planes=planes_count,
        task_planes=task_planes,
        task_rows=task_rows,
        row_blocks=row_blocks,
    )


class Interleaved(NamedTuple):
    width: int
    columns: int

    def emit(self, body: CpuBody) -> None:
        out, along = body.out, body.nest.rank - 2

        def task(number: Value) -> None:
            def plane(index: Value) -> None:
                at = body.coordinates(index, range(along))
                start, stop = block_range(row_block, body["task_rows"], body.extent(along))
                out.loop(start, stop, self.width, lambda x: self._rows(body, at | {along: x}, stop))

            plane_block, row_block = out.divide(number, "row_blocks")
            out.loop(*block_range(plane_block, body["task_planes"], body["planes"]), 1, plane)

        each_task(body, task)

    def _rows(self, body: CpuBody, at: Coordinates, stop: Value) -> None:
        out, along, lanes = body.out, body.nest.rank - 2, Lanes(self.width)
        count, whole = stop - at[along], Lanes(self.width, self.columns)
        mask = out.first_lanes(count, lanes)
        points = [{**at, along + 1: const(column, INT64)} for column in range(self.columns)]
        cursors = [
            Cursor(body, x, lanes, mask, along=along, row_length=self.columns) for x in points
        ]
        by_column = [out.compute(body.instantiate(body.nest.results, x)) for x in cursors]
        results = Cursor(body, points[0], whole, out.first_lanes(count * self.columns, whole))
        for store, columns in zip(body.nest.stores, zip(*by_column, strict=True), strict=True):
            dtype, names = columns[0].dtype, [out.names(x, lanes)[0] for x in columns]
            registers = []
            for first in range(0, whole.total, self.width):
                places = [divmod(first + lane, self.columns) for lane in range(self.width)]
                merged, picks = names[0], [row for row, _ in places]
                for column, name in enumerate(names[1:], 1):
                    for lane, (row, own) in enumerate(places):
                        picks[lane] = self.width + row if own == column else picks[lane]
                    merged = shuffle(out, dtype, self.width, [merged, name], picks)
                    picks = list(range(self.width))
                registers.append(merged)
            results.write(store.access, [out.register(dtype, registers, self.width)])
