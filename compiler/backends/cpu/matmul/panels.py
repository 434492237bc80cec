"""A product's right operand as panels: for each strip, its columns at one step after another."""

import functools
from collections.abc import Callable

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
from compiler.backends.cpu.vectors.register_tiles import pointer_to
from compiler.codegen.body import Coordinates
from compiler.codegen.memory import Parts, read, write
from compiler.dtypes import INT32, INT64, UINT8
from compiler.ir.machine import convert, eq, minimum, select
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const

# A prefetcher is called at each step of a run, with the run's distance into its block and the
# step's into the run.
Prefetch = Callable[[Value, Value], None]
_ROWS_TOGETHER = 8


class PackedPanels(TilePart):
    """Panels that a launch has made beforehand, as a set-up does of a model's weights."""

    def fill(self, steps: DepthRange) -> None:
        """Nothing is to be copied, since packed panels are full already."""

    def row(self, strip: Strip, steps: DepthRange, first: Value, k: Value) -> Parts:
        """A strip's columns of B, at step `first + k` of a block."""
        out, total = self.out, self.lanes.total
        panels = self.body.pointers[self.matrices.b_accesses[0].slot]
        panels = panels._replace(dtype=INT32) if self.tile.group > 1 else panels
        start = self._packed_row(strip, steps.start + first) * total
        loaded = read(out, pointer_to(out, panels, start), k * total, self.lanes)
        if self.tile.group > 1:
            return loaded
        operand = self.tile.product.args[self.matrices.parts :]
        parts = self.body.instantiate(operand, Cursor(self.body, {}), read=lambda *_: loaded)
        return [convert(part, self.matrices.dtype) for part in parts]

    def _packed_row(self, strip: Strip, k: Value) -> Value:
        return self.tile.panel_number(strip) * self.body["depth"] + k

    def prefetcher(self, strip: Strip, row: Value, steps: DepthRange) -> Prefetch:
        """Prefetch a share of the next block with each six rows, as weights are not cached."""
        panels, depth = self.body.pointers[self.matrices.b_accesses[0].slot], self.body["depth"]
        row_bytes = self.lanes.total * (4 if self.tile.group > 1 else panels.dtype.itemsize)
        end = steps.start + steps.length
        next_task = select(self.tile.cut + 1 < self.body["cuts"], 0, self.body["strips"] * depth)
        following = self._packed_row(strip, select(end < depth, end, next_task))
        stride = (self.tile.passes + (row_bytes - 1)) / self.tile.passes
        first = following * row_bytes + row / REGISTER_ROWS * steps.length * stride
        as_bytes = panels._replace(dtype=UINT8)

        def prefetch(done: Value, k: Value) -> None:
            start = pointer_to(self.out, as_bytes, first + done * stride)
            self.out.prefetch(start, k * stride, max(1, row_bytes // 2))

        return prefetch


class CopiedPanels(TilePart):
    """Panels that are copied to the stack, a block of the depth at a time."""

    def __init__(self, tile: Tile) -> None:
        super().__init__(tile)
        self.panels = tile.stack(tile.strips_in_row * PANEL_ROWS // self.matrices.parts)
        if len(self.loops.columns) > 1:  # Lanes that no column fills must not hold subnormals.
            zeros = [const(0, self.matrices.dtype)] * len(self.panels)
            rows = self.body["strips"] * tile.block_depth
            self.out.loop(0, rows, 1, lambda row: tile.put(self.panels, row, zeros))

    def row(self, strip: Strip, steps: DepthRange, first: Value, k: Value) -> Parts:
        start = self._panel_at(strip, first) * self.lanes.total
        return self.tile.get([pointer_to(self.out, array, start) for array in self.panels], k)

    def _panel_at(self, strip: Strip, k: Value) -> Value:
        return strip.number * self.tile.block_depth + k

    def fill(self, steps: DepthRange) -> None:
        out, loops = self.out, self.loops
        if loops.b_along_depth and len(loops.depth) == 1:
            self.tile.each_strip(lambda strip: self._fill_transposed(strip, steps))
            return

        def run(first: Coordinates, done: Value, count: Value) -> None:
            def copy(k: Value, strip: Strip, columns: Cursor, skip: Value) -> None:
                # Several runs of columns share a row of a panel, so each leaves the others alone.
                mask = columns.mask if len(loops.columns) > 1 else None
                at = {**columns.at, **first, loops.depth[-1]: first[loops.depth[-1]] + k}
                place = skip + self._panel_at(strip, done + k) * self.lanes.total
                parts = self.matrices.b(columns._replace(at=at))
                for array, part in zip(self.panels, parts, strict=True):
                    write(out, array, place, [part], columns.lanes, mask)

            def some_rows(start: Value) -> None:
                def vector(strip: Strip, columns: Cursor, skip: Value) -> None:
                    stop = minimum(start + _ROWS_TOGETHER, count)
                    out.loop(start, stop, 1, lambda k: copy(k, strip, columns, skip))

                self.tile.each_strip(
                    lambda x: self.tile.each_vector(x, functools.partial(vector, x))
                )

            # It copies a few rows at a time across the strips, an order that a processor can
            # predict.
            out.loop(0, count, _ROWS_TOGETHER, some_rows)

        each_run(self.body, loops.depth, steps.start, steps.start + steps.length, run)

    def _fill_transposed(self, strip: Strip, steps: DepthRange) -> None:
        """Fill a panel from a B whose columns lie along memory, a square of registers at a time."""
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
                for row, register in enumerate(out.transposed(registers)):
                    place = skip + self._panel_at(strip, k) * self.lanes.total
                    write(out, array, place + row * self.lanes.total, [register], lanes)

        def squares(skip: Value) -> None:
            out.sweep(zero, steps.length, lanes, lambda k, _, mask: square(skip, k, mask))

        out.loop(zero, self.lanes.total, lanes.width, squares)

    def prefetcher(self, strip: Strip, row: Value, steps: DepthRange) -> Prefetch:
        """Prefetch a line of B at each step, as its rows lie too far apart to be predicted.

        After the last block comes the next tile's first, or the next batch's.
        """
        out, body, accesses = self.out, self.body, self.matrices.b_accesses
        if not self.tile.b_is_in_rows or len(accesses) != 1:
            return lambda _first, _k: None
        end, b = steps.start + steps.length, body.pointers[accesses[0].slot]
        moves_right = eq(end, body["depth"]) & (self.tile.columns[1] < body["columns"])
        column = strip.column + select(moves_right, self.tile.columns[1] - self.tile.columns[0], 0)
        first, second = (
            body.offset(
                accesses[0],
                self.matrices.at(k=select(moves_right, 0, end) + k, column=column),
                INT64,
            )
            for k in (0, 1)
        )
        line = CACHE_LINE // b.dtype.itemsize
        lines = 1 << (ceil_div(self.lanes.total, line) - 1).bit_length()

        def prefetch(done: Value, k: Value) -> None:
            step = row / REGISTER_ROWS * steps.length + done + k
            ahead = step * ((1 << 16) / self.tile.passes) >> 16
            index = ahead * (second - first) + (k & lines - 1) * line
            out.prefetch(pointer_to(out, b, first), index, 1)

        return prefetch
