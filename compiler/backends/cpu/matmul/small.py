"""Many small products on the host, which are read where they lie: a copy would cost more."""

from typing import NamedTuple

from compiler.backends.cpu.matmul.packing import LEAST_BITS, strip_lanes
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import block_range, each_task, launch_config, task_elements
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import CACHE_LINE
from compiler.backends.cpu.vectors.register_tiles import outer_products
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.products import Matrices, ProductLoops, element_type
from compiler.dtypes import INT64
from compiler.ir.loops import Access, Fusion, accesses_under
from compiler.ir.machine import minimum
from compiler.ir.sizes import ceil_div, largest, surely_at_most
from compiler.ir.value import Value, const

_LARGEST_SIDE = 32
# Up to this many rows and steps are written out with no loop.
_TINY = 4


def schedule(fusion: Fusion, processor: Processor, loops: ProductLoops) -> LaunchConfig | None:
    batches, rows, depth, columns = loops.sizes(fusion)
    if not loops.batches or len(loops.depth + loops.columns) > 2:
        return None
    if not all(surely_at_most(size, _LARGEST_SIDE) for size in (rows, depth, columns)):
        return None
    dtype = element_type(fusion.nest)
    lanes = strip_lanes(columns, dtype, processor, is_packed=False)
    # A transposed B would be gathered here, which pays only for the smallest.
    if columns > lanes.total or (loops.b_along_depth and columns > _TINY):
        return None
    task_batches = largest(1, task_elements(fusion) // (rows * lanes.total))
    is_tiny = rows <= _TINY and depth <= _TINY
    is_narrow = (
        16 * lanes.copies * (2 if dtype.kind == "complex" else 1) <= processor.vector_registers
    )
    height = int(rows) if is_tiny else 8 if is_narrow and rows % 8 == 0 else 4
    return launch_config(
        Small(lanes, loops, height, int(depth) if is_tiny else 0),
        fusion,
        ceil_div(batches, task_batches),
        task_batches * rows * lanes.total,
        depth,
        batches=batches,
        task_batches=task_batches,
        rows=rows,
        depth=depth,
        columns=columns,
    )


class Small(NamedTuple):
    lanes: Lanes
    loops: ProductLoops
    # The rows whose sums are in registers together.
    height: int
    # The depth, if it and the rows are few enough to need no loops.
    unrolled: int

    def emit(self, body: CpuBody) -> None:
        def task(number: Value) -> None:
            first, end = block_range(number, body["task_batches"], body["batches"])
            body.out.loop(first, end, 1, lambda batch: self._multiply(body, batch))

        each_task(body, task)

    def _multiply(self, body: CpuBody, batch: Value) -> None:
        out, zero = body.out, const(0, INT64)
        matrices = Matrices(body, batch, self.loops, LEAST_BITS, is_tiled=False)
        mask, parts = out.first_lanes(body["columns"], self.lanes), matrices.parts

        def along_row(row: Value | None = None, k: Value | None = None) -> Cursor:
            return Cursor(body, matrices.at(row, k, zero), self.lanes, mask)

        def multiply(rows: list[Value], depth: Value | int) -> None:
            sums = outer_products(
                out,
                [const(0, matrices.dtype)] * (len(rows) * parts),
                len(rows),
                self.lanes,
                depth,
                lambda row, k: matrices.a(Cursor(body, matrices.at(rows[row], k))),
                lambda k: matrices.b(along_row(k=k)),
            )
            for number, row in enumerate(rows):
                own = sums[number * parts :][:parts]
                along_row(row).store(body.nest.stores, matrices.anchors(own))

        def some_rows(first: Value) -> None:
            """Multiply `height` rows. Those past the last repeat it, and store the same again."""
            rows = [minimum(first + row, body["rows"] - 1) for row in range(self.height)]
            self._prefetch_ahead(body, matrices, first)
            multiply(rows, body["depth"])

        if self.unrolled:
            multiply([const(row, INT64) for row in range(self.height)], self.unrolled)
        else:
            out.loop(0, body["rows"], self.height, some_rows)

    def _prefetch_ahead(self, body: CpuBody, matrices: Matrices, first_row: Value) -> None:
        """Prefetch these rows' share of a later batch, as a matrix is too short to predict."""
        zero = const(0, INT64)

        def prefetch(access: Access, size: Value) -> None:
            pointer, share = body.pointers[access.slot], size / body["rows"]
            later = body.offset(access, matrices.at(zero, zero, zero), INT64) + 2 * size
            start, line = later + first_row * share, CACHE_LINE // pointer.dtype.itemsize
            stop = start + share * self.height
            body.out.loop(start, stop, line, lambda at: body.out.prefetch(pointer, at, 1))

        for access in accesses_under(body.nest.find("dot")):
            if access.strided is None:
                other = "columns" if access in matrices.b_accesses else "rows"
                prefetch(access, body["depth"] * body[other])
        prefetch(body.nest.stores[0].access, body["rows"] * body["columns"])
