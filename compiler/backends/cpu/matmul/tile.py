"""One task's tile of a product: its rows, its strips of columns, and their sums on the stack."""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu.matmul.packing import LEAST_BITS
from compiler.backends.cpu.tasks import block_range, each_vector
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.accumulators import LONGEST_RUN, compensate
from compiler.codegen.body import Coordinates
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.codegen.products import Matrices, ProductLoops
from compiler.dtypes import INT64
from compiler.ir.hlo.codes import Codes
from compiler.ir.machine import eq, maximum, minimum, select
from compiler.ir.value import Value, const

REGISTER_ROWS = 6
# These are counted in rows of 256 bytes: a tile's width, and the stack's room for B and for the
# sums.
WIDEST_TILE = 8
PANEL_ROWS = WIDEST_TILE * LONGEST_RUN
SUM_ROWS = 88 * REGISTER_ROWS
# The sums of this many runs are added plainly, and then compensated. With a run's own, that is 114
# of the 128 roundings that the error bound allows. A product that is split takes 12 more.
_PLAIN_RUNS = 16


class Strip(NamedTuple):
    """The columns whose sums fit the registers together."""

    number: Value
    column: Value
    mask: Value


class DepthRange(NamedTuple):
    """A range of the depth."""

    start: Value
    length: Value


class Tile:
    """The part of the result that one task computes, and the arrays that hold its sums."""

    def __init__(
        self, body: CpuBody, task: Value, lanes: Lanes, strips_in_row: int, loops: ProductLoops
    ) -> None:
        self.body, self.out, self.lanes = body, body.out, lanes
        tile, self.cut = body.out.divide(task, "cuts")
        self.matrices = matrices = Matrices(body, tile, loops, LEAST_BITS)
        self.loops = loops
        self.product = body.nest.find("dot")[0]
        self.is_packed = is_packed = self.product.attr.of is not None
        self.has_codes = isinstance(self.product.attr.of, Codes)
        top, bottom = block_range(matrices.row_tile, body["tile_rows"], body["rows"])
        passes = (bottom - top + (REGISTER_ROWS - 1)) / REGISTER_ROWS
        self.first_row, end_row = (
            minimum(top + cut * passes / body["cuts"] * REGISTER_ROWS, bottom)
            for cut in (self.cut, self.cut + 1)
        )
        self.height = end_row - self.first_row
        self.passes = maximum((self.height + (REGISTER_ROWS - 1)) / REGISTER_ROWS, 1)
        self.columns = block_range(
            matrices.column_tile, body["strips"] * self.lanes.total, body["columns"]
        )
        is_plain = not is_packed and len(loops.depth + loops.columns) == 2
        self.b_is_in_rows = is_plain and not loops.b_along_depth
        self.block_depth = body["block_runs"] * matrices.longest_run
        self.group = self.product.attr.of.group if is_packed else 1
        self.strips_in_row = strips_in_row
        self.sums = self.stack(strips_in_row * SUM_ROWS)
        self.totals = self.stack(strips_in_row * SUM_ROWS) * matrices.compensates

    def stack(self, rows: int) -> list[Pointer]:
        """An array for each part, with a spare row, as a vector may start anywhere in the last."""
        parts, dtype = self.matrices.parts, self.matrices.dtype
        return [self.out.stack(dtype, (rows + 1) * self.lanes.total) for _ in range(parts)]

    def get(self, arrays: list[Pointer], row: Value) -> Parts:
        return [read(self.out, x, row * self.lanes.total, self.lanes)[0] for x in arrays]

    def put(self, arrays: list[Pointer], row: Value, values: Parts) -> None:
        for array, value in zip(arrays, values, strict=True):
            write(self.out, array, row * self.lanes.total, [value], self.lanes)

    def each_strip(self, visit: Callable[[Strip], None]) -> None:
        first, end = self.columns

        def one(number: Value) -> None:
            column = first + number * self.lanes.total
            visit(Strip(number, column, self.out.first_lanes(end - column, self.lanes)))

        self.out.loop(0, (end - first + (self.lanes.total - 1)) / self.lanes.total, 1, one)

    def each_vector(self, strip: Strip, visit: Callable[[Cursor, Value], None]) -> None:
        """Visit a strip's columns in vectors, each with its distance from the first."""
        loops = self.loops.columns
        if len(loops) == 1:
            at = self.matrices.at(column=strip.column)
            visit(Cursor(self.body, at, self.lanes, strip.mask), const(0, INT64))
            return

        def in_batch(cursor: Cursor, skip: Value) -> None:
            visit(cursor._replace(at={**self.matrices.at(), **cursor.at}), skip)

        stop = minimum(strip.column + self.lanes.total, self.columns[1])
        each_vector(self.body, loops, strip.column, stop, self.lanes.single, in_batch)

    def panel_number(self, strip: Strip) -> Value:
        """The place of a strip's panel among those that are packed."""
        number = self.matrices.column_tile * self.body["strips"] + strip.number
        if self.loops.batches:
            in_batch = (self.body["columns"] + (self.lanes.total - 1)) / self.lanes.total
            number += self.matrices.batch_number * in_batch
        return number

    def row_at(self, row: Value) -> Coordinates:
        """The point of a row of the tile. Those past the last repeat it, and are not stored."""
        return self.matrices.at(row=self.first_row + minimum(row, self.height - 1))

    def compensate(self, place: Value, count: Value, end: Value) -> None:
        """Move the sums to the totals whenever one is due, and back at the end."""
        depth, period = self.body["depth"], _PLAIN_RUNS * self.matrices.longest_run
        is_last = eq(end, depth)

        def row(offset: Value) -> None:
            before = [select(end > period, x, 0) for x in self.get(self.totals, place + offset)]
            pairs = list(map(compensate, before, self.get(self.sums, place + offset)))
            self.put(self.totals, place + offset, [total for total, _ in pairs])
            rest = [select(is_last, total + lost, lost) for total, lost in pairs]
            self.put(self.sums, place + offset, rest)

        def rows() -> None:
            self.out.loop(0, count, 1, row)

        self.out.when((depth > period) & (is_last | eq(end % period, 0)), rows, likely=False)

    def prefetch_results(self, strip: Strip, first_row: Value, count: Value) -> None:
        """Prefetch where some rows are stored, and what is added to them, such as a residual."""
        nest, (last,) = self.body.nest, self.loops.columns[-1:]
        accesses = nest.accesses_after(nest.find("dot"))
        wanted = [
            x for x in accesses if x.step(last) == 1 and any(x.varies[i] for i in self.loops.rows)
        ]
        at = self.matrices.at(self.first_row + first_row, column=strip.column)

        def prefetch(row: Value) -> None:
            point = {**at, self.loops.rows[-1]: at[self.loops.rows[-1]] + row}
            for access in wanted:
                index = self.body.offset(access, point, INT64)
                self.out.prefetch(self.body.pointers[access.slot], index, self.lanes.total)

        if wanted:
            self.out.loop(0, count, 1, prefetch)

    def store(self, strip: Strip, row: Value, place: Value) -> None:
        def store(columns: Cursor, skip: Value) -> None:
            index = place * self.lanes.total + skip
            sums = [read(self.out, array, index, columns.lanes)[0] for array in self.sums]
            cursor = columns._replace(at={**columns.at, **self.matrices.at(self.first_row + row)})
            cursor.store(self.body.nest.stores, self.matrices.anchors(sums))

        self.each_vector(strip, store)


class TilePart:
    """A base for the classes that write some of a tile's code."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self.body, self.out = tile, tile.body, tile.out
        self.lanes, self.loops, self.matrices = tile.lanes, tile.loops, tile.matrices
