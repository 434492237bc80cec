"""Serial nests on the host. A task is a range of the outermost loop's trips, or the whole nest."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.team import THREAD_WORK
from compiler.backends.cpu.vectors.emitter import CpuEmitter
from compiler.backends.cpu.vectors.gathers import gather_from_memory, read_spaced, scatter_to_memory
from compiler.codegen.accumulators import LONGEST_RUN, Accumulator, pairwise
from compiler.codegen.body import SerialBody
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.codegen.reductions import Plain
from compiler.codegen.serial import ZERO, SerialWriter
from compiler.dtypes import INT64
from compiler.ir.linear import linear
from compiler.ir.machine import minimum, ne
from compiler.ir.serial import (
    Element,
    Fold,
    For,
    SerialFusion,
    Statements,
    lane_variables,
    step_along,
    vector_width,
)
from compiler.ir.sizes import largest, smallest, surely_at_most
from compiler.ir.value import Value, const
from compiler.passes.serial.rules import NestCosts, SerialRules
from compiler.steps import MOST_NEST_COST, Scalar

# The status word is followed by the address of the caller's watch, or by 0. A watch is a structure
# that starts with a function of itself, which may set the status word to stop the nest.
STATUS_BYTES, WATCH_OFFSET = 16, 8

# A nest does this much work, about a millisecond's, between two calls of the watch.
_FUEL = 1 << 22
# A statement on tensors with more work than this is worth a launch, which two threads can share.
_MOST_SWEPT = 2 * THREAD_WORK
_MOST_TASKS = 64
# Elements up to this far apart are loaded as whole registers, and not gathered.
_LONGEST_SPACING = 4


def rules(processor: Processor) -> SerialRules:
    return SerialRules(_suits, processor.vector_bytes, _MOST_TASKS, THREAD_WORK, 1 << 38)


def _suits(costs: NestCosts) -> bool:
    """Whether a loop runs quicker as one serial nest than as launches."""
    whole = [x for x in costs.sweeps if not x.is_cut]
    if any(x.is_product for x in whole):
        return False
    # Launches would do all the work that the lengths spare a nest.
    spared = sum(x.work for x in costs.sweeps if x.is_cut)
    if surely_at_most(sum(x.work for x in whole), spared) and not costs.shareable:
        return True
    inner = [*(x.work for x in whole), *costs.shareable]
    return costs.is_shared or all(x is not None and surely_at_most(x, _MOST_SWEPT) for x in inner)


def schedule(fusion: SerialFusion) -> LaunchConfig:
    cost = MOST_NEST_COST
    if fusion.work is not None:
        cost = smallest(cost, largest(1, fusion.work // fusion.tasks))
    scalars = {"tasks": Scalar(INT64, fusion.tasks)}
    return LaunchConfig(Serial(), scalars, (fusion.tasks, 1, 1), task_cost=cost)


class Serial(NamedTuple):
    def emit(self, body: SerialBody[CpuEmitter]) -> None:
        _Writer(body).emit()


class _Writer(SerialWriter[CpuEmitter]):
    def __init__(self, body: SerialBody[CpuEmitter]) -> None:
        super().__init__(body)
        self.fuel = self.out.stack(INT64, 1)
        # Within a vector loop these are its counter, the counter's value in the first lane, and the
        # variables that differ between lanes.
        self.along: Value | None = None
        self.first: Value = ZERO
        self.varying: set[Value] = set()

    def emit(self) -> None:
        out, (*prelude, last) = self.out, self.nest.statements
        first, end = out.arguments["first_task"], out.arguments["end_task"]
        write(out, self.fuel, ZERO, [const(_FUEL, INT64)])
        self.begin(first)
        if not (self.nest.is_shared and isinstance(last, For)):
            self.run(self.nest.statements)
            return
        self.run(tuple(prelude))
        (extent,), tasks = self.evaluate([last.extent]), out.arguments["tasks"]
        share = (extent + tasks - 1) / tasks
        if last.vectors:
            whole = self._width(last.body) * last.vectors
            share = share + (whole - 1) & -whole
        self.loop(last, first * share, minimum(end * share, extent))

    def spend(self, work: Value) -> None:
        out = self.out
        left = read(out, self.fuel, ZERO)[0] - work
        write(out, self.fuel, ZERO, [left])
        out.when(left < 0, self._poll_watch, likely=False)

    def _poll_watch(self) -> None:
        out = self.out
        write(out, self.fuel, ZERO, [const(_FUEL, INT64)])
        (word,) = read(out, Pointer(self.status.name, INT64), const(WATCH_OFFSET // 8, INT64))

        def call() -> None:
            watch = out.assign(f"inttoptr {out.typed(word)} to ptr")
            out.do(f"call void {out.assign(f'load ptr, ptr {watch}')}(ptr {watch})")

        out.when(ne(word, 0), call)
        self.stop_if_told()

    def _width(self, body: Statements) -> int:
        return vector_width(body, self.nest.buffers, self.out.processor.vector_bytes)

    @contextlib.contextmanager
    def _in_lanes(
        self, counter: Value, varying: set[Value], first: Value, lanes: Lanes, mask: Value | None
    ) -> Iterator[None]:
        self.along, self.varying, self.first = counter, varying, first
        self.lanes, self.mask = lanes, mask
        self.variables[counter] = first + self.out.lane_numbers(lanes, INT64)
        yield
        self.along, self.lanes, self.mask = None, UNIFORM, None

    def loop(self, loop: For, start: Value, stop: Value) -> None:
        if not loop.vectors:
            return super().loop(loop, start, stop)
        varying = lane_variables(loop.counter, loop.body)

        def visit(first: Value, lanes: Lanes, mask: Value | None) -> None:
            with self._in_lanes(loop.counter, varying, first, lanes, mask):
                self.run(loop.body)

        self.out.sweep(start, stop, Lanes(self._width(loop.body), loop.vectors), visit)

    def fold(self, fold: Fold) -> Parts:
        if not fold.vectors:
            return super().fold(fold)
        out, counter, width = self.out, fold.counters[-1], self._width((fold,))
        accumulator = Accumulator([Plain(fold.combiner, fold.terms)], fold.is_long)

        def visit(first: Value, lanes: Lanes, mask: Value | None, *state: Value) -> State:
            with self._in_lanes(counter, {counter}, first, lanes, mask):
                terms = accumulator.masked(self.evaluate(fold.terms), mask)
            copies = list(zip(*(out.pieces(x, lanes) for x in terms), strict=True))
            return accumulator.add(state, pairwise(copies, accumulator.merge))

        def run(start: Value, stop: Value, state: State) -> State:
            return out.sweep(start, stop, Lanes(width, fold.vectors), visit, state)

        longest = LONGEST_RUN // 2 * width * fold.vectors
        parts = self.accumulated(fold, accumulator, run, longest, Lanes(width))
        while width > 1:
            halves = (range(width // 2), range(width // 2, width))
            low, high = ([out.pick(x, width, half) for x in parts] for half in halves)
            parts, width = accumulator.merge(low, high), width // 2
        return parts

    def _first_lanes_index(self, position: Value) -> tuple[Value, int] | None:
        """The first lane's index and the step to the next one's, unless each has its own."""
        assert self.along is not None
        step = step_along(position, self.along, self.varying)
        if step is None:
            return None
        form = linear(position)
        steady = [x for x in form.terms if x is not self.along]
        terms = [*zip(self.evaluated(steady), map(form.terms.get, steady), strict=True)]
        terms += [(const(form.offset, INT64), 1), (self.first, step)]
        scaled = [
            x if factor == 1 else x * factor for x, factor in terms if factor and x is not ZERO
        ]
        return functools.reduce(Value.__add__, scaled or [ZERO]), step

    def read(self, element: Element, position: Value) -> Parts:
        if self.along is None:
            return super().read(element, position)
        out, pointer = self.out, self.pointers[element.slot]
        match self._first_lanes_index(position):
            case index, 0:
                return self.read_one(element, index)
            case index, 1 if element.limit:
                return out.read_anywhere(pointer, index, self.lanes)
            case index, 1:
                return read(out, pointer, index, self.lanes, self.mask)
            case index, step if -1 <= step <= _LONGEST_SPACING:
                return read_spaced(out, pointer, index, step, self.lanes)
        return gather_from_memory(out, pointer, self.evaluated([position])[0], self.lanes)

    def write(self, pointer: Pointer, position: Value, values: Parts) -> None:
        if self.along is None:
            return super().write(pointer, position, values)
        match self._first_lanes_index(position):
            case index, 1:
                return write(self.out, pointer, index, values, self.lanes, self.mask)
        (indices,) = self.evaluated([position])
        scatter_to_memory(self.out, pointer, indices, values, self.lanes, self.mask)
