"""Elementwise nests on the GPU.

A thread takes whole vectors through the body's usual path, with no branch. Assembling takes time in
proportion to the code, so the rare paths are written only once, in a loop over the thread's
elements. That loop also serves the threads at the tensor's end.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.nvptx import tiles
from compiler.backends.nvptx.fast_path import fast_path
from compiler.backends.nvptx.threads import (
    BLOCK,
    PtxBody,
    Vectors,
    extent_scalars,
    index_type,
    most_elements,
    size_scalars,
    vector_length,
    write_vectors,
)
from compiler.codegen.body import Reader
from compiler.codegen.crossing import find_crossing
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read
from compiler.dtypes import BOOLEAN, UINT32, UINT64
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import convert, eq, minimum, select
from compiler.ir.sizes import ceil_div, surely_multiple
from compiler.ir.value import Value, const
from compiler.passes.scalar.cost import work_per_element

# With more instructions than this for each vector, other warps' arithmetic hides a load's wait.
_LONGEST_DOUBLED = 112
# Finding an element's index takes this many instructions for each loop.
_INDEX_DIVISION = 4
# A longer body is limited by arithmetic, so it keeps its branches: redoing it would cost more.
_LONGEST_REDONE = 100


def schedule(fusion: Fusion) -> LaunchConfig:
    if crossing := find_crossing(fusion, tiles.MOST_STAGED):
        return tiles.schedule(fusion, crossing)
    nest = fusion.nest
    length = vector_length(nest) if nest.has_dense_stores else 1
    streams = sum(all(load.attr.of.varies) for load in nest.find("load"))
    rows_are_whole = nest.rank == 1 or surely_multiple(fusion.extents[-1], length)
    work = work_per_element(nest) + (0 if rows_are_whole else _INDEX_DIVISION * nest.rank)
    # Two loads in flight for each thread are enough to saturate memory.
    is_doubled = streams < 2 and work * length <= _LONGEST_DOUBLED and length < most_elements(nest)
    chosen = Map(length, 2 if is_doubled else 1, rows_are_whole)
    # Without a broadcast there is no division, so one kernel serves every size.
    dtype = UINT64 if nest.rank == 1 else index_type(fusion.size, fusion.reach)
    scalars = size_scalars(dtype, {"elements": fusion.size}) | extent_scalars(fusion, dtype)
    grid = (ceil_div(fusion.size, chosen.elements_per_block), 1, 1)
    return LaunchConfig(chosen, scalars, grid, BLOCK)


class Map(NamedTuple):
    """Each thread takes `vectors` vectors of `length` adjacent elements."""

    length: int
    vectors: int
    rows_are_whole: bool

    @property
    def elements_per_block(self) -> int:
        return BLOCK * self.length * self.vectors

    def emit(self, body: PtxBody) -> None:
        out, elements = body.out, body["elements"]
        thread = convert(out.special("tid.x", UINT32) * self.length, elements.dtype)
        first = out.special("ctaid.x", elements.dtype) * self.elements_per_block + thread
        stride = BLOCK * self.length
        starts = [first, *(first + vector * stride for vector in range(1, self.vectors))]
        end = first + ((self.vectors - 1) * stride + self.length)
        out.emit([end])

        def one_element(index: Value) -> list[Value]:
            point, reader = self._points(body, [index], 1)
            body.store(body.nest.stores, point, _writer(point, [index]), read=reader)
            if self.vectors == 1:
                return [index + 1]
            ends_vector = eq(convert(index, UINT32) & self.length - 1, self.length - 1)
            return [index + select(ends_vector, const(stride - self.length + 1, index.dtype), 1)]

        def one_at_a_time() -> None:
            stop = minimum(end, elements)
            out.repeat(first, lambda index: index < stop, one_element, (), UNIFORM, compact=True)

        (is_unfinished,) = out.when(
            end <= elements,
            lambda: [self._whole_vectors(body, starts)],
            lambda: [const(True, BOOLEAN)],
        )
        out.when(is_unfinished, one_at_a_time, likely=False)

    def _whole_vectors(self, body: PtxBody, starts: list[Value]) -> Value:
        """Store the results, and say whether some element needed a rare path."""
        values, rare_if = body.nest.results, list[Value]()
        # A wrong index in a lane that will be done again must not be reported.
        if (
            not body.nest.has_status
            and (usual := fast_path(values))
            and usual.size <= _LONGEST_REDONE
        ):
            values, rare_if = usual.values, usual.rare_if
        point, reader = self._points(body, starts, self.length)
        results = iter(body.out.compute(body.instantiate([*values, *rare_if], point, read=reader)))
        for access, parts in body.nest.stores:
            _writer(point, starts)(access, [next(results) for _ in parts])
        return body.out.any(next(results)) if rare_if else const(False, BOOLEAN)

    def _points(self, body: PtxBody, starts: list[Value], length: int) -> tuple[Vectors, Reader]:
        """The elements from each start, and a way to read dense operands with no division."""
        out, loops, dtype = body.out, range(body.nest.rank), starts[0].dtype
        if self.rows_are_whole:
            points = Vectors(body, [body.coordinates(i, loops) for i in starts], length, dtype)
        else:
            each = [start + lane if lane else start for start in starts for lane in range(length)]
            points = Vectors(body, [body.coordinates(i, loops) for i in each], 1, dtype)

        def load(access: Access, displacement: Value | None) -> Parts:
            if not access.is_flat:
                return points.read(access, displacement)
            lanes = Lanes(1, length)
            loaded = [read(out, body.pointers[access.slot], start, lanes) for start in starts]
            return [out.join(parts, lanes) for parts in zip(*loaded, strict=True)]

        return points, load


def _writer(points: Vectors, starts: list[Value]) -> Callable[[Access, Parts], None]:
    """What stores a result. A dense one's place is the flat index, which needs no division."""

    def write(access: Access, values: Parts) -> None:
        if access.strided:
            points.write(access, values)
        else:
            length = len(points.points) * points.length // len(starts)
            write_vectors(points.body, access, starts, length, values)

    return write
