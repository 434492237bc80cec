"""Products of halves and of bytes, on the tensor cores.

Slabs of A and B pass through a ring of stages in shared memory, so several are on their way while
one is multiplied. Each warp has a rectangle of the block's tile.

Tensor cores cut their float sums towards zero. So each slab is summed from 0 and then added in
ordinary arithmetic, and in a long product those sums are compensated as all others are.
"""

from typing import NamedTuple

from compiler.backends.nvptx.bands import BAND, for_each_vector
from compiler.backends.nvptx.geometry import LARGE, SMALL, THIN, Sizes, depth_range, launch
from compiler.backends.nvptx.staging import Axis, Layout, Pipeline, SharedTile, Source
from compiler.backends.nvptx.tensor_cores import STEP_BYTES, TensorCore
from compiler.backends.nvptx.threads import WARP, PtxBody, Vectors, whole_vector, write_vectors
from compiler.codegen.accumulators import compensate
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts
from compiler.codegen.products import Matrices, ProductLoops
from compiler.dtypes import INT32, UINT32
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import convert, minimum
from compiler.ir.sizes import ceil_div, surely_at_most
from compiler.ir.value import Value, const

# A term may cost half an epsilon within its slab, and a slab half an epsilon when it is added. So
# with slabs of up to 64 terms, this many terms stay within the 64 epsilons that are promised.
_LONGEST_RUN = 2048
_WARPS = 4


def schedule(fusion: Fusion, capability: int) -> LaunchConfig | None:
    """None if the tensor cores cannot take these operands."""
    product, loops = fusion.nest.find("dot")[0], ProductLoops.of(fusion.nest)
    a, b = map(Source.of, product.args)
    if a is None or b is None:
        return None
    if (core := TensorCore.of(a.load.dtype, b.load.dtype, product.dtype, capability)) is None:
        return None
    sizes = Sizes(*loops.sizes(fusion))
    layouts = (
        Layout.of(fusion, a, loops.rows, loops.depth),
        Layout.of(fusion, b, loops.columns, loops.depth),
    )
    is_long = not core.a.is_integer and not surely_at_most(
        ceil_div(sizes.depth, fusion.splits), _LONGEST_RUN
    )
    # Elements that are loaded one by one wait in registers, which a large tile has none left of.
    is_wide = all(layout.run > 1 for layout in layouts)
    tile = sizes.tile(may_be_large=is_wide)
    tile = tile if is_wide else (max(tile[0], SMALL), max(tile[1], SMALL))
    is_roomy = tile == (LARGE, LARGE) and (is_long or not core.is_ampere)
    slab = 2 * STEP_BYTES * (2 if is_wide and LARGE not in tile else 1)
    chosen = TensorTiled(
        core,
        tile,
        warps=2 * _WARPS if is_roomy else _WARPS,
        slab_bytes=slab,
        layouts=layouts,
        is_long=is_long,
        length=whole_vector(fusion),
        loops=loops,
    )
    return launch(fusion, chosen, sizes, tile, slab // core.a.itemsize, chosen.warps * WARP)


class TensorTiled(NamedTuple):
    core: TensorCore
    tile: tuple[int, int]
    warps: int
    slab_bytes: int
    layouts: tuple[Layout, Layout]
    is_long: bool
    # How many adjacent results a thread finishes at once.
    length: int
    loops: ProductLoops

    def emit(self, body: PtxBody) -> None:
        _Block(body, self).emit()


class _Block:
    def __init__(self, body: PtxBody, schedule: TensorTiled) -> None:
        self.body, self.out, self.schedule, self.core = body, body.out, schedule, schedule.core
        out, (rows, columns), loops = body.out, schedule.tile, schedule.loops
        self.index = body["rows"].dtype
        self.matrices = Matrices(body, out.special("ctaid.x", self.index), loops, INT32.bits)
        self.corner = self.matrices.row_tile * rows, self.matrices.column_tile * columns
        self.start, self.stop, self.first_result = depth_range(body)
        self.slab = schedule.slab_bytes // self.core.a.itemsize
        depth, batch = Axis(loops.depth, self.stop), self.matrices.at()
        lines = Axis(loops.rows, body["rows"]), Axis(loops.columns, body["columns"])
        self.a, self.b = (
            SharedTile(body, operand, layout, (size, self.slab), (axis, depth), batch)
            for operand, layout, size, axis in zip(
                body.nest.find("dot")[0].args, schedule.layouts, schedule.tile, lines, strict=True
            )
        )
        down = 1 if rows == THIN else _WARPS if columns == THIN else 2
        across = schedule.warps // down
        self.rows, self.columns = rows // down, columns // across
        warp = out.special("tid.x", UINT32) / WARP
        self.top, self.left = warp / across * self.rows, warp % across * self.columns
        self.lanes = Lanes(1, self.rows * self.columns // WARP)

    def emit(self) -> None:
        out = self.out
        pipeline = Pipeline(
            (self.a, self.b),
            lambda k: [(line, k) for line in self.corner],
            (self.start, self.slab),
            self.schedule.warps * WARP,
            self.core.is_ampere,
        )

        def one_slab(k: Value, sums: Value) -> State:
            return pipeline.trip(k, lambda a, b: [self._multiply(a, b, sums)])

        def slabs(start: Value, stop: Value, sums: Value) -> Value:
            return out.loop(start, stop, self.slab, one_slab, [sums], self.lanes, compact=True)[0]

        def one_run(start: Value, total: Value, running: Value) -> State:
            stop = minimum(start + _LONGEST_RUN, self.stop)
            return compensate(total, slabs(start, stop, running))

        pipeline.fill()
        zero = const(0, self.core.sums)
        if self.schedule.is_long:
            total, running = out.loop(
                self.start, self.stop, _LONGEST_RUN, one_run, [zero] * 2, self.lanes, compact=True
            )
            sums = total + running
        else:
            sums = slabs(self.start, self.stop, zero)
        pipeline.wait()
        pieces, warps = out.pieces(sums, self.lanes), self.schedule.warps
        for_each_vector(
            pieces, self.a, self.b, self.columns, warps, self.schedule.length, self._store
        )

    def _multiply(self, a_start: Value, b_start: Value, sums: Value) -> Value:
        """The sums go by bands of 16 rows, then by fragments of B, in fours."""
        out, steps = self.out, range(self.schedule.slab_bytes // STEP_BYTES)
        before, after = iter(out.pieces(sums, self.lanes)), list[Value]()
        b = [
            column
            for skip in range(0, self.columns, BAND)
            for column in self.b.fragments(b_start, self.left, skip, steps, is_b=True)
        ]
        for skip in range(0, self.rows, BAND):
            a = self.a.fragments(a_start, self.top, skip, steps, is_b=False)
            for column in b:
                own = [next(before) for _ in range(4)]
                if self.core.a.is_integer:
                    after += self.core.multiply(out, a, column, own)
                else:
                    slab = self.core.multiply(out, a, column)
                    after += out.compute([x + y for x, y in zip(own, slab, strict=True)])
        return out.join(after)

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
