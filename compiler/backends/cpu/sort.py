"""Sorting on the host: a merge sort with no branch on a key.

A task lays its keys out on the stack, sorts blocks of a few registers with a network, and merges
those there. Longer rows then take a launch for each doubling, whose tasks each make one stretch of
a merged run.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu.bitonic import Network
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    block_range,
    each_task,
    each_vector,
    interleaved,
    launch_config,
    vector_width,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import CpuEmitter
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import read, write
from compiler.codegen.merging import Runs, runs_at
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT64, DType
from compiler.ir.loops import Fusion
from compiler.ir.machine import minimum, select
from compiler.ir.sizes import ceil_div, largest, power_of_two_for, smallest, surely_at_most
from compiler.ir.value import Value, const

# A task's keys and their merged copy stay in the second-level cache.
RUN_BYTES = 128 * 1024
# Short rows, and a merge's results, wait on the stack in pieces that stay in the first-level one.
_PIECE = 2048
_SHORTEST_ROW = 4
# A key costs about this many instructions, counted for each lane.
_SORT_STEPS, _MERGE_STEPS = 150, 20


def _block_of(dtype: DType, processor: Processor) -> Lanes:
    """The keys that a network sorts at once. A merge holds two blocks in half of the registers."""
    return Lanes(processor.vector_bytes // dtype.itemsize, processor.vector_registers // 4)


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    nest, rows, length = fusion.nest, fusion.extent(reduced=False), fusion.extent(reduced=True)
    dtype = nest.find(nest.kind)[0].dtype
    keys, run = _block_of(dtype, processor), RUN_BYTES // dtype.itemsize
    width, runs, task_rows = vector_width(nest, processor), ceil_div(length, run), 1
    chosen: Merge | Sort = Merge(width, keys)
    if nest.kind == "sort" and surely_at_most(length, keys.total):
        row_length = power_of_two_for(length, _SHORTEST_ROW, keys.total)
        chosen, task_rows = Sort(min(width, row_length), keys, row_length), _PIECE // row_length
    elif nest.kind == "sort":
        chosen, task_rows = Sort(width, keys), largest(1, _PIECE // length)
    return launch_config(
        chosen,
        fusion,
        ceil_div(rows, task_rows) * runs,
        smallest(rows, task_rows) * smallest(length, run),
        _SORT_STEPS if nest.kind == "sort" else _MERGE_STEPS,
        rows=rows,
        length=length,
        runs=runs,
        task_rows=task_rows,
    )


class Sort(NamedTuple):
    """Sorts short rows, or each run of a long one, on the stack."""

    width: int
    keys: Lanes
    # If the rows fit a block, each is padded to this power of two. Otherwise it is 0.
    row_length: int = 0

    def emit(self, body: CpuBody) -> None:
        rows = _Rows(body, self.width, is_long=not self.row_length)
        # Reads and writes of whole blocks may overhang the keys.
        room = _PIECE if self.row_length else RUN_BYTES // rows.dtype.itemsize
        room += 2 * max(self.keys.total, self.width)
        stack = body.out.stack(rows.dtype, room if self.row_length else 2 * room)

        def task(number: Value) -> None:
            row_block, run = body.out.divide(number, "runs")
            first, end = block_range(row_block, body["task_rows"], body["rows"])
            if self.row_length:
                self._short_rows(rows, stack, first, end)
            else:
                span = block_range(run, RUN_BYTES // rows.dtype.itemsize, body["length"])
                body.out.loop(first, end, 1, lambda row: self._run(rows, stack, room, row, span))

        each_task(body, task)

    def _short_rows(self, rows: "_Rows", stack: Pointer, first: Value, end: Value) -> None:
        out, span = rows.body.out, (const(0, INT64), rows.body["length"])

        def load(row: Value) -> None:
            place = (row - first) * self.row_length
            write(
                out, stack, place, [rows.highest], Lanes(self.width, self.row_length // self.width)
            )
            rows.load(row, span, stack, place)

        out.loop(first, end, 1, load)
        self._blocks(out, stack, (end - first) * self.row_length, self.row_length)
        out.loop(
            first, end, 1, lambda row: rows.store(row, span, stack, (row - first) * self.row_length)
        )

    def _blocks(self, out: CpuEmitter, stack: Pointer, count: Value, run: int) -> None:
        def sort(place: Value) -> None:
            (keys,) = read(out, stack, place, self.keys)
            write(out, stack, place, [Network(out, keys, self.keys).sorted(run)], self.keys)

        out.loop(0, count, self.keys.total, sort)

    def _run(
        self, rows: "_Rows", stack: Pointer, room: int, row: Value, span: tuple[Value, Value]
    ) -> None:
        out, count, zero = rows.body.out, span[1] - span[0], const(0, INT64)
        rows.load(row, span, stack, zero)
        write(out, stack, count, [rows.highest], self.keys)
        self._blocks(out, stack, count, self.keys.total)

        def merge_all(run: Value, source: Value) -> State:
            """Merge each pair of runs, from one half of the stack to the other."""

            def merge_pair(first: Value) -> None:
                middle, end = minimum(first + run, count), minimum(first + 2 * run, count)
                runs = Runs(source + first, source + middle, source + middle, source + end)
                target = room - source
                places = (target + first, target + end)
                _merge(
                    out,
                    self.keys,
                    lambda at: read(out, stack, at, self.keys)[0],
                    runs,
                    stack,
                    places,
                )

            out.loop(0, count, 2 * run, merge_pair)
            return [2 * run, room - source]

        shortest = const(self.keys.total, INT64)
        (last,) = out.repeat(shortest, lambda run, _: run < count, merge_all, [zero], UNIFORM)
        rows.store(row, span, stack, last)


class Merge(NamedTuple):
    """Merges pairs of sorted runs. A task makes one stretch of a merged run."""

    width: int
    keys: Lanes

    def emit(self, body: CpuBody) -> None:
        out, rows = body.out, _Rows(body, self.width)
        stack = out.stack(rows.dtype, _PIECE + self.width)
        run, source = (
            body[rows.anchor.args[0].attr],
            body.pointers[rows.anchor.args[1].attr.of.slot],
        )

        def keys_at(place: Value) -> Value:
            return out.read_anywhere(source, place, self.keys)[0]

        def task(number: Value) -> None:
            row, stretch = out.divide(number, "runs")
            start, stop = block_range(stretch, RUN_BYTES // rows.dtype.itemsize, body["length"])
            whole = Runs.around(row * body["length"], body["length"], run, start)
            runs = runs_at(out, source, whole, start & 2 * run - 1)

            def piece(first: Value, left: Value, right: Value) -> State:
                end, zero = minimum(first + _PIECE, stop), const(0, INT64)
                rest = runs._replace(left=left, right=right)
                after = _merge(out, self.keys, keys_at, rest, stack, (zero, end - first))
                rows.store(row, (first, end), stack, zero)
                return after

            out.loop(start, stop, _PIECE, piece, [runs.left, runs.right])

        each_task(body, task)


def _merge(
    out: CpuEmitter,
    lanes: Lanes,
    keys_at: Callable[[Value], Value],
    runs: Runs,
    target: Pointer,
    places: tuple[Value, Value],
) -> State:
    """Fill these places in whole blocks, and say where each run has got to.

    A block of one run, against a reversed block of the other, gives the lowest block of the two
    as its minimums, and how many of those came from each.
    """

    def step(place: Value, left: Value, right: Value) -> State:
        blocks, counts = (
            (keys_at(left), keys_at(right)),
            (runs.left_end - left, runs.right_end - right),
        )

        def filled_up() -> State:
            masks = [out.first_lanes(count, lanes) for count in counts]
            return [select(mask, x, x.dtype.max) for mask, x in zip(masks, blocks, strict=True)]

        rising, others = out.when(minimum(*counts) < lanes.total, filled_up, lambda: blocks, lanes)
        backwards = range(lanes.width)[::-1]
        reversed_pieces = [
            out.pick(x, lanes.width, backwards) for x in reversed(out.pieces(others, lanes))
        ]
        falling = out.join(reversed_pieces, lanes.single)
        taken = out.count(rising <= falling, lanes)
        lowest = Network(out, minimum(rising, falling), lanes).sorted_from_bitonic()
        write(out, target, place, [lowest], lanes)
        # Once only the highest key is left, the filling past a run's end may be taken for it.
        return [
            minimum(left + taken, runs.left_end),
            minimum(right + (lanes.total - taken), runs.right_end),
        ]

    return out.loop(*places, lanes.total, step, [runs.left, runs.right])


class _Rows:
    """Moves a span of a row between the stack and the rest of the kernel's body."""

    def __init__(self, body: CpuBody, width: int, is_long: bool = True) -> None:
        self.body, self.lanes = body, interleaved(body, width) if is_long else Lanes(width)
        (self.anchor,) = body.nest.find(body.nest.kind)
        self.dtype = self.anchor.dtype
        self.highest = const(self.dtype.max, self.dtype)

    def load(self, row: Value, span: tuple[Value, Value], stack: Pointer, first: Value) -> None:
        """Copy a span's keys to the stack, and fill the last register up with the highest key."""

        def visit(cursor: Cursor, place: Value) -> None:
            (keys,) = self.body.instantiate(self.anchor.args, cursor)
            keys = keys if cursor.mask is None else select(cursor.mask, keys, self.highest)
            write(self.body.out, stack, first + place, [keys], cursor.lanes)

        self._each(row, span, visit)

    def store(self, row: Value, span: tuple[Value, Value], stack: Pointer, first: Value) -> None:
        def visit(cursor: Cursor, place: Value) -> None:
            (keys,) = read(self.body.out, stack, first + place, cursor.lanes)
            cursor.store(self.body.nest.stores, {self.anchor: keys})

        self._each(row, span, visit)

    def _each(
        self, row: Value, span: tuple[Value, Value], visit: Callable[[Cursor, Value], None]
    ) -> None:
        body, along = self.body, self.body.nest.loops(reduced=True)
        outer = body.coordinates(row, body.nest.loops(reduced=False))

        def in_row(cursor: Cursor, place: Value) -> None:
            visit(cursor._replace(at={**outer, **cursor.at}), place)

        each_vector(body, along, *span, self.lanes, in_row)
