"""Serial nests on a GPU. One thread runs the whole nest, unless its outer trips are independent.

A thread is far slower than a processor's core, so only the smallest work is kept from launches.
"""

from typing import NamedTuple

from compiler.backends.nvptx.emitter import PtxEmitter
from compiler.backends.nvptx.threads import BLOCK
from compiler.codegen.body import SerialBody
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.serial import SerialWriter
from compiler.dtypes import INT64
from compiler.ir.machine import maximum
from compiler.ir.serial import For, SerialFusion, independent_loops
from compiler.ir.sizes import ceil_div, surely_at_most
from compiler.ir.value import Value
from compiler.passes.serial.rules import NestCosts, SerialRules
from compiler.steps import Scalar

# One thread does about this many instructions in the time that a launch takes.
_MOST_SWEPT = 1024
# With a thread for each trip, a trip may do this much.
_MOST_SWEPT_IF_SHARED = 1 << 16


def _suits(costs: NestCosts) -> bool:
    """Whether a loop runs quicker as one serial nest than as launches."""
    if costs.is_shared:
        return all(x.is_cut or surely_at_most(x.work, _MOST_SWEPT_IF_SHARED) for x in costs.sweeps)
    inner = [*(x.work for x in costs.sweeps), *costs.shareable]
    return all(x is not None and surely_at_most(x, _MOST_SWEPT) for x in inner)


RULES = SerialRules(
    _suits,
    vector_bytes=0,
    most_tasks=1 << 20,
    least_shared=0,
    most_scattered=1024,
    trips_between_polls=256,
)


def schedule(fusion: SerialFusion) -> LaunchConfig:
    block = BLOCK if fusion.nest.is_shared else 1
    grid = (ceil_div(fusion.tasks, block), 1, 1)
    return LaunchConfig(Serial(), {"tasks": Scalar(INT64, fusion.tasks)}, grid, block)


class Serial(NamedTuple):
    def emit(self, body: SerialBody[PtxEmitter]) -> None:
        _Writer(body).emit()


class _Writer(SerialWriter[PtxEmitter]):
    def emit(self) -> None:
        out, (*prelude, last) = self.out, self.nest.statements
        thread = out.special("ctaid.x", INT64) * BLOCK + out.special("tid.x", INT64)
        self.begin(thread)
        if not (self.nest.is_shared and isinstance(last, For)):
            self.run(self.nest.statements)
            return

        def own_trips() -> None:
            self.run(tuple(prelude))
            self._share(independent_loops(last), thread)

        out.when(thread < out.arguments["tasks"], own_trips)

    def _share(self, loops: list[For], thread: Value) -> None:
        """Share the loops' trips, so that neighbouring threads make neighbouring inner trips."""
        extents = [maximum(x, 0) for x in self.evaluate([loop.extent for loop in loops])]
        trips = extents[0]
        for extent in extents[1:]:
            trips *= extent

        def trip(number: Value) -> None:
            self.stop_if_told()  # A thread may get none of the trips at which a loop polls.
            for loop, extent in reversed(list(zip(loops, extents, strict=True))[1:]):
                self.variables[loop.counter], number = number % extent, number / extent
            self.variables[loops[0].counter] = number
            self.run(loops[-1].body)

        self.out.loop(thread, trips, self.out.arguments["tasks"], trip)

    def spend(self, work: Value) -> None:
        self.stop_if_told()
