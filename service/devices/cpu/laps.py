"""Timing a plan's kernels by launching one more after each, which reads the clock.

The native driver runs those as it runs any other, so a profile sees loops, branches and threads
as they always are, and a call with no profile pays nothing.
"""

import dataclasses
import functools

import numpy as np

from compiler.dtypes import INT64
from compiler.plan import Plan
from compiler.steps import If, Launch, Scalar, Step, While, folded
from service.devices.base import KernelTimes
from service.devices.cpu.clock import CLOCK
from service.devices.cpu.native import Library, load_functions

_MODULE = """
; Its arguments point to the time of the last lap, and to a count of laps and their nanoseconds.
define void @lap(ptr %arguments, i64 %first, i64 %end) {
  %now = call i64 @nanoseconds()
  %pointers = load {ptr, ptr}, ptr %arguments
  %last_at = extractvalue {ptr, ptr} %pointers, 0
  %sums_at = extractvalue {ptr, ptr} %pointers, 1
  %last = load i64, ptr %last_at
  store i64 %now, ptr %last_at
  %elapsed = sub i64 %now, %last
  %lap = insertelement <2 x i64> <i64 1, i64 0>, i64 %elapsed, i32 1
  %before = load <2 x i64>, ptr %sums_at, align 8
  %after = add <2 x i64> %before, %lap
  store <2 x i64> %after, ptr %sums_at, align 8
  ret void
}
"""


@functools.cache
def lap_library() -> Library:
    return load_functions(CLOCK + _MODULE, ["lap"])


class Laps:
    """A plan with a lap after each launch. It points into this object, so runs take turns."""

    def __init__(self, plan: Plan) -> None:
        # The last two rows are for the lap that starts the clock, and for the latest lap's time.
        self._sums = np.zeros((len(plan.entries) + 2, 2), np.int64)
        self._entries = plan.entries
        *rows, start, last = (Scalar(INT64, row.ctypes.data) for row in self._sums)

        def lap(sums: Scalar) -> Launch:
            return Launch("lap", (1, 1, 1), (1, 1, 1), (last, sums))

        laps = dict(zip(plan.entries, map(lap, rows), strict=True))
        steps: list[Step] = folded(
            plan.steps or (),
            lambda step: [step, laps[step.entry]],
            lambda step, body: [step._replace(steps=tuple(body))],
            lambda step, body: [While(step.flag, tuple(body))],
            lambda step, then, otherwise: [If(step.flag, tuple(then), tuple(otherwise))],
        )
        self.plan = dataclasses.replace(plan, steps=(lap(start), *steps))

    def move_to(self, times: KernelTimes) -> None:
        for entry, (calls, nanoseconds) in zip(self._entries, self._sums.tolist(), strict=False):
            times.add(entry, calls, nanoseconds / 1e6)
        self._sums[:] = 0
