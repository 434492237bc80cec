"""The online softmax between two tensor-core products, in as few instructions as may be.

Weights are rounded to a half or to TF32, so they come from the hardware's `ex2`, whose error of two
float32 ulps vanishes in that. They need not be relative to the very largest score either. So a
row's peak moves only when a score passes it by a margin, and most tiles scale no sums.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends.nvptx.attention.online_softmax import OnlineSoftmax
from compiler.backends.nvptx.threads import PtxBody
from compiler.codegen.accumulators import pairwise
from compiler.codegen.emitter import State
from compiler.dtypes import FLOAT16, FLOAT32, DType
from compiler.ir.machine import fma, maximum, select
from compiler.ir.value import Value, const

_LOG2_E = 1 / math.log(2)
# A weight may be e^2 times that of the peak, which three more halvings make room for.
_MARGIN, _MARGIN_BITS = 2, 3
# Weights of up to 2^16 use all of float16's range, so that small ones keep their bits.
_FLOAT16_HALVINGS = -16
# Up to here a peak may be subtracted within a weight's exponent, after it has been rounded.
_MODERATE = 1024

# For each of a thread's rows, a value for each of its keys or columns.
Rows = list[list[Value]]


class Running(NamedTuple):
    """What a thread carries from tile to tile, for each of its rows."""

    peaks: Sequence[Value]
    # The sums of this thread's own weights.
    totals: Sequence[Value]
    sums: Rows

    @property
    def flat(self) -> list[Value]:
        return [*self.peaks, *self.totals, *(x for row in self.sums for x in row)]

    @classmethod
    def of(cls, flat: State, rows: int) -> "Running":
        return cls(flat[:rows], flat[rows : 2 * rows], _in_rows(flat[2 * rows :], rows))


def _in_rows(flat: State, rows: int) -> Rows:
    length = len(flat) // rows
    return [list(flat[at : at + length]) for at in range(0, len(flat), length)]


class TensorSoftmax(OnlineSoftmax):
    def __init__(self, body: PtxBody, tile: tuple[int, int], weights: DType) -> None:
        super().__init__(body, tile, team=4)
        halvings = const(_FLOAT16_HALVINGS, FLOAT32) if weights is FLOAT16 else self.halvings
        self.halvings = halvings + _MARGIN_BITS

    def scaled_scores(
        self, rows: State, first: Value, skips: Sequence[int], products: Rows, is_open: Value
    ) -> tuple[Rows, Value]:
        """The scores, and a positive factor that they are still to be multiplied by.

        If the score is only a scaled product, a tile with no masked key then takes no instruction.
        """
        one, scale = const(1, FLOAT32), self._open_scale()

        def computed(is_open: bool) -> State:
            if is_open and scale:
                return [*(x for row in products for x in row), const(scale, FLOAT32)]
            each = zip(rows, products, strict=True)
            return [*(x for y, z in each for x in self.scores(y, first, skips, z, is_open)), one]

        *scores, factor = self.out.when(is_open, lambda: computed(True), lambda: computed(False))
        return _in_rows(scores, len(rows)), factor

    def _open_scale(self) -> float | None:
        """The constant that an unmasked score is its product times, if it has that form."""
        x, scale = self.nest.open_score, 1.0
        while x.op in ("mul", "div") and x.args[1].op == "const" and x.args[1].number > 0:
            x, scale = x.args[0], scale * x.args[1].number ** (1 if x.op == "mul" else -1)
        return scale if x.op == "dot" and 2**-32 < scale < 2**32 else None

    def weigh(self, scores: Rows, factor: Value, before: Running) -> tuple[Rows, Running]:
        """A tile's weights, and the state that their sums are to be added to."""
        out, rows, zero = self.out, len(scores), const(0, FLOAT32)
        tops = [pairwise(row, maximum) * factor for row in scores]
        is_steady = functools.reduce(
            operator.and_,
            (
                (top <= peak + _MARGIN) & (abs(peak) <= _MODERATE)
                for top, peak in zip(tops, before.peaks, strict=True)
            ),
        )

        def steady() -> State:
            return [factor, *before.peaks, *(x for row in scores for x in row), *before.flat]

        def moved() -> State:
            each = zip(scores, tops, *before, strict=True)
            below, peaks, totals, sums = zip(
                *(self._with_new_peak(factor, *x) for x in each), strict=True
            )
            flat = [x for row in below for x in row]
            return [
                const(1, FLOAT32),
                *[zero] * rows,
                *flat,
                *Running(peaks, totals, list(sums)).flat,
            ]

        slope, *merged = out.when(out.vote(~is_steady), moved, steady)
        end = rows + rows * len(scores[0])
        after, slope = Running.of(merged[end:], rows), slope * _LOG2_E
        weights = [
            [self._exp2(fma(x, slope, fma(base, -_LOG2_E, -self.halvings))) for x in row]
            for base, row in zip(merged, _in_rows(merged[rows:end], rows), strict=False)
        ]
        totals = [x + pairwise(y, operator.add) for x, y in zip(after.totals, weights, strict=True)]
        return weights, after._replace(totals=out.compute(totals))

    def _with_new_peak(
        self, factor: Value, scores: State, top: Value, peak: Value, total: Value, sums: State
    ) -> tuple[State, Value, Value, State]:
        """A row's scores less its new peak, that peak, and its total and sums for that peak."""
        top = maximum(peak, self.across_team(top, maximum))
        below, rescale = [x * factor - top for x in scores], self._exp2((peak - top) * _LOG2_E)
        total *= rescale
        if self.nest.zeroes_nan:
            is_sound = top < math.inf
            below = [select(is_sound, x, -math.inf) for x in below]
            total, rescale = select(is_sound, total, math.nan), select(is_sound, rescale, 0)
        return below, top, total, [x * rescale for x in sums]

    def _exp2(self, x: Value) -> Value:
        return self.out.assembly("ex2.approx.ftz.f32 $0, $1;", [FLOAT32], [x])[0]
