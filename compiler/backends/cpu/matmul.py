"""Matrix products on the host.

A task is a tile of the result, made of strips a few registers wide. It takes the depth a block at
a time, and passes every row of A over that block of B: six rows and one strip at a time, with their
sums in registers. B comes in panels, one for each strip. A model's weights were packed that way
once, and any other B is copied to the stack.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu import small_matmul
from compiler.backends.cpu.cursor import CpuBody, Cursor
from compiler.backends.cpu.packing import LEAST_BITS, strip_lanes
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.register_tiles import (
    multiply_add_groups,
    outer_products,
    pointer_to,
    stepped,
)
from compiler.backends.cpu.tasks import MOST_TASK_COST, block, each_run, each_task, launch_config
from compiler.codegen.accumulators import LONGEST_RUN, compensate
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import Coordinates, LaunchConfig
from compiler.codegen.memory import Parts, Pointer, read, write
from compiler.codegen.products import Matrices, ProductLoops, Tiling
from compiler.dtypes import INT32, INT64, UINT8
from compiler.ir.loops import Fusion
from compiler.ir.machine import convert, eq, maximum, minimum, select
from compiler.ir.sizes import ceil_div, largest, round_up, smallest
from compiler.ir.tensor import Panels
from compiler.ir.value import Value, const
from compiler.passes.scalarise import work_per_element

_REGISTER_ROWS = 6
# The last rows of a tile go through the lowest of these that holds them.
_HEIGHTS = (_REGISTER_ROWS, 4, 2)
# In rows of 256 bytes: the stack's room for B, and for the sums. Both stay in the second cache.
_ROW_BYTES = 256
_PANEL_ROWS = 8 * LONGEST_RUN
_SUM_ROWS = 88 * _REGISTER_ROWS
_MOST_TILE_ROWS = 44 * _REGISTER_ROWS
# The sums of this many runs are added plainly, and then compensated: 120 roundings of 128 allowed.
_PLAIN_RUNS = 24


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    product, loops = fusion.nest.find("dot")[0], ProductLoops.of(fusion.nest)
    _, rows, depth, columns = sizes = loops.sizes(fusion)
    is_packed = product.attr.of is not None
    if not is_packed and (small := small_matmul.schedule(fusion, processor, loops)):
        return small
    lanes = strip_lanes(columns, product.dtype, processor, is_packed)
    strips_in_row = _ROW_BYTES * 8 // (processor.vector_registers * processor.vector_bytes)
    work = depth + work_per_element(fusion.nest)
    affordable = MOST_TASK_COST // (smallest(strips_in_row * lanes.total, columns) * work)
    most_rows = smallest(_MOST_TILE_ROWS, largest(_REGISTER_ROWS, affordable))
    tile_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), _REGISTER_ROWS)
    width = 1 if is_packed else _tile_width(tile_rows, columns, work, strips_in_row * lanes.total)
    # Each step of a transposed A is another cache line, so few steps fit the first cache.
    is_near = loops.a_along_depth or (is_packed and product.attr.of.group > 1)
    block_runs = _PANEL_ROWS // LONGEST_RUN // width if is_near else 1
    strips = strips_in_row * width
    tiling = Tiling.of(sizes, tile_rows, strips * lanes.total)
    return launch_config(
        Tiled(lanes, strips_in_row, loops),
        fusion,
        tiling.tiles,
        tile_rows * smallest(strips * lanes.total, largest(columns, lanes.width)),
        depth,
        tile_rows=tile_rows,
        strips=strips,
        block_runs=block_runs,
        **tiling._asdict(),
    )


def _tile_width(tile_rows: int, columns: int, work: int, row_columns: int) -> int:
    """In rows of 256 bytes. A low tile is wide, as reading B then takes most of its time."""
    fitting = smallest(
        _PANEL_ROWS // LONGEST_RUN,
        _SUM_ROWS // tile_rows,
        columns // (4 * row_columns),
        MOST_TASK_COST // (tile_rows * row_columns * work),
    )
    return 1 << largest(fitting, 1).bit_length() - 1


class Tiled(NamedTuple):
    lanes: Lanes
    strips_in_row: int
    loops: ProductLoops

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Tile(body, task, self).emit())


class _Strip(NamedTuple):
    number: Value
    column: Value
    mask: Value


class _Block(NamedTuple):
    """A range of the depth."""

    start: Value
    length: Value


class _Tile:
    def __init__(self, body: CpuBody, task: Value, schedule: Tiled) -> None:
        self.body, self.out, self.lanes = body, body.out, schedule.lanes
        self.matrices = matrices = Matrices(body, task, schedule.loops, LEAST_BITS)
        self.loops = loops = schedule.loops
        self.product = body.nest.find("dot")[0]
        self.packing: Panels | None = self.product.attr.of
        self.first_row, end_row = block(matrices.row_tile, body["tile_rows"], body["rows"])
        self.height = end_row - self.first_row
        self.columns = block(
            matrices.column_tile, body["strips"] * self.lanes.total, body["columns"]
        )
        self.block_depth = body["block_runs"] * matrices.longest_run
        deepest = _PANEL_ROWS // matrices.parts
        self.panels = [] if self.packing else self._stack(schedule.strips_in_row * deepest)
        self.sums = self._stack(schedule.strips_in_row * _SUM_ROWS)
        self.totals = self._stack(schedule.strips_in_row * _SUM_ROWS) * matrices.compensates
        # Elements of A are broadcast one by one, so they are first converted, or split into parts.
        self.group = self.packing.group if self.packing else 1
        copies_a = (matrices.converts_a or matrices.parts == 2) and self.group == 1
        copies_a &= loops.a_along_depth or len(loops.depth) > 1
        self.a_pitch = round_up(deepest, self.lanes.width) + self.lanes.width
        a_size = ceil_div(_REGISTER_ROWS * self.a_pitch, self.lanes.total)
        self.a_rows = self._stack(a_size) if copies_a else []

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

        self.out.loop(0, (end - first + (self.lanes.total - 1)) / self.lanes.total, 1, one)

    def emit(self) -> None:
        out, depth = self.out, self.body["depth"]

        def one_block(start: Value) -> None:
            steps = _Block(start, minimum(depth - start, self.block_depth))

            def six_rows(row: Value) -> None:
                if not self.packing:
                    self._fetch_b(start + steps.length, row)
                if self.a_rows:
                    self._copy_a(row, steps)
                self._each_strip(lambda strip: self._rows_by_strip(strip, row, steps))

            if not self.packing:
                self._copy_b(steps)
            out.loop(0, self.height, _REGISTER_ROWS, six_rows)

        if len(self.loops.columns) > 1 and not self.packing:
            # Lanes that no column fills must not hold subnormals.
            zeros = [const(0, self.matrices.dtype)] * len(self.panels)
            rows = self.body["strips"] * self.block_depth
            out.loop(0, rows, 1, lambda row: self._put(self.panels, row, zeros))
        out.loop(0, depth, self.block_depth, one_block)

    def _rows_by_strip(self, strip: _Strip, row: Value, steps: _Block) -> None:
        out, depth, end = self.out, self.body["depth"], steps.start + steps.length
        count = minimum(self.height - row, _REGISTER_ROWS)
        # With one block no sum outlives its rows, so all take the same place in the first cache.
        own_place = row * self.body["strips"] + strip.number * _REGISTER_ROWS
        place = select(depth <= self.block_depth, 0, own_place)

        def multiply(height: int, *lower: int) -> None:
            at_height = functools.partial(self._multiply, strip, row, steps, place, height)
            if lower:
                out.when(count > lower[0], at_height, lambda: multiply(*lower))
            else:
                at_height()

        def store() -> None:
            out.loop(0, count, 1, lambda offset: self._store(strip, row + offset, place + offset))

        multiply(*_HEIGHTS)
        if self.matrices.compensates:
            self._compensate(place, count, end)
        out.when(eq(end, depth), store)

    def _multiply(
        self, strip: _Strip, row: Value, steps: _Block, place: Value, height: int
    ) -> None:
        out, matrices = self.out, self.matrices
        parts, zero = matrices.parts, const(0, matrices.dtype)
        add = functools.partial(multiply_add_groups, out, self.group) if self.group > 1 else None
        rows = [self._row_at(row + offset) for offset in range(height)]
        fetch_panel = self._panel_fetcher(strip, row, steps)

        def one_run(first: Value) -> None:
            def segment(at: Coordinates, done: Value, length: Value, *sums: Value) -> State:
                def a(offset: int, k: Value) -> Parts:
                    if self.a_rows:
                        index = first + done + offset * self.a_pitch + k
                        return [read(out, array, index)[0] for array in self.a_rows]
                    return self._a({**rows[offset], **at}, k)

                b = functools.partial(self._b, strip, steps, first + done)
                fetch = functools.partial(fetch_panel, first + done)
                return outer_products(out, sums, height, self.lanes, length, a, b, add, fetch)

            def keep(adding: bool) -> None:
                for offset in range(height):
                    own = sums[offset * parts : (offset + 1) * parts]
                    if adding:
                        before = self._get(self.sums, place + offset)
                        own = [x + y for x, y in zip(before, own, strict=True)]
                    self._put(self.sums, place + offset, own)

            start = steps.start + first
            stop = steps.start + minimum(first + matrices.longest_run, steps.length)
            # A copy of A has its depth in one piece.
            loops = self.loops.depth[-1:] if self.a_rows else self.loops.depth
            zeros = [zero] * (height * parts)
            sums = each_run(self.body, loops, start, stop, segment, zeros, self.lanes)
            out.when(start > 0, lambda: keep(adding=True), lambda: keep(adding=False))

        out.loop(0, steps.length, matrices.longest_run, one_run)

    def _compensate(self, place: Value, count: Value, end: Value) -> None:
        """Move the sums to the totals whenever one is due, and back at the end."""
        depth, period = self.body["depth"], _PLAIN_RUNS * self.matrices.longest_run
        is_last = eq(end, depth)

        def row(offset: Value) -> None:
            before = [select(end > period, x, 0) for x in self._get(self.totals, place + offset)]
            pairs = list(map(compensate, before, self._get(self.sums, place + offset)))
            self._put(self.totals, place + offset, [total for total, _ in pairs])
            rest = [select(is_last, total + lost, lost) for total, lost in pairs]
            self._put(self.sums, place + offset, rest)

        def rows() -> None:
            self.out.loop(0, count, 1, row)

        self.out.when((depth > period) & (is_last | eq(end % period, 0)), rows, likely=False)

    def _row_at(self, row: Value) -> Coordinates:
        """Rows past the last repeat it, and are never stored."""
        return self.matrices.at(row=self.first_row + minimum(row, self.height - 1))

    def _a(self, at: Coordinates, k: Value) -> Parts:
        """Where the depth comes in groups, each is read as one word."""
        operand, word = self.product.args[: self.matrices.parts], INT32 if self.group > 1 else None
        parts = stepped(self.body, operand, at, self.loops.depth[-1], k, word)
        return [convert(part, self.matrices.dtype) for part in parts]

    def _b(self, strip: _Strip, steps: _Block, first: Value, k: Value) -> Parts:
        out, total = self.out, self.lanes.total
        if not self.packing:
            start = self._panel_at(strip, first) * total
            return self._get([pointer_to(out, array, start) for array in self.panels], k)
        panels = self.body.pointers[self.matrices.b_accesses[0].slot]
        panels = panels._replace(dtype=INT32) if self.group > 1 else panels
        start = self._packed_row(strip, steps.start + first) * total
        loaded = read(out, pointer_to(out, panels, start), k * total, self.lanes)
        operand = self.product.args[self.matrices.parts :]
        parts = self.body.instantiate(operand, Cursor(self.body, {}), read=lambda *_: loaded)
        return [convert(part, self.matrices.dtype) for part in parts]

    def _packed_row(self, strip: _Strip, k: Value) -> Value:
        number = self.matrices.column_tile * self.body["strips"] + strip.number
        return number * self.body["depth"] + k

    def _panel_fetcher(
        self, strip: _Strip, row: Value, steps: _Block
    ) -> Callable[[Value, Value], None]:
        """Weights come from far memory, so each six rows fetch a share of the next block."""
        if not self.packing:
            return lambda _first, _k: None
        panels, depth = self.body.pointers[self.matrices.b_accesses[0].slot], self.body["depth"]
        row_bytes = self.lanes.total * panels.dtype.itemsize * self.group
        end = steps.start + steps.length
        following = self._packed_row(strip, select(end < depth, end, self.body["strips"] * depth))
        passes = (self.height + (_REGISTER_ROWS - 1)) / _REGISTER_ROWS
        stride = (passes + (row_bytes - 1)) / passes
        first = following * row_bytes + row / _REGISTER_ROWS * steps.length * stride
        as_bytes = panels._replace(dtype=UINT8)

        def fetch(done: Value, k: Value) -> None:
            start = pointer_to(self.out, as_bytes, first + done * stride)
            self.out.prefetch(start, k * stride, max(1, row_bytes // 2))

        return fetch

    def _fetch_b(self, start: Value, row: Value) -> None:
        """Some of the block from `start`, whose rows lie too far apart for a processor to guess."""
        if self.loops.b_along_depth or len(self.loops.depth + self.loops.columns) > 2:
            return
        passes = (self.height + (_REGISTER_ROWS - 1)) / _REGISTER_ROWS
        share = minimum(
            (self.block_depth + passes - 1) / passes, maximum(32 / self.body["strips"], 1)
        )
        first = start + row / _REGISTER_ROWS * share

        def fetch(k: Value, strip: _Strip) -> None:
            for access in self.matrices.b_accesses:
                index = self.body.offset(access, self.matrices.at(k=k, column=strip.column), INT64)
                self.out.prefetch(self.body.pointers[access.slot], index, self.lanes.total)

        stop = minimum(first + share, self.body["depth"])
        self.out.loop(first, stop, 1, lambda k: self._each_strip(functools.partial(fetch, k)))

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

    def _panel_at(self, strip: _Strip, k: Value) -> Value:
        return strip.number * self.block_depth + k

    def _copy_b(self, steps: _Block) -> None:
        out, loops = self.out, self.loops
        if loops.b_along_depth and len(loops.depth) == 1:
            self._each_strip(lambda strip: self._copy_b_turned(strip, steps))
            return

        def run(first: Coordinates, done: Value, count: Value) -> None:
            def copy(k: Value, strip: _Strip, columns: Cursor, skip: Value) -> None:
                # Several runs of columns share a row of a panel, so each leaves the others alone.
                mask = columns.mask if len(loops.columns) > 1 else None
                at = {**columns.at, **first, loops.depth[-1]: first[loops.depth[-1]] + k}
                place = skip + self._panel_at(strip, done + k) * self.lanes.total
                parts = self.matrices.b(columns._replace(at=at))
                for array, part in zip(self.panels, parts, strict=True):
                    write(out, array, place, [part], columns.lanes, mask)

            def some_rows(start: Value) -> None:
                def vector(strip: _Strip, columns: Cursor, skip: Value) -> None:
                    stop = minimum(start + 8, count)
                    out.loop(start, stop, 1, lambda k: copy(k, strip, columns, skip))

                self._each_strip(lambda x: self._each_vector(x, functools.partial(vector, x)))

            # A few rows at a time across the strips, which a processor can see coming.
            out.loop(0, count, 8, some_rows)

        each_run(self.body, loops.depth, steps.start, steps.start + steps.length, run)

    def _copy_b_turned(self, strip: _Strip, steps: _Block) -> None:
        """Where B's columns lie along memory: a square at a time, turned in registers."""
        out, lanes, zero = self.out, self.lanes.single, const(0, INT64)

        def square(skip: Value, k: Value, mask: Value | None) -> None:
            def column(lane: int) -> Parts:
                position = minimum(strip.column + skip + lane, self.body["columns"] - 1)
                at = self.matrices.at(k=steps.start + k, column=position)
                return self.matrices.b(
                    Cursor(self.body, at, lanes, mask, along=self.loops.depth[0])
                )

            by_part = zip(*map(column, range(lanes.width)), strict=True)
            for array, registers in zip(self.panels, by_part, strict=True):
                for row, register in enumerate(out.turned(registers)):
                    place = skip + self._panel_at(strip, k) * self.lanes.total
                    write(out, array, place + row * self.lanes.total, [register], lanes)

        def squares(skip: Value) -> None:
            out.sweep(zero, steps.length, lanes, lambda k, _, mask: square(skip, k, mask))

        out.loop(zero, self.lanes.total, lanes.width, squares)

    def _copy_a(self, first_row: Value, steps: _Block) -> None:
        inner = self.loops.depth[-1]

        def run(first: Coordinates, done: Value, count: Value) -> None:
            def visit(k: Value, lanes: Lanes, mask: Value | None) -> None:
                for row in range(_REGISTER_ROWS):
                    at = {**self._row_at(first_row + row), **first, inner: first[inner] + k}
                    parts = self.matrices.a(Cursor(self.body, at, lanes, mask, along=inner))
                    for array, part in zip(self.a_rows, parts, strict=True):
                        write(self.out, array, done + k + row * self.a_pitch, [part], lanes)

            self.out.sweep(const(0, INT64), count, self.lanes.single, visit)

        each_run(self.body, self.loops.depth, steps.start, steps.start + steps.length, run)

    def _store(self, strip: _Strip, row: Value, place: Value) -> None:
        def store(columns: Cursor, skip: Value) -> None:
            index = place * self.lanes.total + skip
            sums = [read(self.out, array, index, columns.lanes)[0] for array in self.sums]
            cursor = columns._replace(at={**columns.at, **self.matrices.at(self.first_row + row)})
            cursor.store(self.body.nest.stores, self.matrices.anchors(sums))

        self._each_vector(strip, store)
