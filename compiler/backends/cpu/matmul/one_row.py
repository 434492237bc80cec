"""One row times packed weights, as in each step of a decoder.

Each weight is used once, so the time goes to reading them. A strip's sums stay in registers while
its panel streams past, and codes are unpacked on the way.
"""

import functools
import math

from compiler.backends.cpu.matmul.codes import CodePanels
from compiler.backends.cpu.matmul.panels import PackedPanels
from compiler.backends.cpu.matmul.tile import DepthRange, Strip, TilePart
from compiler.backends.cpu.vectors.cursor import Cursor
from compiler.backends.cpu.vectors.emitter import CACHE_LINE
from compiler.codegen.accumulators import LONGEST_RUN, pairwise
from compiler.codegen.emitter import State
from compiler.dtypes import INT64
from compiler.ir.loops import accesses_under
from compiler.ir.machine import fma, minimum, select
from compiler.ir.rewrite import walk
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const

# This many steps of codes are unpacked without a loop.
_UNROLLED_STEPS = 32
# This many independent registers of sums hide the latency of a multiply-add.
_CHAINS = 6
# At most this many cache lines of the row are prefetched.
_LINES_PREFETCHED = 256
_ZERO = const(0, INT64)


class OneRow(TilePart):
    """The kernel of one row. With plain weights it gives the same bits as `Blocks` does."""

    def emit(self) -> None:
        self._prefetch_row()
        self.tile.each_strip(self._strip)

    def _prefetch_row(self) -> None:
        """Prefetch the row. Another core has just written it, so each line would be a wait."""
        for access in accesses_under(self.tile.product.args[:1]):
            if access.step(self.loops.depth[-1]) == 1:
                pointer, at = self.body.pointers[access.slot], self.matrices.at(_ZERO, _ZERO)
                start, line = (
                    self.body.offset(access, at, INT64),
                    CACHE_LINE // pointer.dtype.itemsize,
                )
                stop = start + minimum(self.body["depth"], _LINES_PREFETCHED * line)
                self.out.loop(
                    start,
                    stop,
                    line,
                    functools.partial(self.out.prefetch, pointer, elements=1, soon=True),
                )

    def _prefetch_results(self, strip: Strip) -> None:
        """Prefetch the lines that a strip's results are added to, and those that they go in."""
        nest, at = self.body.nest, self.matrices.at(_ZERO, column=strip.column)
        loads = [x for x in walk(nest.results, nest.find("dot")) if x.op == "load" and not x.args]
        stores = [store.access for store in nest.stores]
        for access in dict.fromkeys([*(x.attr.of for x in loads), *stores]):
            if access.step(self.loops.columns[-1]) == 1:
                pointer, index = (
                    self.body.pointers[access.slot],
                    self.body.offset(access, at, INT64),
                )
                self.out.prefetch(pointer, index, self.lanes.total, True, to_write=access in stores)

    def _strip(self, strip: Strip) -> None:
        tile, depth, first = self.tile, self.body["depth"], const(0, INT64)
        add = self._add_codes if tile.has_codes else self._add_weights

        def one_run(start: Value) -> None:
            stop = minimum(start + LONGEST_RUN, depth)
            own, (before,) = add(strip, start, stop), tile.get(tile.sums, first)
            tile.put(tile.sums, first, [select(start > 0, before + own, own)])
            tile.compensate(first, first + 1, stop)

        self._prefetch_results(strip)
        self.out.loop(0, depth, LONGEST_RUN, one_run)
        tile.store(strip, first, first)

    def _a(self, k: Value) -> Value:
        return self.matrices.a(Cursor(self.body, self.matrices.at(const(0, INT64), k)))[0]

    def _add_weights(self, strip: Strip, start: Value, stop: Value) -> Value:
        panels, steps = PackedPanels(self.tile), DepthRange(start, stop - start)

        def step(k: Value, total: Value) -> State:
            (weights,) = panels.row(strip, steps, const(0, INT64), k)
            return [fma(self._a(start + k), weights, total)]

        zero = const(0, self.matrices.dtype)
        return self.out.loop(0, steps.length, 1, step, [zero], self.lanes)[0]

    def _add_codes(self, strip: Strip, start: Value, stop: Value) -> Value:
        panels = CodePanels(self.tile)
        per_word, unrolled = panels.format.per_word, math.gcd(panels.format.block, _UNROLLED_STEPS)
        chains = ceil_div(_CHAINS, self.lanes.copies)

        def some_steps(k: Value, total: Value) -> State:
            first, sums = k / per_word, dict[int, Value]()
            scale, zero = panels.parameters(strip, first)
            for step in range(unrolled):
                if step % per_word == 0:
                    word = panels.word(strip, first + step // per_word)
                pair = self._a(k + step), panels.unpacker.centred(word, step % per_word, zero)
                before = sums.get(step % chains)
                sums[step % chains] = pair[0] * pair[1] if before is None else fma(*pair, before)
                self.out.emit(sums.values())
            return [fma(pairwise([*sums.values()], Value.__add__), scale, total)]

        nothing = const(0, self.matrices.dtype)
        return self.out.loop(start, stop, unrolled, some_steps, [nothing], self.lanes)[0]
