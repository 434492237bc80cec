"""Scatters on the host. A task owns a block of the result, and goes through all the updates.

So updates meet an element in their order, with any number of threads. Every task reads all the
positions, so there are only as many as the rest of the work pays for.
"""

from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    MOST_TASK_COST,
    block_range,
    each_run,
    each_task,
    interleaved,
    launch_config,
    vector_width,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import LEAST_WIDTH
from compiler.codegen.body import Coordinates
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.updates import ScatterOperands, updated
from compiler.dtypes import INT64
from compiler.ir.loops import Fusion
from compiler.ir.machine import convert, eq, minimum
from compiler.ir.sizes import ceil_div, largest, power_of_two_for, round_up, smallest
from compiler.ir.value import Value, const
from compiler.passes.scalar.cost import work_per_element

_TASK_ELEMENTS = 1 << 15
# These bound the number of columns in a task's block.
_NARROWEST, _WIDEST = 16, 8192
# A task passes over the others' updates, so it must have this many elements for each of them.
_LEAST_PER_UPDATE = 16
# Updates wait on the stack, this many at a time.
_BATCH = 64


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    nest, work = fusion.nest, work_per_element(fusion.nest)
    updates, columns = fusion.extent(reduced=True), fusion.extent(reduced=False)
    rows = fusion.size_named(ScatterOperands.of(nest).rows.attr)
    affordable = smallest(MOST_TASK_COST // (updates * work), _WIDEST)
    task_columns = smallest(columns, round_up(largest(1, affordable), _NARROWEST))
    column_blocks = ceil_div(columns, task_columns)
    elements = (rows + updates) * task_columns
    wanted = largest(1, elements // largest(_TASK_ELEMENTS, updates * _LEAST_PER_UPDATE))
    task_rows = ceil_div(rows, wanted)
    row_blocks = ceil_div(rows, task_rows)
    config = launch_config(
        Scatter(power_of_two_for(fusion.extents[-1], LEAST_WIDTH, vector_width(nest, processor))),
        fusion,
        row_blocks * column_blocks,
        0,
        updates=updates,
        columns=columns,
        task_rows=task_rows,
        task_columns=task_columns,
        column_blocks=column_blocks,
    )
    applied = ceil_div(updates, row_blocks) * task_columns
    copying = 2 * task_rows * task_columns
    return config._replace(task_cost=copying + (updates + applied) * work)


class Scatter(NamedTuple):
    width: int

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Task(body, self.width, task).emit())


class _Task:
    def __init__(self, body: CpuBody, width: int, task: Value) -> None:
        self.body, self.out, self.lanes = body, body.out, interleaved(body, width)
        self.operands = ScatterOperands.of(body.nest)
        self.rule = body.nest.find("scatter")[0].attr.of
        self.results = [body.pointers[store.access.slot] for store in body.nest.stores]
        self.along, self.across = body.nest.loops(reduced=True), body.nest.loops(reduced=False)
        self.origin = Cursor(body, dict.fromkeys(range(body.nest.rank), const(0, INT64)))
        row_block, column_block = self.out.divide(task, "column_blocks")
        self.rows = block_range(row_block, body["task_rows"], body[self.operands.rows.attr])
        self.columns = block_range(column_block, body["task_columns"], body["columns"])

    def emit(self) -> None:
        self._copy_tensor()
        if self.across:
            self.out.loop(0, self.body["updates"], _BATCH, self._batch_of_rows)
        else:
            each_run(self.body, self.along, const(0, INT64), self.body["updates"], self._elements)

    def _copy_tensor(self) -> None:
        """Copy or fill the task's block before it is updated. Whole rows go as one range."""
        body, out, tensor = self.body, self.out, self.operands.tensor
        (top, bottom), (left, right), columns = self.rows, self.columns, body["columns"]
        fill = body.instantiate(tensor, self.origin) if self.rule.is_filled else None

        def copy(index: Value, lanes: Lanes, mask: Value | None) -> None:
            values = fill or read(out, body.pointers[tensor[0].attr.of.slot], index, lanes, mask)
            for result in self.results:
                write(out, result, index, values, lanes, mask)

        def rows_from(row: Value) -> None:
            last = row + (together - 1)
            out.sweep(row * columns + left, last * columns + right, widest, copy)

        widest = Lanes(out.processor.vector_bytes // self.results[0].part.itemsize, 2)
        together = convert(eq(right - left, columns), INT64) * (bottom - top - 1) + 1
        out.loop(top, bottom, together, rows_from)

    def _is_own(self, position: Value) -> Value:
        top, bottom = (convert(x, position.dtype) for x in self.rows)
        return position - top < bottom - top

    def _apply(self, index: Value, update: Parts, lanes: Lanes, mask: Value | None = None) -> None:
        before = read(self.out, self.results[0], index, lanes, mask)
        after = updated(self.out, self.rule.update, before, update)
        for result in self.results:
            write(self.out, result, index, after, lanes, mask)

    def _batch_of_rows(self, first: Value) -> None:
        """Apply some updates of whole rows.

        Those in the task's block are listed first, as a branch on each would often be mispredicted.
        """
        body, out = self.body, self.out
        lists = [out.stack(INT64, _BATCH) for _ in ("numbers", "positions")]

        def consider(number: Value, listed: Value) -> list[Value]:
            row = Cursor(body, {**self.origin.at, **body.coordinates(number, self.along)})
            (position,) = body.instantiate([self.operands.position], row)
            for stack, value in zip(lists, (number, convert(position, INT64)), strict=True):
                write(out, stack, listed, [value])
            return [listed + convert(self._is_own(position), INT64)]

        end = minimum(first + _BATCH, body["updates"])
        (listed,) = out.loop(first, end, 1, consider, [const(0, INT64)])
        out.loop(0, listed, 1, lambda at: self._row(*(read(out, x, at)[0] for x in lists)))

    def _row(self, number: Value, position: Value) -> None:
        body, inner = self.body, self.across[-1]
        row, start = (
            body.coordinates(number, self.along),
            position * body["columns"] + self.columns[0],
        )

        def run(at: Coordinates, distance: Value, length: Value) -> None:
            def visit(step: Value, lanes: Lanes, mask: Value | None) -> None:
                cursor = Cursor(body, {**row, **at, inner: at[inner] + step}, lanes, mask)
                update = self.out.compute(body.instantiate(self.operands.update, cursor))
                self._apply(start + distance + step, update, lanes, mask)

            self.out.sweep(const(0, INT64), length, self.lanes, visit)

        each_run(body, self.across, *self.columns, run)

    def _elements(self, at: Coordinates, _distance: Value, length: Value) -> None:
        """Apply a run of updates of single elements, which are computed in vectors beforehand."""
        body, out, inner = self.body, self.out, self.along[-1]
        wanted = [self.operands.position, *self.operands.update]
        waiting = [out.stack(x.dtype, _BATCH) for x in wanted]

        def batch(first: Value) -> None:
            def compute(step: Value, lanes: Lanes, mask: Value | None) -> None:
                cursor = Cursor(body, {**at, inner: at[inner] + first + step}, lanes, mask)
                ahead = cursor.read_ahead(const(8 * _BATCH, INT64))
                values = out.compute(body.instantiate(wanted, cursor, read=ahead))
                for stack, value in zip(waiting, values, strict=True):
                    write(out, stack, step, [value], lanes)

            def apply(step: Value) -> None:
                position, *update = (read(out, stack, step)[0] for stack in waiting)
                index = convert(position, INT64)
                out.when(self._is_own(position), lambda: self._apply(index, update, UNIFORM))

            count = minimum(length - first, _BATCH)
            out.sweep(const(0, INT64), count, self.lanes, compute)
            out.loop(0, count, 1, apply)

        out.loop(0, length, _BATCH, batch)
