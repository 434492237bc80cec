"""Writing a serial nest's statements, one trip at a time. A target adds vectors and tasks."""

from collections.abc import Callable, Sequence
from typing import Generic

from compiler.codegen.accumulators import LONGEST_RUN, Accumulator
from compiler.codegen.body import Out, SerialBody
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.memory import Parts, address, read, write
from compiler.codegen.pointer import Pointer
from compiler.codegen.reductions import Plain
from compiler.codegen.status import read_status, set_status
from compiler.dtypes import INT64, UINT64
from compiler.ir.machine import bitcast, minimum, ne
from compiler.ir.rewrite import walk
from compiler.ir.serial import (
    Assign,
    Check,
    Element,
    Fold,
    For,
    If,
    Spend,
    Statements,
    While,
    Write,
)
from compiler.ir.value import Value, const

ZERO = const(0, INT64)


class SerialWriter(Generic[Out]):
    """Writes statements in their order, and knows what each of the nest's variables holds."""

    def __init__(self, body: SerialBody[Out]) -> None:
        self.out, self.nest, self.pointers = body.out, body.nest, list(body.pointers)
        self.status = self.pointers[-1]
        # What each variable holds, and for the current statement, each expression and load.
        self.variables: dict[Value, Value] = {}
        self._known: dict[Value, Value] = {}
        self._loaded: dict[tuple[Element, Value], Parts] = {}
        # Positions that have been checked in this block, each with what it was found to be.
        self._positions: dict[Value, Value] = {}
        # The lanes that the current statement is written for, and which of them count.
        self.lanes: Lanes = UNIFORM
        self.mask: Value | None = None

    def begin(self, task: Value) -> None:
        """Start a task, and point at its own part of each buffer that tasks divide.

        The task ends at once after an earlier fault, since it may rest on what that kernel checked.
        """
        out, first = self.out, len(self.pointers) - 1 - len(self.nest.parts)
        self.stop_if_told()
        for slot, name in enumerate(self.nest.parts, first):
            pointer, length = self.pointers[slot], out.arguments[name]
            start = address(out, pointer, task * length)
            self.pointers[slot] = pointer._replace(name=start, elements=length)

    def stop_if_told(self) -> None:
        """Return from the kernel if the status word has been set."""
        self.out.when(ne(read_status(self.out, self.status), 0), self._leave, likely=False)

    def _leave(self) -> None:
        self.out.do("ret void")
        self.out.begin(self.out.fresh("unreachable"))

    def run(self, statements: Statements) -> None:
        outer, self._positions = self._positions, dict(self._positions)
        for statement in statements:
            match statement:
                case Assign(targets, values):
                    self.bind(targets, self.evaluate(values))
                case Write(slot, position, values):
                    self.write(self.pointers[slot], position, self.evaluate(values))
                case Check(is_wrong, code) if self.lanes == UNIFORM and _wrapped(is_wrong):
                    self._check_position(is_wrong, code)
                case Check(is_wrong, code):
                    self._check(self.evaluate([is_wrong])[0], code)
                case Spend(work):
                    self.spend(*self.evaluate([work]))
                case Fold():
                    self.bind(statement.targets, self.fold(statement))
                case For():
                    self.loop(statement, ZERO, *self.evaluate([statement.extent]))
                case While():
                    self._while(statement)
                case If():
                    self._if(statement)
        self._positions = outer

    def _check_position(self, is_wrong: Value, code: str) -> None:
        """Check an index, with one comparison if it is in range and not negative."""
        position = is_wrong.args[1].args[0]
        index, length = self.evaluate([position.args[2], is_wrong.args[0]])

        def from_end() -> State:
            wrapped = index + bitcast(length, INT64)
            self._check(length <= bitcast(wrapped, UINT64), code)
            return [wrapped]

        is_unusual = length <= bitcast(index, UINT64)
        (found,) = self.out.when(is_unusual, from_end, lambda: [index], likely=False)
        self._positions[position] = found

    def bind(self, variables: Sequence[Value], values: Sequence[Value]) -> None:
        self.variables.update(zip(variables, values, strict=True))

    def evaluate(self, values: Sequence[Value]) -> list[Value]:
        """A statement's expressions, with memory as it is now."""
        self._known, self._loaded = dict(self._positions), {}
        results = self.evaluated(values)
        self.out.emit(results)
        return results

    def evaluated(self, values: Sequence[Value]) -> list[Value]:
        """More of the current statement's expressions."""
        known = self._known
        for value in walk(values, known, lambda x: () if x.op == "load" else x.args):
            if value.op == "load":
                key = value.attr.of, value.args[0]
                if key not in self._loaded:
                    self._loaded[key] = self.read(*key)
                known[value] = self._loaded[key][value.attr.part]
            elif value.op == "variable":
                known[value] = self.variables[value]
            elif value.op == "count":
                known[value] = self.out.arguments[value.attr]
            elif value.op == "check":
                self._check(known[value.args[1]], value.attr)
                known[value] = known[value.args[0]]
            else:
                known[value] = value.with_args(tuple([known[x] for x in value.args]))
        return [known[value] for value in values]

    def read(self, element: Element, position: Value) -> Parts:
        return self.read_one(element, *self.evaluated([position]))

    def read_one(self, element: Element, index: Value) -> Parts:
        if element.limit:
            last = bitcast(self.out.arguments[element.limit] - 1, UINT64)
            index = bitcast(minimum(bitcast(index, UINT64), last), INT64)
        return read(self.out, self.pointers[element.slot], index)

    def write(self, pointer: Pointer, position: Value, values: Parts) -> None:
        write(self.out, pointer, self.evaluated([position])[0], values)

    def spend(self, work: Value) -> None:
        """Count some work, and now and then check whether the nest has been told to stop."""
        raise NotImplementedError

    def _check(self, is_wrong: Value, code: str) -> None:
        out = self.out

        def fail() -> None:
            set_status(out, self.status, out.arguments[code])
            self._leave()

        if self.mask is not None:
            is_wrong &= self.mask
        out.when(out.any(is_wrong), fail, likely=False)

    def loop(self, loop: For, start: Value, stop: Value) -> None:
        def trip(counter: Value, *state: Value) -> State:
            return self._trip(loop, counter, state)

        initial = self.evaluate(loop.initial)
        self.bind(loop.state, self.out.loop(start, stop, 1, trip, initial, self.lanes))

    def _while(self, loop: While) -> None:
        def trip(counter: Value, *state: Value) -> State:
            return [counter + 1, *self._trip(loop, counter, state)]

        initial = self.evaluate(loop.initial)
        last = self.out.repeat(ZERO, lambda _, going, *rest: going, trip, initial, self.lanes)
        self.bind(loop.state, last)

    def _trip(self, loop: For | While, counter: Value, state: State) -> State:
        self.bind((loop.counter, *loop.state), (counter, *state))
        self.run(loop.body)
        return self.evaluate(loop.following)

    def _if(self, branch: If) -> None:
        def arm(body: Statements, values: Sequence[Value]) -> Callable[[], State]:
            def write_arm() -> State:
                self.run(body)
                return self.evaluate(values)

            return write_arm

        (condition,) = self.evaluate([branch.condition])
        then = arm(branch.then, branch.then_values)
        otherwise = arm(branch.otherwise, branch.otherwise_values)
        is_usual = not (branch.then and isinstance(branch.then[-1], Spend))
        self.bind(branch.targets, self.out.when(condition, then, otherwise, self.lanes, is_usual))

    def fold(self, fold: Fold) -> Parts:
        accumulator = Accumulator([Plain(fold.combiner, fold.terms)], fold.is_long)

        def run(start: Value, stop: Value, state: State) -> State:
            def add(counter: Value, *state: Value) -> State:
                self.variables[fold.counters[-1]] = counter
                return accumulator.add(state, self.evaluate(fold.terms))

            return self.out.loop(start, stop, 1, add, state, self.lanes)

        return self.accumulated(fold, accumulator, run, LONGEST_RUN, self.lanes)

    def accumulated(
        self,
        fold: Fold,
        accumulator: Accumulator,
        run: Callable[[Value, Value, State], State],
        longest: int,
        lanes: Lanes,
    ) -> Parts:
        """A fold's result, where `run` adds the terms in a range of the last counter.

        A long sum is compensated after each range.
        """
        out, extents = self.out, self.evaluate(fold.extents)
        is_compensated = len(accumulator.start) > len(accumulator.terms)

        def over(number: int, state: State) -> State:
            extent = extents[number]

            def outer(counter: Value, *state: Value) -> State:
                self.variables[fold.counters[number]] = counter
                return over(number + 1, state)

            def in_runs(start: Value, *state: Value) -> State:
                return accumulator.compensate(run(start, minimum(start + longest, extent), state))

            if number < len(extents) - 1:
                return out.loop(ZERO, extent, 1, outer, state, lanes)
            if is_compensated:
                return out.loop(ZERO, extent, longest, in_runs, state, lanes)
            return run(ZERO, extent, state)

        return accumulator.finish(over(0, accumulator.start))


def _wrapped(is_wrong: Value) -> bool:
    """Whether it tests an index that has had its axis's length added if it was negative."""
    match is_wrong:
        case Value("le", (length, Value(_, (Value("select", (is_negative, wrapped, x)),)))):
            if length.op in ("bitcast", "convert") and x.dtype is length.args[0].dtype is INT64:
                return is_negative is (x < 0) and wrapped is x + length.args[0]
    return False
