"""Matrix products on the GPU in ordinary arithmetic, for the types that tensor cores do not take.

A block of 16 by 16 threads computes a tile, each thread a part of it in registers. Slabs of A and B
pass through shared memory in two alternating copies, so that the next slab is being fetched while
this one is multiplied, with one barrier between them.
"""

import functools
from typing import NamedTuple

from compiler.backends.nvptx.matmul.geometry import THIN, ProductSizes, depth_range, launch
from compiler.backends.nvptx.threads import (
    BLOCK,
    PtxBody,
    Vectors,
    most_elements,
    split_vectors,
    write_vectors,
)
from compiler.codegen.accumulators import compensate, multiply_add
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.codegen.products import Matrices, ProductLoops, element_type
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import minimum, select
from compiler.ir.value import Value, const

_SIDE = 16
# A thread's elements come in runs of this many, which is one 16-byte load from shared memory.
_RUN = 4
_LEAST_BITS = 32
# The work after the product may take one part in this many of a thread's registers.
_EPILOGUE_SHARE = 2


def schedule(fusion: Fusion) -> LaunchConfig:
    is_narrow, loops = element_type(fusion.nest).bits <= 32, ProductLoops.of(fusion.nest)
    sizes = ProductSizes(*loops.sizes(fusion))
    tile = sizes.tile(may_be_large=is_narrow)
    slab_depth = 16 if is_narrow or THIN in tile else 8
    return launch(fusion, Tiled(tile, slab_depth, loops), sizes, tile, slab_depth, BLOCK)


class Tiled(NamedTuple):
    tile: tuple[int, int]
    slab_depth: int
    loops: ProductLoops

    def emit(self, body: PtxBody) -> None:
        Tile(body, self).emit()


class Tile:
    def __init__(self, body: PtxBody, schedule: Tiled) -> None:
        self.body, self.out = body, body.out
        tile, self.slab_depth, loops = schedule
        self.index = body["rows"].dtype
        self.thread = self.out.special("tid.x", self.index)
        self.matrices = Matrices(body, self.out.special("ctaid.x", self.index), loops, _LEAST_BITS)
        self.start, self.stop, self.first_result = depth_range(body)
        # These go by operand: A's are the tile's rows, and B's its columns.
        self.tile = dict(zip("ab", tile, strict=True))
        self.side = {operand: size // _SIDE for operand, size in self.tile.items()}
        self.run = {operand: min(side, _RUN) for operand, side in self.side.items()}
        # The padding spreads a column of the slab over the banks of shared memory.
        self.pitch = {operand: size + _RUN for operand, size in self.tile.items()}
        self.lanes = Lanes(1, self.side["b"])
        self.origin = {
            "a": self.matrices.row_tile * self.tile["a"],
            "b": self.matrices.column_tile * self.tile["b"],
        }
        self.own = {
            "a": self.thread / _SIDE * self.run["a"],
            "b": self.thread % _SIDE * self.run["b"],
        }
        self.slabs: dict[str, list[Pointer]] = {
            operand: [
                self.out.shared(
                    f"{operand}{part}", self.matrices.dtype, 2 * self.slab_depth * pitch
                )
                for part in range(self.matrices.parts)
            ]
            for operand, pitch in self.pitch.items()
        }

    def emit(self) -> None:
        out, matrices, first, last = self.out, self.matrices, self.start, self.stop
        zero, count = const(0, self.index), self.side["a"] * matrices.parts
        self._stage(self._fetch(first), zero)

        def one_slab(k: Value, *sums: Value) -> State:
            current = (k - first) / self.slab_depth % 2
            following = self._fetch(k + self.slab_depth)
            after = out.loop(
                zero,
                self.slab_depth,
                1,
                lambda i, *s: self._multiply(current, i, s),
                sums,
                self.lanes,
            )
            self._stage(following, 1 - current)
            return after

        def one_run(start: Value, *state: Value) -> State:
            stop = minimum(start + matrices.longest_run, last)
            running = out.loop(
                start, stop, self.slab_depth, one_slab, state[count:], self.lanes, compact=True
            )
            totals, running = zip(*map(compensate, state[:count], running), strict=True)
            return [*totals, *running]

        zeros = [const(0, matrices.dtype)] * count
        if matrices.compensates:
            state = out.loop(
                first, last, matrices.longest_run, one_run, zeros * 2, self.lanes, compact=True
            )
            sums: State = [x + y for x, y in zip(state[:count], state[count:], strict=True)]
        else:
            sums = out.loop(first, last, self.slab_depth, one_slab, zeros, self.lanes, compact=True)
        out.loop(zero, self.side["a"], 1, self._store_row, sums, self.lanes, compact=True)

    def _places(self, operand: str) -> list[tuple[Value, Value]]:
        """Each (depth, position) that this thread copies. Neighbours read adjacent memory."""
        loops, size = self.matrices.loops, self.tile[operand]
        copies = range(self.slab_depth * size // BLOCK)
        if loops.b_along_depth if operand == "b" else loops.a_along_depth:
            k, position = self.thread % self.slab_depth, self.thread / self.slab_depth
            return [(k, position + copy * BLOCK // self.slab_depth) for copy in copies]
        k, position = self.thread / size, self.thread % size
        return [(k + copy * BLOCK // size, position) for copy in copies]

    def _fetch(self, start: Value) -> dict[str, list[Parts]]:
        return {
            operand: [self.element(operand, start + k, at) for k, at in self._places(operand)]
            for operand in "ab"
        }

    def element(self, operand: str, k: Value, position: Value) -> Parts:
        """An operand's element, or 0 past the depth. Rows and columns past the last repeat it."""
        body, matrices = self.body, self.matrices
        at = minimum(
            self.origin[operand] + position, body["rows" if operand == "a" else "columns"] - 1
        )
        within = minimum(k, body["depth"] - 1)

        point = matrices.at(at, within) if operand == "a" else matrices.at(None, within, at)
        element = Vectors(body, [point], 1, self.index)
        parts = matrices.a(element) if operand == "a" else matrices.b(element)
        return [select(k < self.stop, part, 0) for part in parts]

    def _stage(self, fetched: dict[str, list[Parts]], copy: Value) -> None:
        for operand, elements in fetched.items():
            pitch = self.pitch[operand]
            for (k, position), parts in zip(self._places(operand), elements, strict=True):
                index = copy * (self.slab_depth * pitch) + (k * pitch + position)
                for slab, part in zip(self.slabs[operand], parts, strict=True):
                    write(self.out, slab, index, [part])
        self.out.barrier()

    def _multiply(self, copy: Value, k: Value, sums: State) -> State:
        out, parts = self.out, self.matrices.parts

        def fragment(operand: str) -> Parts:
            pitch, run, skips = (
                self.pitch[operand],
                Lanes(1, self.run[operand]),
                self._skips(operand),
            )
            start = self.own[operand] + copy * (self.slab_depth * pitch) + k * pitch
            return [
                out.join([read(out, slab, start + skip, run)[0] for skip in skips], run)
                for slab in self.slabs[operand]
            ]

        b = fragment("b")
        return [
            part
            for row, a in enumerate(split_vectors(out, fragment("a"), self.side["a"], 1))
            for part in multiply_add(sums[row * parts : (row + 1) * parts], a, b)
        ]

    def _skips(self, operand: str) -> range:
        """Where a thread's runs start, from its first."""
        return range(0, self.tile[operand], _SIDE * self.run[operand])

    def _store_row(self, number: Value, *sums: Value) -> State:
        """Store the first row of the sums and rotate the rest up, so that this is written once."""
        body, out, parts = self.body, self.out, self.matrices.parts
        run, side = self.run["a"], self.side["b"]
        row = self.origin["a"] + self.own["a"] + number / run * (_SIDE * run) + number % run
        first = self.origin["b"] + self.own["b"]
        columns = [
            first + (skip + lane) for skip in self._skips("b") for lane in range(self.run["b"])
        ]

        # The tile's sums are still held, so an epilogue with many operands goes a part at a time.
        together = min(side, max(1, most_elements(body.nest) // _EPILOGUE_SHARE))
        shares = split_vectors(out, sums[:parts], side // together, together)
        for start, share in zip(range(0, side, together), shares, strict=True):
            store = functools.partial(self._store, row, columns[start : start + together], share)
            out.when((row < body["rows"]) & (columns[start] < body["columns"]), store)
        return [*sums[parts:], *sums[:parts]]

    def _store(self, row: Value, columns: list[Value], sums: Parts) -> None:
        body, out = self.body, self.out
        points = [self.matrices.at(row, None, minimum(x, body["columns"] - 1)) for x in columns]

        def guarded(access: Access, values: Parts) -> None:
            elements = split_vectors(out, values, len(columns), 1)
            for column, element in zip(columns, elements, strict=True):
                at = body.offset(access, self.matrices.at(row, None, column), self.index)
                offsets = [self.first_result + at]
                store = functools.partial(write_vectors, body, access, offsets, 1, element)
                out.when(column < body["columns"], store)

        elements = Vectors(body, points, 1, self.index)
        body.store(body.nest.stores, elements, guarded, self.matrices.anchors(sums))
