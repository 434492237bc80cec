"""Products on the tensor cores: of halves, of bytes, and of float32 where it may be less exact.

Slabs of A and B pass through a ring of stages in shared memory, so several are on their way while
one is multiplied. Each warp has a rectangle of the block's tile.
"""

from typing import NamedTuple

from compiler.backends.nvptx.matmul.geometry import (
    LARGE,
    SMALL,
    THIN,
    ProductSizes,
    depth_range,
    launch,
    tile_of,
)
from compiler.backends.nvptx.tensor_cores.epilogue import BAND, band_bytes, for_each_vector
from compiler.backends.nvptx.tensor_cores.mma import STEP_BYTES, TensorCore
from compiler.backends.nvptx.tensor_cores.pipeline import Pipeline
from compiler.backends.nvptx.tensor_cores.shared_tiles import (
    CHUNK,
    Axis,
    Layout,
    SharedTile,
    Source,
)
from compiler.backends.nvptx.tensor_cores.sums import Summation
from compiler.backends.nvptx.threads import WARP, PtxBody, Vectors, whole_vector, write_vectors
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts
from compiler.codegen.products import Matrices, ProductLoops
from compiler.dtypes import FLOAT32, INT32, UINT32
from compiler.ir.hlo.tensor import HALF_FACTOR
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import convert
from compiler.ir.rewrite import walk
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const
from compiler.targets import STATIC_SHARED_BYTES


class Geometry(NamedTuple):
    """The shape of a block: its tile, its warps, and the slabs and stages of its pipeline."""

    tile: tuple[int, int]
    # How many warps there are down the tile, and across it.
    warps: tuple[int, int]
    slab_bytes: int
    stages: int

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * WARP

    @property
    def shared_bytes(self) -> int:
        bands = self.threads // WARP * band_bytes(self.tile[1] // self.warps[1])
        return max(self.stages * sum(self.tile) * self.slab_bytes, bands)


def schedule(fusion: Fusion, capability: int) -> LaunchConfig | None:
    """The launch on the tensor cores, or None if they cannot take these operands."""
    product, loops = fusion.nest.find("dot")[0], ProductLoops.of(fusion.nest)
    a, b = map(Source.of, product.args)
    if a is None or b is None:
        return None
    dtypes = a.load.dtype, b.load.dtype, product.dtype
    if (core := TensorCore.of(*dtypes, capability, fusion.precision)) is None:
        return None
    sizes = ProductSizes(*loops.sizes(fusion))
    layouts = (
        Layout.of(fusion, a, loops.rows, loops.depth),
        Layout.of(fusion, b, loops.columns, loops.depth),
    )
    is_rounded = core.a is FLOAT32 or any(
        x.op == "cast" and x.attr == HALF_FACTOR for x in walk(product.args)
    )
    depth = ceil_div(sizes.depth, fusion.splits)
    summation = Summation.of(core, depth, is_rounded, capability)
    geometry = _geometry(sizes, core, layouts, summation)
    chosen = TensorTiled(core, geometry, layouts, summation, whole_vector(fusion), loops)
    slab = geometry.slab_bytes // core.a.itemsize
    config = launch(fusion, chosen, sizes, geometry.tile, slab, geometry.threads)
    return config._replace(shared_bytes=geometry.shared_bytes)


def _geometry(
    sizes: ProductSizes, core: TensorCore, layouts: tuple[Layout, ...], summation: Summation
) -> Geometry:
    # Elements that are loaded one by one wait in registers, which a large tile has none left of.
    is_wide = all(x.run > 1 or core.a is FLOAT32 for x in layouts)
    tile = sizes.tile(may_be_large=is_wide)
    tile = tile if is_wide else (max(tile[0], SMALL), max(tile[1], SMALL))
    is_whole = all(x.run * core.a.itemsize == CHUNK for x in layouts)
    if tile == (LARGE, LARGE) and is_whole and summation.in_cores and core.is_ampere:
        # Each copy in a trip has an address in registers, which the totals of runs need too.
        if summation.run and core.a is FLOAT32:
            return Geometry(tile, (2, 4), 4 * STEP_BYTES, 3)
        steps = 2 if summation.run else 4
        # Its 96 KiB fit every card from sm_80 on, and twice on an H100.
        return Geometry(tile, (2, 2), steps * STEP_BYTES, 12 // steps)
    is_roomy = tile == (LARGE, LARGE) and (summation.run or not core.is_ampere)
    down = 1 if tile[0] == THIN else 4 if tile[1] == THIN else 2
    slab = 2 * STEP_BYTES * (2 if is_wide and LARGE not in tile else 1)
    # A load to registers has to end within its own trip, so more stages would not help it.
    stages = min(STATIC_SHARED_BYTES // (sum(tile) * slab), 4 if core.is_ampere else 2)
    return Geometry(tile, (down, (8 if is_roomy else 4) // down), slab, stages)


class TensorTiled(NamedTuple):
    core: TensorCore
    geometry: Geometry
    layouts: tuple[Layout, Layout]
    summation: Summation
    # How many adjacent results a thread finishes at once.
    length: int
    loops: ProductLoops

    def emit(self, body: PtxBody) -> None:
        _Block(body, self).emit()


class _Block:
    def __init__(self, body: PtxBody, schedule: TensorTiled) -> None:
        self.body, self.out, self.schedule, self.core = body, body.out, schedule, schedule.core
        out, geometry, loops = body.out, schedule.geometry, schedule.loops
        (rows, columns), (down, across) = geometry.tile, geometry.warps
        self.index = body["rows"].dtype
        self.matrices = Matrices(body, out.special("ctaid.x", self.index), loops, INT32.bits)
        row_tile, column_tile = tile_of(self.matrices, in_bands=rows == LARGE)
        self.corner = row_tile * rows, column_tile * columns
        self.start, self.stop, self.first_result = depth_range(body)
        self.slab = geometry.slab_bytes // self.core.a.itemsize
        depth, batch = Axis(loops.depth, self.stop), self.matrices.at()
        lines = Axis(loops.rows, body["rows"]), Axis(loops.columns, body["columns"])
        self.a, self.b = (
            SharedTile(body, operand, layout, (size, self.slab), (axis, depth), batch)
            for operand, layout, size, axis in zip(
                body.nest.find("dot")[0].args, schedule.layouts, geometry.tile, lines, strict=True
            )
        )
        self.rows, self.columns = rows // down, columns // across
        warp = out.special("tid.x", UINT32) / WARP
        self.top, self.left = warp / across * self.rows, warp % across * self.columns
        self.lanes = Lanes(1, self.rows * self.columns // WARP)
        self.pipeline = Pipeline(
            (self.a, self.b),
            lambda k: [(line, k) for line in self.corner],
            (self.start, self.slab),
            geometry.threads,
            self.core.is_ampere,
            stages=geometry.stages,
        )

    def emit(self) -> None:
        out, schedule, zero = self.out, self.schedule, const(0, self.core.sums)
        self.pipeline.fill()
        sums = schedule.summation.sums(out, self._slabs, (self.start, self.stop), zero, self.lanes)
        self.pipeline.wait()
        pieces, warps = out.pieces(sums, self.lanes), schedule.geometry.threads // WARP
        for_each_vector(pieces, self.a, self.b, self.columns, warps, schedule.length, self._store)

    def _slabs(self, start: Value, stop: Value, sums: Value) -> Value:
        (sums,) = self.out.loop(
            start, stop, self.slab, self._slab, [sums], self.lanes, compact=True
        )
        return sums

    def _slab(self, k: Value, sums: Value) -> State:
        (a, b), pieces = self.pipeline.arrive(k), self.out.pieces(sums, self.lanes)
        count = self.schedule.geometry.slab_bytes // STEP_BYTES
        together = 1 if self.schedule.summation.in_cores else count
        copies = self.pipeline.refill(k)
        for first in range(0, count, together):
            pieces = self._multiply(a, b, range(first, first + together), pieces)
        for finish in copies:
            finish()
        return [self.out.join(pieces)]

    def _multiply(
        self, a_start: Value, b_start: Value, steps: range, sums: list[Value]
    ) -> list[Value]:
        """Add some steps to the sums, which go by bands of 16 rows, then by B's fragments."""
        out, core, before, after = self.out, self.core, iter(sums), list[Value]()
        b = [
            column
            for skip in range(0, self.columns, BAND)
            for column in core.rounded(out, self.b.fragments(b_start, self.left, skip, steps, True))
        ]
        for skip in range(0, self.rows, BAND):
            a = core.rounded(out, self.a.fragments(a_start, self.top, skip, steps, is_b=False))
            for column in b:
                own = [next(before) for _ in range(4)]
                if self.schedule.summation.in_cores:
                    after += core.multiply(out, a, column, own)
                else:
                    slab = core.multiply(out, a, column)
                    after += out.compute([x + y for x, y in zip(own, slab, strict=True)])
        return after

    def _store(self, down: Value, across: Value, sums: Parts) -> None:
        body, length = self.body, self.schedule.length
        row = self.corner[0] + convert(self.top + down, self.index)
        column = self.corner[1] + convert(self.left + across, self.index)
        at = self.matrices.at(row, None, column)

        def write_result(access: Access, values: Parts) -> None:
            offset = self.first_result + body.offset(access, at, self.index)
            write_vectors(body, access, [offset], length, values)

        point, anchors = Vectors(body, [at], length, self.index), self.matrices.anchors(sums)
        self.out.when(
            (row < body["rows"]) & (column < body["columns"]),
            lambda: body.store(body.nest.stores, point, write_result, anchors),
        )
