"""Products with packed weights that take a whole strip of them at a time, and not a block.

Those are the products of bytes, whose exact sums stay in registers for the whole depth, and those
of floats that are too shallow to need compensation. Rows go straight on to the work that is fused
after them. A task is a block of rows and of strips.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    block_range,
    each_run,
    each_task,
    each_vector,
    even_share,
    launch_config,
    outgrows_caches,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.register_tiles import (
    multiply_add_groups,
    outer_products,
    pointer_to,
)
from compiler.codegen.accumulators import LONGEST_RUN
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.products import ProductLoops
from compiler.dtypes import INT32, INT64, UINT8
from compiler.ir.loops import Fusion, accesses_under
from compiler.ir.machine import eq, minimum, select
from compiler.ir.rewrite import walk
from compiler.ir.sizes import ceil_div, largest, round_up, smallest, surely_at_most, surely_multiple
from compiler.ir.value import Value, const
from compiler.passes.scalar.cost import work_per_element

# This many rows of sums keep two multipliers busy. More would leave no register for their
# addresses.
_MOST_HEIGHT = 8
_MOST_TASK_ROWS = 480
# A task's rows are read once for each strip, so they should fit the second cache together.
_MOST_TASK_BYTES = 256 * 1024
# In instructions for each lane, a task needs the first number to hide its own set-up, and is better
# shared above the second.
_LEAST_TASK_COST, _MOST_TASK_COST = 1 << 18, 1 << 24
_TASKS_WANTED = 16
# A is prefetched this many register tiles ahead.
_PASSES_AHEAD = 4
# With fewer rows, reading the weights takes the time, and blocks prefetch them better. Where a
# name hides the number of rows, only shallow weights are taken in strips.
_LEAST_FLOAT_ROWS, _SHALLOW = 32, 256
# A deeper strip and the next one, which is being prefetched, would crowd the second cache.
_MOST_FLOAT_RUNS = 12
# The rows of a layer that is this tall are shared out as the next layer's will be, unless its
# weights are this many times the larger.
_TALL, _WIDER = 128, 4

_ZERO = const(0, INT64)


def suits_floats(fusion: Fusion, loops: ProductLoops) -> bool:
    """Whether a packed product has many rows, few runs, and operands that are plain loads."""
    product, (_, rows, depth, _) = fusion.nest.find("dot")[0], loops.sizes(fusion)
    if any(x.op != "load" or x.args for x in product.args) or not loops.a_along_depth:
        return False
    strided, inner = product.args[0].attr.of.strided, fusion.extents[loops.depth[-1]]
    is_shallow = surely_at_most(depth, _SHALLOW) and not surely_at_most(rows, _LEAST_FLOAT_ROWS - 1)
    if (strided and strided.limit) or not (is_shallow or surely_at_most(_LEAST_FLOAT_ROWS, rows)):
        return False
    return surely_at_most(depth // inner * ceil_div(inner, LONGEST_RUN), _MOST_FLOAT_RUNS)


def schedule(
    fusion: Fusion, processor: Processor, lanes: Lanes, last_strip: int = 0
) -> LaunchConfig:
    """The launch of a product in strips.

    Only `last_strip` registers of the last strip are multiplied, unless that is 0.
    """
    is_float = fusion.nest.find("dot")[0].dtype.kind == "float"
    loops = ProductLoops.of(fusion.nest)
    # Each block of columns that has an A of its own is a product of its own, as in a batch.
    (a,) = accesses_under(fusion.nest.find("dot")[0].args[:1])
    blocks = tuple(loop for loop in loops.columns if a.varies[loop])
    loops = loops._replace(batches=loops.batches + blocks, columns=loops.columns[len(blocks) :])
    batches, rows, depth, columns = loops.sizes(fusion)
    # Beside the sums there is a step of B and a word of A, and without VNNI their products.
    free = processor.vector_registers - lanes.copies - 1 - (not (is_float or processor.has_vnni))
    height, strips = min(_MOST_HEIGHT, free // lanes.copies), ceil_div(columns, lanes.total)
    # The images of classifiers are multiples of 7 pixels wide.
    height = 7 if height > 7 and surely_multiple(rows, 7) else height
    heights = (height,) if surely_multiple(rows, height) else (height, 4, 2, 1)
    row_cost = lanes.total * (depth + work_per_element(fusion.nest))
    share = batches * largest(rows, height) * strips * row_cost // _TASKS_WANTED
    cost = smallest(largest(share, _LEAST_TASK_COST), _MOST_TASK_COST)
    # Threads share out the longer side of the result, so that each reads only half of the larger
    # operand. Tasks are then as long as they can be along the other side.
    least_rows = smallest(columns, largest(_TALL, columns // _WIDER)) if is_float else columns
    # This is 0 or 1 and not a bool, so that one plan serves both choices.
    by_rows = smallest(1, rows // least_rows)
    strips_for_rows = by_rows * (strips - 1) + 1
    most_rows = smallest(
        _MOST_TASK_ROWS,
        _MOST_TASK_BYTES // (INT32.itemsize * depth) + 12 * height,
        largest(cost // (strips_for_rows * row_cost), 4 * height),
    )
    task_rows = round_up(even_share(rows, most_rows), height)
    task_strips = smallest(strips, largest(1, (2 * cost - 1) // (task_rows * row_cost)))
    task_strips = by_rows * task_strips + (1 - by_rows) * ceil_div(task_strips, 2)
    row_tiles, column_tiles = ceil_div(rows, task_rows), ceil_div(strips, task_strips)
    return launch_config(
        Strips(
            lanes,
            heights if loops.rows else (1,),
            last_strip,
            surely_multiple(columns, lanes.total),
            is_float and outgrows_caches(rows * largest(depth, columns)),
            loops,
        ),
        fusion,
        batches * row_tiles * column_tiles,
        # A few rows wait for their weights as long as a whole tile takes.
        largest(smallest(rows, task_rows), height) * task_strips * lanes.total,
        depth,
        rows=rows,
        depth=depth,
        columns=columns,
        task_rows=task_rows,
        task_columns=task_strips * lanes.total,
        by_rows=by_rows,
        batches=batches,
        inner_tiles=by_rows * column_tiles + (1 - by_rows) * row_tiles,
    )


class Strips(NamedTuple):
    lanes: Lanes
    # The rows whose sums are in registers together, and the fewer that may end a task.
    heights: tuple[int, ...]
    last_strip: int
    has_whole_strips: bool
    # Whether later rows of A and of the result are prefetched.
    prefetches_rows: bool
    loops: ProductLoops

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Task(body, task, self).emit())


class _Task:
    def __init__(self, body: CpuBody, task: Value, schedule: Strips) -> None:
        self.body, self.out, self.schedule = body, body.out, schedule
        self.lanes, self.loops, out = schedule.lanes, schedule.loops, body.out
        (self.product,) = body.nest.find("dot")
        self.a, self.b = (accesses_under([x])[0] for x in self.product.args)
        tile, batch = out.divide(task, "batches")
        self.batch = body.coordinates(batch, self.loops.batches)
        outer, inner = out.divide(tile, "inner_tiles")
        by_rows = eq(body["by_rows"], 1)
        self.first_row, self.end_row = block_range(
            select(by_rows, outer, inner), body["task_rows"], body["rows"]
        )
        self.columns = block_range(
            select(by_rows, inner, outer), body["task_columns"], body["columns"]
        )
        height, self.step_bytes = (
            schedule.heights[0],
            self.lanes.total * self.product.dtype.itemsize,
        )
        self.sums = out.stack(self.product.dtype, (height + 1) * self.lanes.total)
        self.row_starts = out.stack(INT64, _MOST_TASK_ROWS + _MOST_HEIGHT)

        # While it passes over one panel, a task prefetches the next, by this many bytes a step.
        passes = (self.end_row - self.first_row + (height - 1)) / height
        self.prefetch_stride = (passes + (self.step_bytes - 1)) / passes
        out.emit([self.prefetch_stride])

    def emit(self) -> None:
        if len(self.loops.rows) > 1:
            self._find_rows()
        narrow = Lanes(self.lanes.width, self.schedule.last_strip)

        def strip(column: Value) -> None:
            whole = functools.partial(self._strip, column, self.lanes)
            if narrow.copies:
                is_whole = column + narrow.total < self.body["columns"]
                self.out.when(is_whole, whole, lambda: self._strip(column, narrow))
            else:
                whole()

        self.out.loop(*self.columns, self.lanes.total, strip)

    def _find_rows(self) -> None:
        """List where each row of A starts, which would take a convolution divisions each time."""
        last = self.loops.rows[-1]

        def run(first: Coordinates, done: Value, length: Value) -> None:
            def one(step: Value) -> None:
                at = {**self.batch, **first, last: first[last] + step}
                write(self.out, self.row_starts, done + step, [self._offset(at)])

            self.out.loop(0, length, 1, one)

        each_run(self.body, self.loops.rows, self.first_row, self.end_row, run)

    def _offset(self, at: Coordinates) -> Value:
        return self.body.offset(
            self.a, {**dict.fromkeys(range(self.body.nest.rank), _ZERO), **at}, INT64
        )

    def _row_start(self, row: Value) -> Value:
        if len(self.loops.rows) > 1:
            return read(self.out, self.row_starts, row - self.first_row)[0]
        return self._offset({**self.batch, **dict.fromkeys(self.loops.rows, row)})

    def _strip(self, column: Value, lanes: Lanes) -> None:
        out, mask = self.out, None
        if not self.schedule.has_whole_strips:
            mask = out.first_lanes(self.columns[1] - column, lanes)

        def some_rows(row: Value) -> State:
            def multiply(height: int, *lower: int) -> State:
                """Multiply rows at the tallest of these heights that fits, and give that height."""

                def at_height() -> State:
                    self._multiply(row, column, height, lanes)
                    return [const(height, INT64)]

                if not lower:
                    return at_height()
                return out.when(row + height <= self.end_row, at_height, lambda: multiply(*lower))

            (count,) = multiply(*self.schedule.heights)
            out.loop(_ZERO, count, 1, lambda offset: self._store(row, offset, column, lanes, mask))
            return [row + count]

        out.repeat(self.first_row, lambda row: row < self.end_row, some_rows, (), UNIFORM)

    def _multiply(self, row: Value, column: Value, height: int, lanes: Lanes) -> None:
        """Multiply some rows by a strip, and leave their sums on the stack."""
        out, body, dtype, pitch = self.out, self.body, self.product.dtype, self.lanes.total
        *outer, inner = self.loops.depth
        image, group = body.pointers[self.a.slot], self.product.attr.of.group
        starts = [pointer_to(out, image, self._row_start(row + x)) for x in range(height)]
        packed = body.pointers[self.b.slot]
        words, per_word = packed._replace(dtype=dtype), dtype.itemsize // packed.dtype.itemsize
        panel = body.offset(self.b, self.batch, INT64) / per_word + column * body["depth"]
        add = functools.partial(multiply_add_groups, out, group) if group > 1 else None
        zeros, is_float = [const(0, dtype)] * height, dtype.kind == "float"

        def run(first: Value, skip: Value, length: Value, *sums: Value) -> State:
            """Add the steps from `first` that lie along memory, `skip` elements into each row."""
            rows = [pointer_to(out, x, skip) if outer or is_float else x for x in starts]
            steps = pointer_to(out, words, panel + first * pitch)

            def a(offset: int, k: Value) -> Parts:
                return read(out, rows[offset]._replace(dtype=dtype), k)

            def b(k: Value) -> Parts:
                return read(out, steps, k * pitch, lanes)

            # Narrower strips than the registers allow are the only ones of their product.
            has_more = self.lanes.copies > 2 or (is_float and not out.processor.has_avx512)
            prefetchers = [self._prefetcher(row, panel, first)] if has_more else []
            if self.schedule.prefetches_rows and self.a.strided is None and not self.loops.batches:
                later = (row + _PASSES_AHEAD * height) * body["depth"]
                ahead = pointer_to(out, image, later + first * height)
                prefetchers.append(lambda k: out.prefetch(ahead, k * height, 1))

            def prefetch(k: Value) -> None:
                for prefetcher in prefetchers:
                    prefetcher(k)

            return outer_products(out, sums, height, lanes, length, a, b, add, prefetch)

        def keep(sums: State, adding: bool = False) -> None:
            for offset, own in enumerate(sums):
                place = const(offset * pitch, INT64)
                total = read(out, self.sums, place, lanes)[0] + own if adding else own
                write(out, self.sums, place, [total], lanes)

        def in_runs(first: Value, skip: Value, length: Value) -> State:
            """As `run`, but in runs short enough for a float's error bound."""

            def one(done: Value) -> None:
                sums = run(first + done, skip + done, minimum(length - done, LONGEST_RUN), *zeros)
                out.when(first + done > 0, lambda: keep(sums, adding=True), lambda: keep(sums))

            return out.loop(_ZERO, length, LONGEST_RUN, one)

        def along(loops: list[int], at: Coordinates, runs: Value, *sums: Value) -> State:
            if not loops:
                skip, length = self._offset(at) - self._offset({}), body.extent(inner)
                return (in_runs if is_float else run)(runs * length, skip, length, *sums)

            def trip(index: Value, *sums: Value) -> State:
                done = runs * body.extent(loops[0]) + index
                return along(loops[1:], {**at, loops[0]: index}, done, *sums)

            return out.loop(0, body.extent(loops[0]), 1, trip, sums, lanes)

        keep(along(outer, {}, _ZERO, *([] if is_float else zeros)))

    def _prefetcher(self, row: Value, panel: Value, first: Value) -> Callable[[Value], None]:
        """What prefetches the next panel at each step, since weights come from far memory."""
        out, depth, stride = self.out, self.body["depth"], self.prefetch_stride
        done = (row - self.first_row) / self.schedule.heights[0] * depth + first
        weights = self.body.pointers[self.b.slot]._replace(dtype=UINT8)
        following = panel * self.product.dtype.itemsize + depth * self.step_bytes
        start = pointer_to(out, weights, following + done * stride)
        return lambda k: out.prefetch(start, k * stride, 1)

    def _store(
        self, row: Value, offset: Value, column: Value, lanes: Lanes, mask: Value | None
    ) -> None:
        body, rows = self.body, self._point(row + offset, self.loops.rows)

        def store(columns: Cursor, skip: Value) -> None:
            sums = read(self.out, self.sums, offset * self.lanes.total + skip, columns.lanes)
            cursor = columns._replace(at={**columns.at, **self.batch, **rows})
            if self.schedule.prefetches_rows:
                accesses = body.nest.accesses_after([self.product])
                cursor.prefetch(accesses, self.loops.rows[-1], 2 * self.schedule.heights[0])
            cursor.store(body.nest.stores, {self.product: sums[0]})

        if self._is_flat(self.loops.columns):
            store(Cursor(body, self._point(column, self.loops.columns), lanes, mask), _ZERO)
        else:
            stop = minimum(column + lanes.total, self.columns[1])
            each_vector(body, self.loops.columns, column, stop, lanes.single, store)

    def _point(self, flat: Value, loops: tuple[int, ...]) -> Coordinates:
        if loops and self._is_flat(loops):
            return dict.fromkeys(loops, _ZERO) | {loops[-1]: flat}
        return self.body.coordinates(flat, loops)

    def _is_flat(self, loops: tuple[int, ...]) -> bool:
        """Whether what follows the product takes these loops as one, so that the last will do."""
        nest = self.body.nest
        after = walk(nest.results, [self.product])
        accesses = nest.accesses_after([self.product])
        varying = [x for x in accesses if any(x.varies[loop] for loop in loops)]
        is_dense = all(x.strided is None and all(x.varies[i] for i in loops) for x in varying)
        has_position = any(x.op == "coordinate" and x.attr in loops for x in after)
        return len(loops) == 1 or (is_dense and not has_position)
