"""Sorting on the GPU: a bitonic network in shared memory, then a launch for each merge.

A block has a tile of keys: several short rows, each padded to a power of two, or a stretch of one
long row. Either way it reads and writes memory in order.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.nvptx.threads import (
    BLOCK,
    PtxBody,
    Vectors,
    divisor_scalars,
    extent_scalars,
    index_type,
    size_scalars,
)
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import read, write
from compiler.codegen.merging import Runs, runs_at
from compiler.codegen.pointer import Pointer
from compiler.ir.loops import Fusion
from compiler.ir.machine import convert, eq, maximum, minimum, select
from compiler.ir.sizes import ceil_div, smallest
from compiler.ir.value import Value, const

# Several blocks' tiles fit in one multiprocessor's shared memory.
RUN_BYTES = 16 * 1024


def schedule(fusion: Fusion) -> LaunchConfig:
    nest, rows, length = fusion.nest, fusion.extent(reduced=False), fusion.extent(reduced=True)
    tile = RUN_BYTES // nest.find(nest.kind)[0].dtype.itemsize
    run_bits = smallest((length - 1).bit_length(), tile.bit_length() - 1)
    runs, tile_rows = ceil_div(length, tile), tile // (1 << run_bits)
    # Two runs together may be almost twice as long as their row.
    dtype = index_type(4 * fusion.size, fusion.reach)
    scalars = size_scalars(dtype, {"rows": rows, "length": length, "run_bits": run_bits})
    scalars |= divisor_scalars(dtype, {"runs": runs}) | extent_scalars(fusion, dtype)
    chosen = Sort(tile) if nest.kind == "sort" else Merge(tile)
    return LaunchConfig(chosen, scalars, (ceil_div(rows, tile_rows) * runs, 1, 1), BLOCK)


class Sort(NamedTuple):
    tile: int

    def emit(self, body: PtxBody) -> None:
        out, tile = body.out, _Tile(body, self.tile)
        highest = const(tile.anchor.dtype.max, tile.anchor.dtype)

        def load(slot: Value, exists: Value, point: Vectors) -> None:
            key = out.when(
                exists, lambda: body.instantiate(tile.anchor.args, point), lambda: [highest]
            )
            write(out, tile.keys, slot, key)

        def sort_runs_of(size: Value) -> State:
            def compare_at(distance: Value) -> State:
                """One step of the network. A size's first step goes from the middle outwards."""
                flipped = select(eq(2 * distance, size), size - 1, distance)

                def compare(pair: Value) -> None:
                    low = pair + (pair & -distance)
                    (x,), (y,) = (read(out, tile.keys, at) for at in (low, low ^ flipped))
                    write(out, tile.keys, low, [minimum(x, y)])
                    write(out, tile.keys, low ^ flipped, [maximum(x, y)])

                for first in range(0, self.tile // 2, BLOCK):
                    compare(tile.thread + first)
                out.barrier()
                return [distance >> 1]

            out.repeat(size >> 1, lambda distance: distance > 0, compare_at, (), UNIFORM, True)
            return [2 * size]

        tile.each_slot(load)
        out.barrier()
        run = 1 << body["run_bits"]
        out.repeat(const(2, run.dtype), lambda size: size <= run, sort_runs_of, (), UNIFORM, True)
        tile.store(tile.keys)


class Merge(NamedTuple):
    tile: int

    def emit(self, body: PtxBody) -> None:
        """Write a kernel whose block loads a stretch of both runs, and whose threads merge it."""
        out, tile, length = body.out, _Tile(body, self.tile), body["length"]
        run, keys = tile.anchor.args
        run, source = convert(body[run.attr], length.dtype), body.pointers[keys.attr.of.slot]
        whole = Runs.around(tile.first_row * length, length, run, tile.start)
        count, done = minimum(length - tile.start, self.tile), tile.start & 2 * run - 1
        cuts = out.shared("cuts", length.dtype, 2)

        def find_cut() -> None:
            rest = runs_at(out, source, whole, done + tile.thread * count)
            write(out, cuts, tile.thread, [rest.left])

        out.when(tile.thread < 2, find_cut)
        out.barrier()
        (left,), (left_end,) = (read(out, cuts, const(at, length.dtype)) for at in (0, 1))
        right, middle = whole.right + (done - (left - whole.left)), left_end - left

        def load(slot: Value) -> None:
            place = select(slot < middle, left + slot, right + (slot - middle))
            write(out, tile.keys, slot, read(out, source, place))

        out.loop(tile.thread, count, BLOCK, load)
        out.barrier()
        merged, share = out.shared("merged", tile.anchor.dtype, self.tile), self.tile // BLOCK
        first = minimum(tile.thread * share, count)
        own = runs_at(out, tile.keys, Runs(const(0, length.dtype), middle, middle, count), first)

        def take(slot: Value, left: Value, right: Value) -> State:
            (x,), (y,) = (read(out, tile.keys, minimum(at, count - 1)) for at in (left, right))
            is_left = (left < middle) & ((count <= right) | (x <= y))
            write(out, merged, slot, [select(is_left, x, y)])
            return [select(is_left, left + 1, left), select(is_left, right, right + 1)]

        out.loop(first, minimum(first + share, count), 1, take, [own.left, own.right], compact=True)
        out.barrier()
        tile.store(merged)


class _Tile:
    """A block's keys in shared memory, and the rows and places that they belong to."""

    def __init__(self, body: PtxBody, size: int) -> None:
        self.body, self.size, out, dtype = body, size, body.out, body["length"].dtype
        (self.anchor,) = body.nest.find(body.nest.kind)
        self.keys = out.shared("keys", self.anchor.dtype, size)
        self.thread = out.special("tid.x", dtype)
        row_block, run = out.divide(out.special("ctaid.x", dtype), "runs")
        self.first_row, self.start = row_block * (size >> body["run_bits"]), run * size

    def each_slot(self, visit: Callable[[Value, Value, Vectors], None]) -> None:
        """Call `visit` with each slot, whether it holds a key and not padding, and its point."""
        body, bits = self.body, self.body["run_bits"]

        def one(slot: Value) -> None:
            row, place = self.first_row + (slot >> bits), self.start + (slot & (1 << bits) - 1)
            at = body.coordinates(row, body.nest.loops(reduced=False))
            at |= body.coordinates(place, body.nest.loops(reduced=True))
            exists = (row < body["rows"]) & (place < body["length"])
            visit(slot, exists, Vectors(body, [at], 1, slot.dtype))

        body.out.loop(self.thread, self.size, BLOCK, one, compact=True)

    def store(self, keys: Pointer) -> None:
        body = self.body

        def one(slot: Value, exists: Value, point: Vectors) -> None:
            def write_results() -> None:
                anchors = {self.anchor: read(body.out, keys, slot)[0]}
                body.store(body.nest.stores, point, point.write, anchors)

            body.out.when(exists, write_results)

        self.each_slot(one)
