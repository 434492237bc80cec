"""Fuses a program, and gives each stored value a buffer and each kernel a launch.

A scratch buffer is reused once its last reader has run. The body of a loop or a branch is a program
of its own, whose buffers are then renamed to those of the step that holds it.

    a = x @ x            scratch0 = input0 @ input0
    b = a @ a      ->    scratch1 = scratch0 @ scratch0
    c = b @ b            scratch0 = scratch1 @ scratch1
    y = c @ c            output0 = scratch0 @ scratch0
"""

import collections
import contextlib
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from compiler.ir.hlo.flow import parameter, results_of
from compiler.ir.hlo.movement import stored
from compiler.ir.loops import Fusion
from compiler.ir.provenance import current_provenance
from compiler.ir.serial import SerialFusion
from compiler.ir.sizes import hint_of, largest
from compiler.ir.value import Value
from compiler.passes.fusion.fuse import fuse
from compiler.passes.fusion.nest import Lowered, lower_group
from compiler.passes.fusion.siblings import SharingRule, with_siblings
from compiler.passes.overwrites import buffer_owner, is_in_memory, ordered, overwritten, underlying
from compiler.steps import Buffer, If, Launch, Repeat, Step, Steps, While, each_step, renamed

# Stands for the status word, which gets its place once all other scratch buffers have theirs.
STATUS = Buffer("scratch", -1)


class LaunchRules(NamedTuple):
    """What a target asks of this pass, and how it makes a launch."""

    # Loads of this many bytes are the quickest, if it is not 0.
    alignment: int
    # Schedules one launch of some nests, on the buffers of each in turn.
    launch: Callable[[tuple[Fusion | SerialFusion, ...], Sequence[Buffer]], Launch]
    can_share: SharingRule


class Buffered(NamedTuple):
    """A program, or a body, with the size in bytes of each of its scratch buffers."""

    steps: list[Step]
    scratch: list[int]


def bufferise(
    outputs: Sequence[Value],
    rules: LaunchRules,
    inputs: Sequence[Value] | None = None,
    own_inputs: Container[int] = (),
    kept: Container[int] = (),
) -> Buffered:
    """The steps that compute the outputs.

    With `inputs`, each kernel takes all of those and then its outputs, in their order. The steps
    may overwrite the `own_inputs`. An output whose position is `kept` stays in the input that it
    updates.
    """
    program = ordered(outputs, own_inputs, kept)
    homes: dict[Value, list[Buffer]] = collections.defaultdict(list)
    roots = list(program.outputs)
    for position, root in enumerate(program.outputs):
        if position in kept or root.op == "appended" or not root.size:
            roots[position] = underlying(root)
        elif not is_in_memory(underlying(root)):
            homes[root].append(Buffer("output", position))
        elif (first := buffer_owner(root)).op != "input" and first not in homes:
            roots[position] = underlying(root)
            homes[first].append(Buffer("output", position))
        else:
            roots[position] = stored(root)
            homes[stored(root)].append(Buffer("output", position))
    steps: list[Lowered | Value] = []
    for step in fuse(program._replace(outputs=[x for x in roots if x.size])):
        if isinstance(step, Value):
            steps.append(step)
            continue
        writes = [x for x in reversed(step.roots) for _ in homes.get(x, [x])]
        if inputs is not None and set(writes) <= set(roots):
            writes = [x for x in roots if x in step.roots]
        steps += lower_group(step, writes, rules.alignment, inputs or ())
    return _Allocator(with_siblings(steps, rules.can_share), homes, rules).run()


class _Allocator:
    def __init__(
        self,
        steps: list[list[Lowered] | Value],
        homes: dict[Value, list[Buffer]],
        rules: LaunchRules,
    ) -> None:
        self.steps, self.homes, self.rules = steps, homes, rules
        self.block = Buffered([], [])
        self.free: list[int] = []
        self.freed_after: dict[int, list[int]] = collections.defaultdict(list)
        self.number = 0
        self.provenance = current_provenance()
        # By the value that first had a buffer: the number of the last step that uses the buffer.
        self.last_use: dict[Value, int] = {}
        for number, step in enumerate(steps):
            reads = step.args if isinstance(step, Value) else [x for y in step for x in y.reads]
            for value in map(underlying, reads) if isinstance(step, Value) else reads:
                self.last_use[buffer_owner(value) if is_in_memory(value) else value] = number

    def run(self) -> Buffered:
        for number, step in enumerate(self.steps):
            self.number = number
            if not isinstance(step, Value):
                self._call(step)
            elif step.op == "serial":
                self._serial(step)
            else:
                with self.provenance.within(step) if self.provenance else contextlib.nullcontext():
                    (self._branch if step.op == "if" else self._loop)(step)
            self.free += self.freed_after.pop(self.number, ())
        return self.block

    def _take(self, size: int, until: int | None = None) -> Buffer:
        """A scratch buffer, which is free again after this step or a later one."""
        scratch = self.block.scratch
        if self.free:
            index = min(self.free, key=lambda at: abs(hint_of(scratch[at]) - hint_of(size)))
            self.free.remove(index)
            scratch[index] = largest(scratch[index], size)
        else:
            index = len(scratch)
            scratch.append(size)
        self.freed_after[self.number if until is None else until].append(index)
        return Buffer("scratch", index)

    def _homes_of(self, value: Value) -> list[Buffer]:
        """Where a value that is about to be made goes."""
        if value.op == "append":
            return [self._buffer_of(value.args[0].args[0])]
        if value not in self.homes:
            self.homes[value].append(self._take(value.nbytes, self.last_use.get(value)))
        return self.homes[value]

    def _buffer_of(self, value: Value) -> Buffer:
        value = buffer_owner(value) if is_in_memory(value) else value
        return Buffer("input", value.attr) if value.op == "input" else self.homes[value][0]

    def _operands(self, step: Value) -> list[Buffer]:
        return [self._buffer_of(underlying(x)) for x in step.args]

    def _call(self, nests: Sequence[Lowered]) -> None:
        buffers = [buffer for lowered in nests for buffer in self._buffers(lowered)]
        launch = self.rules.launch(tuple(x.fusion for x in nests), buffers)
        self.block.steps.append(launch)
        if self.provenance:
            for lowered in nests:
                self.provenance.launched(launch.entry, lowered.writes, lowered.reads)

    def _buffers(self, lowered: Lowered) -> list[Buffer]:
        unwritten = {value: iter(self._homes_of(value)) for value in lowered.writes}
        written = [next(unwritten[value]) for value in lowered.writes]
        status = [STATUS] * lowered.fusion.nest.has_status
        return [*map(self._buffer_of, lowered.reads), *written, *status]

    def _serial(self, call: Value) -> None:
        fusion, results = call.attr
        new = results_of(call, results)[len(overwritten(call)) :]
        buffers = [*self._operands(call), *(self._homes_of(x)[0] for x in new)]
        buffers += [*map(self._take, fusion.temporary_bytes), STATUS]
        launch = self.rules.launch((fusion,), buffers)
        self.block.steps.append(launch)
        if self.provenance:
            self.provenance.launched(launch.entry, [call], call.args)

    def _placer(self, body: Buffered) -> Callable[[Sequence[Buffer], Sequence[Buffer]], Steps]:
        """A function that gives a body's steps, renamed to run on some inputs and outputs."""
        scratch = [self._take(size) for size in body.scratch]

        def placed(inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Steps:
            places = {"input": inputs, "output": outputs, "scratch": scratch}
            return renamed(tuple(body.steps), lambda x: x if x == STATUS else places[x.kind][x[1]])

        return placed

    def _branch(self, branch: Value) -> None:
        operands, taken = self._operands(branch), overwritten(branch)
        results = [
            operands[taken[at]] if at in taken else self._homes_of(x)[0]
            for at, x in enumerate(results_of(branch, branch.attr.then))
        ]
        arms = [bufferise(x, self.rules, None, set(taken.values()), taken) for x in branch.attr]
        self.block.steps.append(
            If(operands[0], *(self._placer(x)(operands, results) for x in arms))
        )

    def _loop(self, loop: Value) -> None:
        """Adds a loop. State that is not updated in place alternates between two buffers."""
        following, trips, _ = loop.attr
        operands, positions = self._operands(loop), range(len(following))
        state = [parameter(at, x) for at, x in enumerate(following)]
        kept = [at for at in positions if buffer_owner(following[at]) is state[at]]
        first, captured = operands[: len(state)], operands[len(state) :]
        second = [first[at] if at in kept else self._take(state[at].nbytes) for at in positions]
        trip = self._placer(bufferise(following, self.rules, None, positions, kept))
        there, back = trip([*first, *captured], second), trip([*second, *captured], first)

        def copy_back() -> Steps:
            return self._placer(bufferise(state, self.rules, kept=kept))(second, first)

        def repeated(times: int, body: Callable[[], Steps]) -> list[Step]:
            if loop.op == "while":
                return [While(first[0], body())]
            return [] if type(times) is int and not times else [Repeat(times, body())]

        # Writing out two trips saves the copy, but would double the steps at each level of a nest.
        if first == second or any(isinstance(x, Repeat | While) for x, _ in each_step(there)):
            self.block.steps.extend(repeated(trips, lambda: there + copy_back()))
        elif loop.op == "while":
            self.block.steps.append(While(first[0], (*there, If(second[0], back, copy_back()))))
        else:
            self.block.steps.extend(repeated(trips // 2, lambda: there + back))
            self.block.steps.extend(repeated(trips % 2, lambda: there + copy_back()))
