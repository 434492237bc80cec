"""How a product on the tensor cores keeps its float sums within their bound.

Tensor cores cut their sums towards zero, at a cost of up to 3/4 of a float32 epsilon for each term,
or half of that from sm_90 on. A result of float32 is promised 64 epsilons, so each slab is summed
from 0 and then added in ordinary arithmetic. Where the program rounds to a half or to TF32 anyway,
the sums stay in the tensor cores for a run, which costs under a quarter of that type's epsilon.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.nvptx.emitter import PtxEmitter
from compiler.backends.nvptx.tensor_cores.mma import TensorCore
from compiler.codegen.accumulators import compensate
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.dtypes import BFLOAT16, FLOAT32, UINT32
from compiler.ir.machine import bitcast, is_finite, minimum, select
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, const

# With slabs of up to 64 terms, this many terms stay within 64 epsilons before they are compensated.
_EXACT_RUN = 2048
_FLOAT16_RUN = 2048
# What a run leaves in the tensor cores adds 1/128 to the cost of each later one.
_MOST_RUNS = 16
_TOP_HALF = 0xFFFF0000

# Such a function adds the terms from a start to a stop to some sums.
Slabs = Callable[[Value, Value, Value], Value]


def longest_run(core: TensorCore, capability: int) -> int:
    """The terms that the tensor cores sum within a quarter of the epsilon of their operands."""
    return _FLOAT16_RUN * (8 if core.a is BFLOAT16 else 1) * (2 if capability >= 90 else 1)


class Summation(NamedTuple):
    """Where a product's sums are added up, and how often they are moved to totals."""

    # Whether the tensor cores add to the sums so far.
    in_cores: bool
    # The terms after which the sums are moved to totals, or 0 if there are never so many.
    run: int

    @classmethod
    def of(cls, core: TensorCore, depth: int, is_rounded: bool, capability: int) -> "Summation":
        """The summation for this depth.

        `is_rounded` says that the program rounds the operands or the result to the core's type.
        """
        if core.a.is_integer:
            return cls(True, 0)
        run = longest_run(core, capability)
        in_cores = is_rounded and surely_at_most(depth, _MOST_RUNS * run)
        run = run if in_cores else _EXACT_RUN
        return cls(in_cores, 0 if surely_at_most(depth, run) else run)

    def sums(
        self, out: PtxEmitter, slabs: Slabs, span: tuple[Value, Value], zero: Value, lanes: Lanes
    ) -> Value:
        if not self.run:
            return slabs(*span, zero)

        def run_from(start: Value, running: Value) -> Value:
            return slabs(start, minimum(start + self.run, span[1]), running)

        if not self.in_cores:

            def one_run(start: Value, total: Value, running: Value) -> State:
                return compensate(total, run_from(start, running))

            total, running = out.loop(*span, self.run, one_run, [zero] * 2, lanes, compact=True)
            return total + running
        # Whole totals would not fit in the registers, so each word has the top halves of two.
        half = Lanes(1, lanes.copies // 2)

        def one_packed_run(start: Value, words: Value, *halves: Value) -> State:
            running = out.pieces(run_from(start, out.join(halves, half)), lanes)
            kept = [words, out.join(running[: half.copies]), out.join(running[half.copies :])]

            def moved() -> State:
                each = zip(*(out.pieces(x, half) for x in kept), strict=True)
                return [out.join(x) for x in zip(*(_moved(out, *x) for x in each), strict=True)]

            return out.when(start + self.run < span[1], moved, lambda: kept, half)

        start = [const(0, UINT32), zero, zero]
        words, *halves = out.loop(*span, self.run, one_packed_run, start, half, compact=True)
        sums = out.join([x + y for x, y in zip(_totals(words), halves, strict=True)], half)
        out.pin(out.pieces(sums, lanes))  # Unpinned, both parts would stay in registers.
        return sums


def _totals(word: Value) -> list[Value]:
    return [bitcast(word << 16, FLOAT32), bitcast(word & _TOP_HALF, FLOAT32)]


def _moved(out: PtxEmitter, word: Value, *running: Value) -> State:
    """The word of two new totals, and what those leave of each sum."""
    tops, rests = [], []
    for total, own in zip(_totals(word), running, strict=True):
        tops.append(select(is_finite(total + own), bitcast(total + own, UINT32) & _TOP_HALF, 0))
        rests.append(total - bitcast(tops[-1], FLOAT32) + own)
    return out.compute([tops[0] >> 16 | tops[1], *rests])
