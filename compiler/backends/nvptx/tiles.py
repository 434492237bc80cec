"""Elementwise nests on the GPU with a load that runs across them. A block takes a square tile.

Such an operand passes through shared memory, so that its loads coalesce as the stores do.
"""

import math
from typing import NamedTuple

from compiler.backends.nvptx.threads import (
    BLOCK,
    WARP,
    PtxBody,
    Vectors,
    divisor_scalars,
    extent_scalars,
    index_type,
    size_scalars,
)
from compiler.codegen.crossing import Crossing
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read, write
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import minimum
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value

# Two tiles of complex128 fit the 48 KiB of shared memory that every card has.
MOST_STAGED = 2
# The extra element spreads a column of the tile over the banks of shared memory.
_PITCH = WARP + 1
_WARPS = BLOCK // WARP


def schedule(fusion: Fusion, crossing: Crossing) -> LaunchConfig:
    rows, columns = fusion.extents[crossing.loop], fusion.extents[-1]
    tiles = {"row_tiles": ceil_div(rows, WARP), "column_tiles": ceil_div(columns, WARP)}
    planes = math.prod(x for loop, x in enumerate(fusion.extents[:-1]) if loop != crossing.loop)
    dtype = index_type(fusion.size, fusion.reach)
    scalars = (
        size_scalars(dtype, {"rows": rows})
        | divisor_scalars(dtype, tiles)
        | extent_scalars(fusion, dtype)
    )
    grid = (planes * math.prod(tiles.values()), 1, 1)
    return LaunchConfig(TiledMap(crossing), scalars, grid, BLOCK)


class TiledMap(NamedTuple):
    crossing: Crossing

    def emit(self, body: PtxBody) -> None:
        out, dtype, last = body.out, body["rows"].dtype, body.nest.rank - 1
        (across, accesses), rows, columns = self.crossing, body["rows"], body.extent(last)
        rest, column_tile = out.divide(out.special("ctaid.x", dtype), "column_tiles")
        plane, row_tile = out.divide(rest, "row_tiles")
        at = body.coordinates(plane, [loop for loop in range(last) if loop != across])
        thread = out.special("tid.x", dtype)
        warp, lane = thread / WARP, thread % WARP
        top, left = row_tile * WARP, column_tile * WARP

        def point(row: Value, column: Value) -> Vectors:
            return Vectors(body, [{**at, across: row, last: column}], 1, dtype)

        staged = {}
        for number, access in enumerate(accesses):
            tile = out.shared(f"tile{number}", body.pointers[access.slot].dtype, WARP * _PITCH)
            for column in (warp + first for first in range(0, WARP, _WARPS)):
                source = point(minimum(top + lane, rows - 1), minimum(left + column, columns - 1))
                write(out, tile, column * _PITCH + lane, source.read(access))
            staged[access] = tile
        out.barrier()

        def one_row(row: Value) -> None:
            target = point(top + row, left + lane)

            def load(access: Access, displacement: Value | None) -> Parts:
                if access in staged:
                    return read(out, staged[access], lane * _PITCH + row)
                return target.read(access, displacement)

            body.store(body.nest.stores, target, target.write, read=load)

        def all_rows() -> None:
            out.loop(warp, minimum(rows - top, WARP), _WARPS, one_row, compact=True)

        out.when(left + lane < columns, all_rows)
