"""What both targets' matrix products share: the roles of their loops, and their tiles.

A product's nest has the loops of its batches and rows, then of its depth, then of its columns.
Each role may have several loops: a convolution's depth is its window and its channels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from compiler.codegen.accumulators import LONGEST_RUN
from compiler.codegen.body import KernelBody, Out, Point
from compiler.codegen.memory import Parts
from compiler.dtypes import DType, sized
from compiler.ir.loops import Fusion, Nest, accesses_under, loops_under
from compiler.ir.machine import convert
from compiler.ir.sizes import ceil_div, surely_at_most
from compiler.ir.value import Value
from compiler.passes.fusion.fuse import source_of


class ProductLoops(NamedTuple):
    """The loops that have each role in a product's nest."""

    batches: tuple[int, ...]
    rows: tuple[int, ...]
    depth: tuple[int, ...]
    columns: tuple[int, ...]
    # Whether each operand's neighbours in memory lie along the depth.
    a_along_depth: bool
    b_along_depth: bool

    @classmethod
    def of(cls, nest: Nest) -> "ProductLoops":
        """The roles in a nest. Batches that share one B count as rows."""
        (a, b), depth = nest.find("dot")[0].args, tuple(nest.loops(reduced=True))
        outer, b_varies = range(depth[0]), loops_under([b], nest.rank)
        return cls(
            tuple(loop for loop in outer if b_varies[loop]),
            tuple(loop for loop in outer if not b_varies[loop]),
            depth,
            tuple(range(depth[-1] + 1, nest.rank)),
            *(any(x.step(depth[-1]) == 1 for x in accesses_under([side])) for side in (a, b)),
        )

    def sizes(self, fusion: Fusion) -> list[int]:
        """The number of batches, rows, steps of the depth, and columns."""
        roles = (self.batches, self.rows, self.depth, self.columns)
        return [math.prod(fusion.extents[loop] for loop in loops) for loops in roles]


class Tiling(NamedTuple):
    """A product's sizes, and how many tiles of the result there are along each axis."""

    batches: int
    rows: int
    depth: int
    columns: int
    row_tiles: int
    column_tiles: int

    @classmethod
    def of(cls, sizes: Sequence[int], tile_rows: int, tile_columns: int) -> "Tiling":
        batches, rows, depth, columns = sizes
        tiles = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
        return cls(batches, rows, depth, columns, *tiles)

    @property
    def tiles(self) -> int:
        return self.batches * self.row_tiles * self.column_tiles


def repeats_elements(operand: Value) -> bool:
    """Whether an operand may be larger than the tensor that it is read from, as windows are."""
    return not surely_at_most(operand.size, source_of(operand).size)


def element_type(nest: Nest) -> DType:
    return nest.find("dot")[0].dtype


class Matrices:
    """The two operands and the result, as one tile of a product sees them."""

    def __init__(
        self,
        body: KernelBody[Out],
        tile: Value,
        loops: ProductLoops,
        least_bits: int,
        is_tiled: bool = True,
    ) -> None:
        """`tile` is the tile's number or, unless the product `is_tiled`, a batch's."""
        self.body, self.loops = body, loops
        self._results = body.nest.find("dot")
        operands = self._results[0].args
        self.parts = len(operands) // 2
        self._a, self._b = operands[: self.parts], operands[self.parts :]
        self.b_accesses = accesses_under(self._b)
        part = self._results[0].dtype
        # Narrow integers wrap alike in any wider type, and multiply faster there.
        self.dtype = sized(part.kind, max(part.bits, least_bits))
        self.converts_a = self._a[0].op != "load" or self.dtype is not part
        self.compensates = part.kind == "float"
        # A complex product adds twice to each part.
        self.longest_run = LONGEST_RUN // self.parts
        if is_tiled:
            tile, self.column_tile = body.out.divide(tile, "column_tiles")
            tile, self.row_tile = body.out.divide(tile, "row_tiles")
        self.batch_number = tile
        self._batch = body.coordinates(tile, loops.batches)

    def at(
        self, row: Value | None = None, k: Value | None = None, column: Value | None = None
    ) -> dict[int, Value]:
        """The point with these positions, in this tile's batch."""
        found = dict(self._batch)
        for flat, loops in zip((row, k, column), self.loops[1:4], strict=True):
            if flat is not None:
                found |= self.body.coordinates(flat, loops)
        return found

    def a(self, point: Point) -> Parts:
        return [convert(x, self.dtype) for x in self.body.instantiate(self._a, point)]

    def b(self, point: Point) -> Parts:
        return [convert(x, self.dtype) for x in self.body.instantiate(self._b, point)]

    def anchors(self, sums: Parts) -> dict[Value, Value]:
        return {result: convert(sums[result.attr.part], result.dtype) for result in self._results}
