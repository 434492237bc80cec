"""Attention's operands as pairs of bfloat16s on the stack, where its precision allows that.

A block's keys and values are rounded as they are copied, so they may lie anywhere and start at any
key. A pair is two steps of the depth for the scores, and two keys for the weighted sums.
"""

import functools

from compiler.backends.cpu.matmul.rounding import PAIR, rounded
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.register_tiles import (
    as_pairs,
    multiply_add_pairs,
    outer_products,
    pointer_to,
)
from compiler.codegen.accumulators import LONGEST_RUN
from compiler.codegen.attention import AttentionNest
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import FLOAT32, INT64, UINT16
from compiler.ir.hlo.attention import WIDEST_HEAD
from compiler.ir.machine import minimum, select
from compiler.ir.value import Value, const

# A key's room, in bfloat16s. The extra cache line spreads the keys over the cache's sets.
_KEY_PITCH = WIDEST_HEAD + 32
_KEY_PAIRS = LONGEST_RUN // PAIR


class RoundedOperands:
    """A block's rounded keys and values, and the products that use them.

    The queries and the weights are the caller's arrays, with a row of lanes for each step.
    """

    def __init__(self, body: CpuBody, batch: Coordinates, lanes: Lanes, rows: int) -> None:
        self.body, self.out, self.batch = body, body.out, batch
        self.lanes, self.rows, self.nest = lanes, rows, AttentionNest(body.nest)
        self._keys = self.out.stack(UINT16, (LONGEST_RUN + rows) * _KEY_PITCH)
        # For each vector of columns, one pair of keys after another.
        self._values = self.out.stack(FLOAT32, _KEY_PAIRS * WIDEST_HEAD)

    def pair_rows(self, array: Pointer, length: Value) -> None:
        """Replace the first rows of an array by half as many rows of pairs."""
        out, lanes = self.out, self.lanes

        def pair(row: Value) -> None:
            (low,), (high,) = (read(out, array, (row + x) * lanes.total, lanes) for x in (0, 1))
            write(out, array, (row >> 1) * lanes.total, [as_pairs(out, low, high, lanes)], lanes)

        write(out, array, length * lanes.total, [const(0, FLOAT32)], lanes)
        out.loop(0, length, PAIR, pair)

    def copy_block(self, start: Value, length: Value) -> None:
        out, nest, zero = self.out, self.nest, const(0, INT64)

        def load(
            x: Value, key: Value, loop: int, at: Value, lanes: Lanes, mask: Value | None
        ) -> Value:
            point = {**self.batch, nest.key: start + key, loop: at}
            return self.body.instantiate([x], Cursor(self.body, point, lanes, mask, along=loop))[0]

        def keys(step: Value, lanes: Lanes, mask: Value | None) -> None:
            def one(key: Value) -> None:
                bits = rounded(load(nest.k, key, nest.depth, step, lanes, mask))
                write(out, self._keys, key * _KEY_PITCH + step, [bits], lanes)

            out.loop(0, length, 1, one)

        def values(column: Value, lanes: Lanes, mask: Value | None) -> None:
            def two(key: Value) -> None:
                low, high = (
                    load(nest.v, at, nest.column, column, lanes, mask)
                    for at in (key, minimum(key + 1, length - 1))
                )
                pairs = as_pairs(out, low, select(key + 1 < length, high, 0), lanes)
                place = column * _KEY_PAIRS + (key >> 1) * lanes.width
                write(out, self._values, place, [pairs], lanes)

            out.loop(0, length, PAIR, two)

        out.sweep(zero, self.body.extent(nest.depth), self.lanes.single, keys)
        out.sweep(zero, self.body.extent(nest.column), self.lanes.single, values)

    def scores(self, queries: Pointer, first_key: Value) -> State:
        """The products with some keys of the block. Those past its end give anything."""
        keys = pointer_to(self.out, self._keys, first_key * _KEY_PITCH)._replace(dtype=FLOAT32)
        sums, steps = [const(0, FLOAT32)] * self.rows, self.body.extent(self.nest.depth) >> 1
        return self._multiplied(sums, steps, keys, _KEY_PITCH // PAIR, 1, queries)

    def weighted(self, sums: State, weights: Pointer, length: Value, first_column: Value) -> State:
        """`sums`, plus some columns of the block's values times their weights."""
        width = self.lanes.width
        place = (first_column & -width) * _KEY_PAIRS + (first_column & width - 1)
        values = pointer_to(self.out, self._values, place)
        return self._multiplied(sums, length + 1 >> 1, values, 1, width, weights)

    def _multiplied(
        self, sums: State, steps: Value, left: Pointer, pitch: int, stride: int, right: Pointer
    ) -> State:
        out, lanes = self.out, self.lanes

        def a(row: int, step: Value) -> Parts:
            return read(out, left, step * stride + row * pitch)

        def b(step: Value) -> Parts:
            return read(out, right, step * lanes.total, lanes)

        add = functools.partial(multiply_add_pairs, out)
        return outer_products(out, sums, self.rows, lanes, steps, a, b, add)
