"""Elementwise nests on the GPU. Whole blocks move vectors; the last goes one element at a time."""

from typing import NamedTuple

from compiler.backends.function import Lanes
from compiler.backends.kernel import Launching, ceil_div
from compiler.backends.memory import Parts, read
from compiler.backends.nvptx.threads import (
    BLOCK,
    PtxBody,
    Vectors,
    index_type,
    inner_extents,
    sizes,
    vector_length,
    write_vectors,
)
from compiler.dtypes import UINT64
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import minimum
from compiler.ir.value import Value


def schedule(fusion: Fusion) -> Launching:
    nest, length = fusion.nest, vector_length(fusion.nest)
    streams = sum(all(load.attr.of.varies) for load in nest.find("load"))
    chosen = Map(
        length,
        # Two loads in flight for each thread are enough to saturate memory.
        vectors=1 if streams >= 2 else 2,
        rows_are_whole=nest.rank == 1 or fusion.extents[-1] % length == 0,
    )
    # Without a broadcast there is no division, so one kernel serves every size.
    dtype = UINT64 if nest.rank == 1 else index_type(fusion.size)
    scalars = sizes(dtype, {"elements": fusion.size}) | inner_extents(fusion, dtype)
    return Launching(
        chosen, scalars, (ceil_div(fusion.size, chosen.elements_per_block), 1, 1), BLOCK
    )


class Map(NamedTuple):
    length: int
    vectors: int
    rows_are_whole: bool

    @property
    def elements_per_block(self) -> int:
        return BLOCK * self.length * self.vectors

    def emit(self, body: PtxBody) -> None:
        out, elements = body.out, body["elements"]
        thread = out.special("tid.x", elements.dtype)
        start = out.special("ctaid.x", elements.dtype) * self.elements_per_block
        end = start + self.elements_per_block
        out.emit([thread, end])

        def whole_block() -> None:
            first = start + thread * self.length
            later = [first + vector * BLOCK * self.length for vector in range(1, self.vectors)]
            self._elements(body, [first, *later], self.length)

        def last_block() -> None:
            stop = minimum(end, elements)
            out.loop(
                start + thread, stop, BLOCK, lambda i: self._elements(body, [i], 1), compact=True
            )

        out.when(end <= elements, whole_block, last_block)

    def _elements(self, body: PtxBody, starts: list[Value], length: int) -> None:
        out, loops, dtype = body.out, range(body.nest.rank), starts[0].dtype
        if self.rows_are_whole:
            broadcast = Vectors(body, [body.coordinates(i, loops) for i in starts], length, dtype)
        else:
            each = [start + lane if lane else start for start in starts for lane in range(length)]
            broadcast = Vectors(body, [body.coordinates(i, loops) for i in each], 1, dtype)

        def load(access: Access) -> Parts:
            if not all(access.varies):
                return broadcast.read(access)
            lanes = Lanes(1, length)
            loaded = [read(out, body.pointers[access.slot], start, lanes) for start in starts]
            return [out.join(parts, lanes) for parts in zip(*loaded, strict=True)]

        body.store(
            body.nest.stores, load, lambda access, x: write_vectors(body, access, starts, length, x)
        )
