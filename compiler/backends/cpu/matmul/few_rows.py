"""A tile of few rows, which uses each element of B too few times to pay for a copy.

It reads several rows of B side by side, from left to right, where they lie. The running sums wait
on the stack, and have the same bits as in any other tile.
"""

import functools

from compiler.backends.cpu.matmul.tile import REGISTER_ROWS, WIDEST_TILE, Tile, TilePart
from compiler.backends.cpu.vectors.cursor import Cursor
from compiler.codegen.accumulators import multiply_add
from compiler.codegen.function import Lanes
from compiler.codegen.memory import read, write
from compiler.dtypes import INT64
from compiler.ir.machine import minimum, select
from compiler.ir.value import Value, const

_MOST_ROWS = 3 * REGISTER_ROWS
# This many rows of B are read side by side.
_STREAMS = 8


def suits_few_rows(tile: Tile) -> bool:
    """Whether the kernel for few rows can read this product's operands where they lie."""
    in_order = tile.b_is_in_rows and tile.loops.a_along_depth
    return in_order and tile.matrices.parts == 1 and tile.lanes.copies in (2, 4)


def has_few_rows(tile: Tile) -> Value:
    return (tile.height <= _MOST_ROWS) & (tile.body["depth"] > tile.matrices.longest_run)


class FewRows(TilePart):
    def emit(self) -> None:
        out, body, depth, run = self.out, self.body, self.body["depth"], self.matrices.longest_run
        lanes = Lanes(self.lanes.width, out.processor.vector_registers // 16)
        (first, end), zero = self.tile.columns, const(0, self.matrices.dtype)
        a = out.stack(self.matrices.dtype, _MOST_ROWS * run + lanes.width)
        running = self.tile.stack(self.tile.strips_in_row * _MOST_ROWS * WIDEST_TILE)

        def copy_a(start: Value, stop: Value, row: Value) -> None:
            def vector(k: Value, lanes: Lanes, mask: Value | None) -> None:
                at = self.matrices.at(self.tile.first_row + row, k)
                parts = self.matrices.a(Cursor(body, at, lanes, mask, along=self.loops.depth[0]))
                write(out, a, row * run + (k - start), parts, lanes)

            out.sweep(start, stop, lanes.single, vector)

        def some_steps(count: int, start: Value, k: Value) -> None:
            def columns(column: Value) -> None:
                b, mask = [], out.first_lanes(end - column, lanes)
                for step in range(count):
                    at = self.matrices.at(k=k + step, column=column)
                    b.append(self.matrices.b(Cursor(body, at, lanes, mask)))
                    for access in self.matrices.b_accesses:
                        later = body.offset(
                            access, self.matrices.at(k=k + (step + _STREAMS), column=column), INT64
                        )
                        out.prefetch(body.pointers[access.slot], later, lanes.total)

                def one_row(row: Value) -> None:
                    place = row * body["strips"] * self.lanes.total + (column - first)
                    sums = read(out, running[0], place, lanes)
                    for step, vector in enumerate(b):
                        sums = multiply_add(
                            sums, read(out, a, row * run + (k - start) + step), vector
                        )
                    write(out, running[0], place, sums, lanes)

                out.loop(0, self.tile.height, 1, one_row)

            out.loop(first, end, lanes.total, columns)

        def keep(start: Value, place: Value) -> None:
            (before,), (own,) = self.tile.get(self.tile.sums, place), self.tile.get(running, place)
            self.tile.put(self.tile.sums, place, [select(start > 0, before + own, own)])

        def one_run(start: Value) -> None:
            stop, places = minimum(start + run, depth), self.tile.height * body["strips"]
            out.loop(0, places, 1, lambda place: self.tile.put(running, place, [zero]))
            out.loop(0, self.tile.height, 1, functools.partial(copy_a, start, stop))
            out.loop(
                start, stop & -_STREAMS, _STREAMS, functools.partial(some_steps, _STREAMS, start)
            )
            out.loop(stop & -_STREAMS, stop, 1, functools.partial(some_steps, 1, start))
            out.loop(0, places, 1, functools.partial(keep, start))
            if self.matrices.compensates:
                self.tile.compensate(const(0, INT64), places, stop)

        def store(row: Value) -> None:
            self.tile.each_strip(lambda x: self.tile.store(x, row, row * body["strips"] + x.number))

        out.loop(0, depth, run, one_run)
        out.loop(0, self.tile.height, 1, store)
