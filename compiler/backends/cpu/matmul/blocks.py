"""A tile's product, a block of the depth at a time.

Every row of A passes over the block's panels: six rows and one strip at a time, with their sums in
registers for a run of the depth.
"""

import functools

from compiler.backends.cpu.matmul.codes import UnpackedPanels
from compiler.backends.cpu.matmul.panels import CopiedPanels, PackedPanels
from compiler.backends.cpu.matmul.tile import (
    PANEL_ROWS,
    REGISTER_ROWS,
    DepthRange,
    Strip,
    Tile,
    TilePart,
)
from compiler.backends.cpu.tasks import each_run
from compiler.backends.cpu.vectors.cursor import Cursor
from compiler.backends.cpu.vectors.emitter import CACHE_LINE
from compiler.backends.cpu.vectors.register_tiles import (
    multiply_add_groups,
    outer_products,
    stepped,
)
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.dtypes import INT32, INT64
from compiler.ir.loops import Access, accesses_under
from compiler.ir.machine import convert, eq, minimum, select
from compiler.ir.sizes import ceil_div, round_up
from compiler.ir.value import Value, const

# The last rows of a tile go through the lowest of these that holds them.
_HEIGHTS = (REGISTER_ROWS, 4, 2)


class Blocks(TilePart):
    """The general kernel of a tile."""

    def __init__(self, tile: Tile, last_strip: int = 0) -> None:
        """Only `last_strip` registers of the last strip are multiplied, unless that is 0."""
        super().__init__(tile)
        self.last_strip = last_strip
        matrices, loops = self.matrices, self.loops
        copied = UnpackedPanels if tile.has_codes else CopiedPanels
        self.panels = PackedPanels(tile) if tile.is_packed and not tile.has_codes else copied(tile)
        # Elements of A are broadcast one by one, so they are first converted, or split into parts.
        copies_a = (matrices.converts_a or matrices.parts == 2) and self.tile.group == 1
        copies_a &= loops.a_along_depth or len(loops.depth) > 1
        self.a_pitch = round_up(PANEL_ROWS // matrices.parts, self.lanes.width) + self.lanes.width
        a_size = ceil_div(REGISTER_ROWS * self.a_pitch, self.lanes.total)
        self.a_rows = self.tile.stack(a_size) if copies_a else []

    def emit(self) -> None:
        out, depth = self.out, self.body["depth"]

        def one_block(start: Value) -> None:
            steps = DepthRange(start, minimum(depth - start, self.tile.block_depth))

            def six_rows(row: Value) -> None:
                if self.a_rows:
                    self._copy_a(row, steps)
                self.tile.each_strip(lambda strip: self._rows_by_strip(strip, row, steps))

            self.panels.fill(steps)
            out.loop(0, self.tile.height, REGISTER_ROWS, six_rows)

        out.loop(0, depth, self.tile.block_depth, one_block)

    def _rows_by_strip(self, strip: Strip, row: Value, steps: DepthRange) -> None:
        out, depth, end = self.out, self.body["depth"], steps.start + steps.length
        count = minimum(self.tile.height - row, REGISTER_ROWS)
        # With one block no sum outlives its rows, so all take the same place in the first cache.
        own_place = row * self.body["strips"] + strip.number * REGISTER_ROWS
        place = select(depth <= self.tile.block_depth, 0, own_place)

        def multiply(lanes: Lanes, height: int, *lower: int) -> None:
            at_height = functools.partial(self._multiply, strip, row, steps, place, height, lanes)
            if lower:
                out.when(count > lower[0], at_height, lambda: multiply(lanes, *lower))
            else:
                at_height()

        def store() -> None:
            out.loop(
                0, count, 1, lambda offset: self.tile.store(strip, row + offset, place + offset)
            )

        out.when(eq(end, depth), lambda: self.tile.prefetch_results(strip, row, count))
        whole = functools.partial(multiply, self.lanes, *_HEIGHTS)
        if self.last_strip:
            narrow = Lanes(self.lanes.width, self.last_strip)
            is_whole = strip.column + narrow.total < self.body["columns"]
            out.when(is_whole, whole, lambda: multiply(narrow, *_HEIGHTS[::2]))
        else:
            whole()
        if self.matrices.compensates:
            self.tile.compensate(place, count, end)
        out.when(eq(end, depth), store)

    def _multiply(
        self, strip: Strip, row: Value, steps: DepthRange, place: Value, height: int, lanes: Lanes
    ) -> None:
        out, matrices = self.out, self.matrices
        parts, zero = matrices.parts, const(0, matrices.dtype)
        add = (
            functools.partial(multiply_add_groups, out, self.tile.group)
            if self.tile.group > 1
            else None
        )
        rows = [self.tile.row_at(row + offset) for offset in range(height)]
        prefetch_b = self.panels.prefetcher(strip, row, steps)
        is_near = self.loops.a_along_depth or self.tile.group > 1
        # A convolution's windows overlap, so most of the next ones are in the cache already.
        is_new = len(self.loops.rows) == 1 or (self.loops.rows and len(self.loops.depth) == 1)
        prefetches_a = height == REGISTER_ROWS and is_near and is_new and not self.a_rows

        def one_run(first: Value) -> None:
            def segment(at: Coordinates, done: Value, length: Value, *sums: Value) -> State:
                def a(offset: int, k: Value) -> Parts:
                    if self.a_rows:
                        index = first + done + offset * self.a_pitch + k
                        return [read(out, array, index)[0] for array in self.a_rows]
                    return self._a({**rows[offset], **at}, k)

                if prefetches_a:
                    here = {**rows[0], **at}
                    out.when(eq(strip.column, 0), lambda: self._prefetch_a(here, length))

                def b(k: Value) -> Parts:
                    parts = self.panels.row(strip, steps, first + done, k)
                    return [self._resized(x, self.lanes, lanes) for x in parts]

                prefetch = functools.partial(prefetch_b, first + done)
                return outer_products(out, sums, height, lanes, length, a, b, add, prefetch)

            def keep(adding: bool) -> None:
                for offset in range(height):
                    own = [
                        self._resized(x, lanes, self.lanes) for x in sums[offset * parts :][:parts]
                    ]
                    if adding:
                        before = self.tile.get(self.tile.sums, place + offset)
                        own = [x + y for x, y in zip(before, own, strict=True)]
                    self.tile.put(self.tile.sums, place + offset, own)

            start = steps.start + first
            stop = steps.start + minimum(first + matrices.longest_run, steps.length)
            # A copy of A has its depth in one piece.
            loops = self.loops.depth[-1:] if self.a_rows else self.loops.depth
            zeros = [zero] * (height * parts)
            sums = each_run(self.body, loops, start, stop, segment, zeros, lanes)
            out.when(start > 0, lambda: keep(adding=True), lambda: keep(adding=False))

        out.loop(0, steps.length, matrices.longest_run, one_run)

    def _resized(self, value: Value, lanes: Lanes, wanted: Lanes) -> Value:
        """A value's first registers, with zeros after them if more are wanted."""
        if lanes == wanted:
            return value
        registers = self.out.pieces(value, lanes) + [const(0, value.dtype)] * wanted.copies
        return self.out.join(registers[: wanted.copies], wanted.single)

    def _a(self, at: Coordinates, k: Value) -> Parts:
        """An element of A, `k` steps on. If the depth comes in groups, each is read as a word."""
        operand, word = (
            self.tile.product.args[: self.matrices.parts],
            INT32 if self.tile.group > 1 else None,
        )
        parts = stepped(self.body, operand, at, self.loops.depth[-1], k, word)
        return parts if word else [convert(part, self.matrices.dtype) for part in parts]

    def _copy_a(self, first_row: Value, steps: DepthRange) -> None:
        inner = self.loops.depth[-1]

        def run(first: Coordinates, done: Value, count: Value) -> None:
            def visit(k: Value, lanes: Lanes, mask: Value | None) -> None:
                for row in range(REGISTER_ROWS):
                    at = {**self.tile.row_at(first_row + row), **first, inner: first[inner] + k}
                    parts = self.matrices.a(Cursor(self.body, at, lanes, mask, along=inner))
                    for array, part in zip(self.a_rows, parts, strict=True):
                        write(self.out, array, done + k + row * self.a_pitch, [part], lanes)

            self.out.sweep(const(0, INT64), count, self.lanes.single, visit)

        each_run(self.body, self.loops.depth, steps.start, steps.start + steps.length, run)

    def _prefetch_a(self, at: Coordinates, length: Value) -> None:
        """Prefetch the same steps of the six rows that follow these."""
        out, along, inner = self.out, self.loops.rows[-1], self.loops.depth[-1]

        def prefetch(access: Access, k: Value) -> None:
            for row in range(REGISTER_ROWS, 2 * REGISTER_ROWS):
                later = {**at, along: at[along] + row, inner: at[inner] + k}
                out.prefetch(
                    self.body.pointers[access.slot], self.body.offset(access, later, INT64), 1
                )

        for access in accesses_under(self.tile.product.args[: self.matrices.parts]):
            size = self.body.pointers[access.slot].dtype.itemsize * self.tile.group
            out.loop(0, length, CACHE_LINE // size, functools.partial(prefetch, access))
