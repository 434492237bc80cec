"""Which kernel a product has, and how it is cut into tasks."""

from typing import NamedTuple

from compiler.backends.cpu.matmul import small, strips
from compiler.backends.cpu.matmul.blocks import Blocks
from compiler.backends.cpu.matmul.byte_packing import byte_strip_lanes
from compiler.backends.cpu.matmul.few_rows import FewRows, has_few_rows, suits_few_rows
from compiler.backends.cpu.matmul.one_row import OneRow
from compiler.backends.cpu.matmul.packing import strip_lanes
from compiler.backends.cpu.matmul.tile import REGISTER_ROWS, SUM_ROWS, WIDEST_TILE, Tile
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import MOST_TASK_COST, each_task, even_share, launch_config
from compiler.backends.cpu.vectors.cursor import CpuBody
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.products import ProductLoops, Tiling
from compiler.dtypes import FLOAT
from compiler.ir.hlo.codes import Codes
from compiler.ir.loops import Fusion
from compiler.ir.sizes import ceil_div, largest, round_up, smallest, surely_at_most, surely_equal
from compiler.ir.value import Value
from compiler.passes.scalar.cost import work_per_element

# A tile's width is counted in rows of this many bytes of sums.
_ROW_BYTES = 256
# A tile that copies B is taller, to spread the copy's cost.
_MOST_TILE_ROWS, _MOST_PACKED_TILE_ROWS = 44 * REGISTER_ROWS, 22 * REGISTER_ROWS
# With packed weights, few tiles are cut into lower ones for the threads to share.
_TASKS_WANTED = 24
_LEAST_TILE_ROWS = 4 * REGISTER_ROWS
# One row waits for memory, and takes as long as this many tiles of the lowest height would.
_STREAMING_COST = 4
# A narrow last strip must save one part in this many.
_LEAST_SAVING = 16


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    product, loops = fusion.nest.find("dot")[0], ProductLoops.of(fusion.nest)
    _, rows, depth, columns = sizes = loops.sizes(fusion)
    is_packed = product.attr.of is not None
    if is_packed and product.attr.of.group > 1 and product.dtype.is_integer:
        block = columns // product.attr.of.column_blocks
        return strips.schedule(fusion, processor, byte_strip_lanes(block, processor))
    if not is_packed and (config := small.schedule(fusion, processor, loops)):
        return config
    lanes = strip_lanes(columns, product.dtype, processor, is_packed)
    is_plain = is_packed and product.attr.of.group == 1 and product.dtype in FLOAT
    if is_plain and not isinstance(product.attr.of, Codes) and strips.suits_floats(fusion, loops):
        return strips.schedule(fusion, processor, lanes, _last_strip(columns, lanes))
    strips_in_row = _ROW_BYTES * 8 // (processor.vector_registers * processor.vector_bytes)
    work = depth + work_per_element(fusion.nest)
    affordable = MOST_TASK_COST // (smallest(strips_in_row * lanes.total, columns) * work)
    tallest = _MOST_PACKED_TILE_ROWS if is_packed else _MOST_TILE_ROWS
    most_rows = smallest(tallest, largest(REGISTER_ROWS, affordable))
    tile_rows = round_up(even_share(rows, most_rows), REGISTER_ROWS)
    width = 1 if is_packed else _tile_width(tile_rows, columns, work, strips_in_row * lanes.total)
    # Each step of a transposed A is another cache line, so few steps fit the first cache.
    is_near = loops.a_along_depth or (is_packed and product.attr.of.group > 1)
    block_runs = WIDEST_TILE // width if is_near else 1
    if isinstance(product.attr.of, Codes):
        # Few rows use an unpacked block only briefly, so it should stay in the first cache.
        block_runs = smallest(block_runs, largest(1, tile_rows // REGISTER_ROWS - 2))
    is_one_row = is_plain and surely_equal(rows, 1) and len(loops.depth) == 1
    tile_strips = strips_in_row * width
    tiling, cuts = Tiling.of(sizes, tile_rows, tile_strips * lanes.total), 1
    if is_packed:
        cuts = largest(1, smallest(_TASKS_WANTED // tiling.tiles, tile_rows // _LEAST_TILE_ROWS))
    return launch_config(
        Tiled(
            lanes, strips_in_row, loops, _last_strip(columns, lanes) if is_packed else 0, is_one_row
        ),
        fusion,
        tiling.tiles * cuts,
        ceil_div(tile_rows, cuts)
        * smallest(tile_strips * lanes.total, largest(columns, lanes.width)),
        depth * (_STREAMING_COST if is_one_row else 1),
        tile_rows=tile_rows,
        cuts=cuts,
        strips=tile_strips,
        block_runs=block_runs,
        **tiling._asdict(),
    )


def _last_strip(columns: int, lanes: Lanes) -> int:
    """The last strip's registers, if it is narrow enough to pay for code of its own, or else 0."""
    registers = ceil_div(columns, lanes.width)
    for own in range(1, lanes.copies):
        is_worth_it = surely_at_most(registers, _LEAST_SAVING * (lanes.copies - own))
        if is_worth_it and surely_equal(registers % lanes.copies, own):
            return own
    return 0


def _tile_width(tile_rows: int, columns: int, work: int, row_columns: int) -> int:
    """A tile's width, in rows of 256 bytes. A low tile is wide, as its time goes to reading B."""
    fitting = smallest(
        WIDEST_TILE,
        SUM_ROWS // tile_rows,
        columns // (4 * row_columns),
        MOST_TASK_COST // (tile_rows * row_columns * work),
    )
    return 1 << largest(fitting, 1).bit_length() - 1


class Tiled(NamedTuple):
    lanes: Lanes
    strips_in_row: int
    loops: ProductLoops
    # The registers of the last strip if it has narrower code of its own, or else 0.
    last_strip: int
    is_one_row: bool

    def emit(self, body: CpuBody) -> None:
        def task(number: Value) -> None:
            tile = Tile(body, number, self.lanes, self.strips_in_row, self.loops)
            if self.is_one_row:
                OneRow(tile).emit()
            elif suits_few_rows(tile):
                body.out.when(has_few_rows(tile), FewRows(tile).emit, Blocks(tile).emit)
            else:
                Blocks(tile, self.last_strip).emit()

        each_task(body, task)
