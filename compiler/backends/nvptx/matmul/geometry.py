"""How a product is cut into blocks, so that they fill the card: its tile, and its depth's splits.

A model's rows vary from call to call, so up to `_FEW_ROWS` of them share their kernels. Only with
a large B, where the work is worth another kernel, does a choice depend on how few they are.
"""

import math
from typing import NamedTuple

from compiler.backends.nvptx.threads import (
    MULTIPROCESSORS,
    PtxBody,
    divisor_scalars,
    extent_scalars,
    index_type,
    size_scalars,
)
from compiler.codegen.kernel import LaunchConfig, Schedule
from compiler.codegen.products import Matrices, Tiling
from compiler.ir.hlo.tensor import matrices
from compiler.ir.loops import Fusion
from compiler.ir.machine import minimum, select
from compiler.ir.sizes import ceil_div, largest, round_up, smallest, surely_at_most
from compiler.ir.value import Value

_FEW_ROWS = 512
# A B with at least this many elements counts as large.
LARGE_B = 1 << 22
# These are the sides that a tile may have.
THIN, SMALL, MEDIUM, LARGE = 16, 32, 64, 128
_ROWS_OF_TILES = 8
# A split must save more than the launch that adds the splits up costs.
_SHORTEST_SPLIT, _SHORTEST_TENSOR_SPLIT = 256, 512


class ProductSizes(NamedTuple):
    batches: int
    rows: int
    depth: int
    columns: int

    @classmethod
    def of(cls, product: Value) -> "ProductSizes":
        """The sizes of a `dot`. Batches that share one B count as rows."""
        (*batch, rows, columns), b = product.shape, product.args[1]
        if len(matrices(b).shape) == 2:
            return cls(1, math.prod(batch) * rows, b.shape[-2], columns)
        return cls(math.prod(batch), rows, b.shape[-2], columns)

    @property
    def has_steady_kernels(self) -> bool:
        """Whether no choice may depend on the number of rows."""
        return self.batches == 1 and not (
            surely_at_most(LARGE_B, self.depth * self.columns)
            or surely_at_most(_FEW_ROWS + 1, self.rows)
        )

    @property
    def is_tiny(self) -> bool:
        """Whether most of the smallest tile would be idle."""
        return surely_at_most(self.columns, THIN) and (
            surely_at_most(self.depth, THIN) or surely_at_most(self.rows * self.columns, MEDIUM)
        )

    def blocks(self, tile: tuple[int, int]) -> int:
        return Tiling.of(self, *tile).tiles

    def tile(self, may_be_large: bool) -> tuple[int, int]:
        """A tile's rows and columns. Large tiles pay only with one for each multiprocessor."""
        if self.has_steady_kernels:
            return (SMALL if surely_at_most(self.rows, _FEW_ROWS) else MEDIUM), MEDIUM
        if surely_at_most(self.rows, THIN):
            return THIN, MEDIUM
        if surely_at_most(self.columns, THIN):
            return MEDIUM, THIN
        if surely_at_most(self.rows, SMALL):
            return SMALL, SMALL if surely_at_most(self.columns, SMALL) else MEDIUM
        rows, columns = (
            LARGE if surely_at_most(MEDIUM + 1, size) else MEDIUM
            for size in (self.rows, self.columns)
        )
        if may_be_large and surely_at_most(MULTIPROCESSORS, self.blocks((rows, columns))):
            return rows, columns
        return MEDIUM, MEDIUM

    def splits(self, on_tensor_cores: bool) -> int:
        """Into how many ranges the depth is cut. Each is a block of its own."""
        shortest = _SHORTEST_TENSOR_SPLIT if on_tensor_cores else _SHORTEST_SPLIT
        if not surely_at_most((4 if on_tensor_cores else 2) * shortest, self.depth):
            return 1
        tile = self.tile(may_be_large=False)
        blocks = self.blocks(tile)
        if not self.has_steady_kernels and surely_at_most(MULTIPROCESSORS, blocks):
            return 1
        # A thin tile waits for memory, so it needs more blocks to keep enough loads in flight.
        wanted = MULTIPROCESSORS * (8 if THIN in tile else 2)
        return largest(2, smallest(self.depth // shortest, ceil_div(wanted, blocks)))


def launch(
    fusion: Fusion,
    schedule: Schedule,
    of: ProductSizes,
    tile: tuple[int, int],
    slab: int,
    block: int,
) -> LaunchConfig:
    """The launch of a block for each tile and split. A split's range is whole slabs."""
    tiling, dtype = Tiling.of(of, *tile), index_type(fusion.reach, 2 * of.depth)
    scalars = size_scalars(dtype, {"rows": of.rows, "columns": of.columns, "depth": of.depth})
    chunk = round_up(ceil_div(of.depth, fusion.splits), slab)
    scalars |= size_scalars(dtype, {"chunk": chunk, "results": fusion.extent(reduced=False)})
    scalars |= divisor_scalars(
        dtype, {"row_tiles": tiling.row_tiles, "column_tiles": tiling.column_tiles}
    )
    grid = (tiling.tiles, fusion.splits, 1)
    return LaunchConfig(schedule, scalars | extent_scalars(fusion, dtype), grid, block)


def depth_range(body: PtxBody) -> tuple[Value, Value, Value]:
    """Where this block's split of the depth starts and stops, and where its results start."""
    split = body.out.special("ctaid.y", body["depth"].dtype)
    start = split * body["chunk"]
    return start, minimum(start + body["chunk"], body["depth"]), split * body["results"]


def tile_of(matrices: Matrices, in_bands: bool) -> tuple[Value, Value]:
    """The row and the column of this block's tile.

    With `in_bands`, blocks go down a few rows of tiles before they go across. Those that run
    together then share more of B, which keeps it in the cache.
    """
    row, column, body = matrices.row_tile, matrices.column_tile, matrices.body
    if not in_bands:
        return row, column
    top = row - row % _ROWS_OF_TILES
    number = (row - top) * body["column_tiles"] + column
    is_whole = top + _ROWS_OF_TILES <= body["row_tiles"]
    down, across = top + number % _ROWS_OF_TILES, number / _ROWS_OF_TILES
    return select(is_whole, down, row), select(is_whole, across, column)
