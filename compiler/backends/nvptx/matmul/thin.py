"""Products of a few rows with a matrix, in one launch that reads the matrix once.

A block takes a narrow strip of columns, and its threads share the depth. Adjacent threads read
adjacent memory, whichever way the matrix lies. Their sums meet by shuffles and then in shared
memory, so there are no atomics and no second launch.
"""

import math
from collections.abc import Container
from typing import NamedTuple

from compiler.backends.nvptx.matmul.geometry import LARGE_B
from compiler.backends.nvptx.threads import (
    MULTIPROCESSORS,
    WARP,
    PtxBody,
    Vectors,
    extent_scalars,
    index_type,
    size_scalars,
)
from compiler.codegen.accumulators import compensate, pairwise
from compiler.codegen.codes import BufferOperand, Unpacker
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import read, write
from compiler.codegen.products import ProductLoops
from compiler.dtypes import FLOAT32
from compiler.ir.hlo.codes import Codes, custom_dot
from compiler.ir.hlo.movement import is_dense, is_swapped, stored_unless_dense, swapped
from compiler.ir.hlo.tensor import matrices, reshape
from compiler.ir.loops import Fusion, accesses_under
from compiler.ir.machine import eq, fma, minimum, select
from compiler.ir.sizes import ceil_div, power_of_two_for, surely_at_most, surely_multiple
from compiler.ir.value import Value, const
from compiler.passes.fusion.fuse import source_of
from compiler.plan import ALIGNMENT

_MOST_ROWS = 8
# The rows whose sums one thread holds. More rows take more blocks, which share the second cache.
_THREAD_ROWS = 4
# A thread adds this many of its loads' sums plainly, and then compensates.
_PLAIN_LOADS = 32
# A smaller product is left to the reductions, whose kernels are shorter and fuse more.
_LEAST_DEPTH, _LEAST_COLUMNS = 128, 32
# With fewer columns than this for each step of the depth, splitting it fills the card better.
_DEEPEST_FOR_A_COLUMN = 64
_MOST_WARPS = 16
# This many warps keep memory busy, when each has several loads in flight.
_WARPS_WANTED = 16 * MULTIPROCESSORS


class Dense(NamedTuple):
    """The attribute of a `custom_dot` with an ordinary matrix."""

    along_depth: bool


def prepared(product: Value, packable: Container[Value]) -> Value | None:
    """A `custom_dot` for a product of a few rows with a large matrix, or None for any other."""
    a, b = map(matrices, product.args)
    if product.dtype is not FLOAT32 or math.prod(b.shape[:-2]) != 1:
        return None
    depth, columns = b.shape[-2:]
    if columns == 1 and math.prod(a.shape[:-2]) == 1:
        a, b = reshape(b, (1, depth)), swapped(reshape(a, a.shape[-2:]))
    a, b = reshape(a, (a.size // depth, depth)), reshape(b, b.shape[-2:])
    columns, along_depth = b.shape[1], is_swapped(b)
    matrix = swapped(b) if along_depth else b
    if not (
        _are_few(a.shape[0], depth * columns)
        and surely_at_most(_LEAST_DEPTH, depth)
        and surely_at_most(_LEAST_COLUMNS, columns)
        and surely_at_most(depth, _DEEPEST_FOR_A_COLUMN * columns)
    ):
        return None
    # A reduction would compute the matrix as it goes, where this kernel needs it stored.
    if not (matrix in packable or (is_dense(matrix) and source_of(matrix).op == "input")):
        return None
    is_one_reduction = along_depth and a.shape[0] == 1 and matrix not in packable
    if is_one_reduction and source_of(a).op != "input":
        return None
    a, matrix = map(stored_unless_dense, (a, matrix))
    return reshape(custom_dot(a, [matrix], Dense(along_depth), columns), product.shape)


def _are_few(rows: int, weights: int) -> bool:
    """Whether the rows are few. Only with a large matrix are several worth kernels of their own."""
    return rows <= _MOST_ROWS if surely_at_most(LARGE_B, weights) else surely_at_most(rows, 1)


def schedule(fusion: Fusion) -> LaunchConfig:
    product, loops = fusion.nest.find("dot")[0], ProductLoops.of(fusion.nest)
    _, rows, depth, columns = loops.sizes(fusion)
    thread_rows, layout = power_of_two_for(rows, 1, _THREAD_ROWS), product.attr.of
    if isinstance(layout, Codes):
        length = _longest_load(depth // layout.per_word, ALIGNMENT // 4)
        chosen, loads = _of_codes(thread_rows, length), depth // (layout.per_word * length)
    else:
        itemsize = fusion.nest.buffers[accesses_under(product.args[1:])[0].slot].itemsize
        length = _longest_load(depth if layout.along_depth else columns, ALIGNMENT // itemsize)
        if layout.along_depth:
            chosen, loads = _along_depth(thread_rows, length), depth // length
        else:
            chosen, loads = _across(thread_rows, length, itemsize, columns), depth
    grid = (ceil_div(columns, chosen.block_columns), ceil_div(rows, thread_rows), 1)
    chosen = chosen._replace(warps=_warps(chosen, loads, grid[0]), loops=loops)
    dtype = index_type(fusion.reach, 2 * depth)
    scalars = size_scalars(
        dtype, {"rows": rows, "depth": depth, "columns": columns, "loads": loads}
    )
    return LaunchConfig(chosen, scalars | extent_scalars(fusion, dtype), grid, chosen.warps * WARP)


def _longest_load(size: int, most: int) -> int:
    """The most elements in one load, such that every row of this size starts at a whole one."""
    return most if most == 1 or surely_multiple(size, most) else _longest_load(size, most // 2)


def _of_codes(rows: int, length: int) -> "Thin":
    """The schedule for codes. A row has eight times their bytes, so it serves many columns."""
    return Thin(
        rows, True, length, near=8, columns=2 if rows == 1 else 4, in_flight=2 // min(rows, 2)
    )


def _along_depth(rows: int, length: int) -> "Thin":
    return Thin(rows, True, length, near=WARP, columns=2 if rows == 1 else 4, in_flight=2)


def _across(rows: int, length: int, itemsize: int, columns: int) -> "Thin":
    """The widest strip that leaves a block for each multiprocessor, and at least one sector."""
    near = min(WARP, 8 * ALIGNMENT // (length * itemsize))
    while near * length * itemsize > 32 and not surely_at_most(120 * near * length, columns):
        near //= 2
    return Thin(rows, False, length, near, columns=length, in_flight=8 if rows == 1 else 4)


def _warps(schedule: "Thin", loads: int, blocks: int) -> int:
    """As many warps as fill the card, while each thread still has a few loads to make."""
    in_warp = schedule.near if schedule.along_depth else WARP // schedule.near
    warps = 2
    while warps < _MOST_WARPS and surely_at_most(2 * warps * in_warp * schedule.in_flight, loads):
        if warps >= 4 and surely_at_most(_WARPS_WANTED, warps * blocks):
            break
        warps *= 2
    return warps


class Thin(NamedTuple):
    rows: int
    along_depth: bool
    # The elements, or the words of codes, in one load.
    length: int
    # How many adjacent threads read adjacent memory.
    near: int
    # The columns whose sums one thread holds.
    columns: int
    in_flight: int
    warps: int = 0
    loops: ProductLoops | None = None

    @property
    def block_columns(self) -> int:
        return self.columns * (WARP // self.near if self.along_depth else self.near)

    def emit(self, body: PtxBody) -> None:
        _Strip(body, self).emit()


class _Strip:
    """One thread's view of its block's columns. Its sums go by row, and then by column."""

    def __init__(self, body: PtxBody, schedule: Thin) -> None:
        self.body, self.out, self.schedule = body, body.out, schedule
        self.index, self.product = body["depth"].dtype, body.nest.find("dot")[0]
        self.a = BufferOperand(body, self.product.args[0])
        self.thread = self.out.special("tid.x", self.index)
        self.warp, lane, near = self.thread / WARP, self.thread % WARP, schedule.near
        if schedule.along_depth:
            self.own_column, self.in_warp = lane / near * schedule.columns, lane % near
            self.partners = [1 << bit for bit in range(near.bit_length() - 1)]
        else:
            self.own_column, self.in_warp = lane % near * schedule.columns, lane / near
            self.partners = [1 << bit for bit in range(near.bit_length() - 1, 5)]
        self.first_column = self.out.special("ctaid.x", self.index) * schedule.block_columns
        self.first_row = self.out.special("ctaid.y", self.index) * schedule.rows
        # Rows and columns past the last repeat it, and are never stored.
        self.row_starts = [
            minimum(self.first_row + row, body["rows"] - 1) * body["depth"]
            for row in range(schedule.rows)
        ]
        self.columns = [
            minimum(self.first_column + self.own_column + column, body["columns"] - 1)
            for column in range(schedule.columns)
        ]

    def emit(self) -> None:
        out, schedule, loads = self.out, self.schedule, self.body["loads"]
        members = schedule.warps << len(self.partners)
        count = schedule.rows * schedule.columns
        is_codes = isinstance(self.product.attr.of, Codes)
        add = self._codes if is_codes else self._along if schedule.along_depth else self._across

        def some_loads(first: Value, *sums: Value) -> State:
            state = add(first, sums)
            for later in range(members, members * schedule.in_flight, members):
                is_wanted = first + later < loads
                more = add(select(is_wanted, first + later, first), state)
                state = [select(is_wanted, *pair) for pair in zip(more, state, strict=True)]
            return state

        def one_run(start: Value, *state: Value) -> State:
            stop, stride = (
                minimum(start + members * _PLAIN_LOADS, loads),
                members * schedule.in_flight,
            )
            running = out.loop(start, stop, stride, some_loads, state[count:], compact=True)
            totals, lost = zip(*map(compensate, state[:count], running), strict=True)
            return [*totals, *lost]

        member, zeros = (
            (self.warp << len(self.partners)) + self.in_warp,
            [const(0, FLOAT32)] * count,
        )
        state = out.loop(member, loads, members * _PLAIN_LOADS, one_run, zeros * 2, compact=True)
        sums = [x + y for x, y in zip(state[:count], state[count:], strict=True)]
        for partner in self.partners:
            sums = [x + out.shuffle_xor(x, partner) for x in sums]
        self._store(sums)

    def _elements(self, operand: BufferOperand, index: Value, count: int = 1) -> list[Value]:
        lanes = Lanes(1, count)
        return self.out.pieces(
            operand.widened(read(self.out, operand.pointer, index, lanes)[0]), lanes
        )

    def _across(self, k: Value, sums: State) -> State:
        columns, length = self.body["columns"], self.schedule.length
        index = k * columns + minimum(self.columns[0], columns - length)
        weights = self._elements(BufferOperand(self.body, self.product.args[1]), index, length)
        factors = [self._elements(self.a, start + k)[0] for start in self.row_starts]
        pairs = [(x, weight) for x in factors for weight in weights]
        return [fma(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

    def _along(self, load: Value, sums: State) -> State:
        matrix, length = BufferOperand(self.body, self.product.args[1]), self.schedule.length
        k = load * length
        weights = [self._elements(matrix, x * self.body["depth"] + k, length) for x in self.columns]
        factors = [self._elements(self.a, start + k, length) for start in self.row_starts]
        own = _products(factors, weights, None)
        return [total + x for total, x in zip(sums, own, strict=True)]

    def _codes(self, load: Value, sums: State) -> State:
        out, unpacker, lanes = self.out, Unpacker(self.body), Lanes(1, self.schedule.length)
        codes, first = unpacker.format, load * lanes.copies
        row_words, blocks = self.body["depth"] / codes.per_word, self.body["depth"] / codes.block
        words = [
            out.pieces(read(out, unpacker.words, column * row_words + first, lanes)[0], lanes)
            for column in self.columns
        ]
        together = math.gcd(lanes.copies, codes.block_words)
        for start in range(0, lanes.copies, together):
            places = [x * blocks + (first + start) / codes.block_words for x in self.columns]
            scales, *zeros = (
                [self._elements(x, place)[0] for place in places] for x in unpacker.parameters
            )
            own: State | None = None
            for at in range(start, start + together):
                k = (first + at) * codes.per_word
                factors = [self._elements(self.a, x + k, codes.per_word) for x in self.row_starts]
                weights = [
                    [
                        unpacker.centred(word[at], number, zeros[0][column] if zeros else None)
                        for number in range(codes.per_word)
                    ]
                    for column, word in enumerate(words)
                ]
                own = out.compute(_products(factors, weights, own))
            sums = list(map(fma, own or (), scales * len(self.row_starts), sums))
        return sums

    def _store(self, sums: State) -> None:
        body, out, schedule = self.body, self.out, self.schedule
        width, loops = schedule.block_columns, schedule.loops
        results = schedule.rows * width
        area = out.shared("partials", FLOAT32, schedule.warps * results)
        assert loops is not None

        def share() -> None:
            for number, total in enumerate(sums):
                row, column = divmod(number, schedule.columns)
                place = self.warp * results + self.own_column + (row * width + column)
                write(out, area, place, [total], UNIFORM)

        def finish(place: Value) -> None:
            row, column = self.first_row + place / width, self.first_column + place % width

            def store() -> None:
                by_warp = [read(out, area, place + x * results)[0] for x in range(schedule.warps)]
                at = body.coordinates(row, loops.rows) | body.coordinates(column, loops.columns)
                point, total = Vectors(body, [at], 1, self.index), pairwise(by_warp, Value.__add__)
                body.store(body.nest.stores, point, point.write, {self.product: total})

            out.when((row < body["rows"]) & (column < body["columns"]), store)

        out.when(eq(self.in_warp, 0), share)
        out.barrier()
        out.loop(self.thread, results, schedule.warps * WARP, finish, compact=True)


def _products(rows: list[list[Value]], columns: list[list[Value]], sums: State | None) -> State:
    """For each row and then each column, the sum of their products, added to any earlier one."""
    found: list[Value] = []
    for row in rows:
        for column in columns:
            total = None if sums is None else sums[len(found)]
            for x, y in zip(row, column, strict=True):
                total = x * y if total is None else fma(x, y, total)
            assert total is not None
            found.append(total)
    return found
