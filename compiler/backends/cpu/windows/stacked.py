"""A nest's stores for several short rows at once, so that their long chains of math overlap."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.dtypes import INT64, DType
from compiler.ir.loops import Access
from compiler.ir.machine import minimum
from compiler.ir.rewrite import walk
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const

# With more instructions than this in all, the rows go through a loop.
_MOST_UNROLLED = 700
# The registers that go through the stores' formulas side by side.
_MOST_REGISTERS = 5


class Stacked(NamedTuple):
    """Cursors with the same lanes and mask, whose values are the copies of one value."""

    cursors: Sequence[Cursor]
    mask: None = None

    def joined(self, values: Sequence[Value]) -> Value:
        first = self.cursors[0]
        return first.body.out.join(values, first.lanes)

    def coordinate(self, loop: int, dtype: DType) -> Value:
        return self.joined([cursor.coordinate(loop, dtype) for cursor in self.cursors])

    def read(self, access: Access, _displacement: Value | None) -> Parts:
        first, last = self.cursors[0], self.cursors[-1]
        if all(at is last.at[loop] for loop, at in first.at.items() if access.varies[loop]):
            return first.read(access)
        parts = zip(*(cursor.read(access) for cursor in self.cursors), strict=True)
        return list(map(self.joined, parts))

    def write(self, access: Access, values: Parts) -> None:
        out, lanes = self.cursors[0].body.out, self.cursors[0].lanes
        pieces = [
            out.pieces(x, Lanes(lanes.width, lanes.copies * len(self.cursors))) for x in values
        ]
        for row, cursor in enumerate(self.cursors):
            own = [x[row * lanes.copies :][: lanes.copies] for x in pieces]
            cursor.write(access, [out.join(x, lanes.single) for x in own])


def store_each(
    body: CpuBody,
    anchor: Value,
    sums: Sequence[Value],
    lanes: Lanes,
    cursor_at: Callable[[Value], Cursor],
    count: Value | None = None,
) -> None:
    """Write the nest's stores for each row of `sums`, or for the first `count` of them."""
    nest, out = body.nest, body.out
    # A gather's displacement and a check's mask belong to one row.
    is_plain = not nest.has_status and not any(x.args for x in nest.find("load"))
    size = sum(1 for x in walk(nest.results, [anchor]) if x.args) * lanes.copies * len(sums)
    if not is_plain or size > _MOST_UNROLLED:
        waiting = out.stack(anchor.dtype, len(sums) * lanes.total)

        def one(row: Value) -> None:
            (own,) = read(out, waiting, row * lanes.total, lanes)
            cursor_at(row).store(nest.stores, {anchor: own})

        for row, own in enumerate(sums):
            write(out, waiting, const(row * lanes.total, INT64), [own], lanes)
        out.loop(const(0, INT64), len(sums) if count is None else minimum(count, len(sums)), 1, one)
        return
    # Rows past the count go to the place of the last one, which is stored after them.
    rows = range(len(sums))[:: 1 if count is None else -1]
    together = ceil_div(len(rows), ceil_div(len(rows) * lanes.copies, _MOST_REGISTERS))
    for first in range(0, len(rows), together):
        numbers = [const(row, INT64) for row in rows[first : first + together]]
        point = Stacked([cursor_at(x if count is None else minimum(x, count - 1)) for x in numbers])
        joined = point.joined([sums[row] for row in rows[first : first + together]])
        body.store(nest.stores, point, point.write, {anchor: joined})
