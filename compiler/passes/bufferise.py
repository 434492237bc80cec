"""Giving each stored value a buffer. A scratch buffer is reused once its last reader has run."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.ir.loops import Fusion
from compiler.ir.movement import stored
from compiler.ir.sizes import hint_of, largest
from compiler.ir.value import Value
from compiler.passes.fuse import fuse, is_in_memory
from compiler.passes.in_place import is_in_place
from compiler.passes.nest import Lowered, lower_group
from compiler.plan import Buffer

# Stands for the status word, which gets its place once all other scratch buffers have theirs.
STATUS = Buffer("scratch", -1)


class Call(NamedTuple):
    fusion: Fusion
    buffers: tuple[Buffer, ...]


class Calls(NamedTuple):
    """Calls that are made several times over."""

    times: int
    steps: Sequence["Call | Calls"]


class Block(NamedTuple):
    """A program, or a loop's body, with the size in bytes of each of its scratch buffers."""

    steps: list[Call | Calls]
    scratch: list[int]


def bufferise(
    outputs: Sequence[Value], alignment: int, inputs: Sequence[Value] | None = None
) -> Block:
    """Loads of `alignment` bytes are quickest, if that is not 0.

    With `inputs`, each kernel takes all of those and then its outputs, in their order.
    """
    homes: dict[Value, list[Buffer]] = collections.defaultdict(list)
    roots = [stored(value) if is_in_memory(value) else value for value in outputs]
    for position, root in enumerate(roots):
        if root.size:
            homes[root].append(Buffer("output", position))
    steps: list[Lowered | Value] = []
    for step in fuse(list(homes)):
        if isinstance(step, Value):
            steps.append(step)
            continue
        writes = [x for x in reversed(step.roots) for _ in homes.get(x, [x])]
        if inputs is not None and set(writes) <= set(roots):
            writes = [x for x in roots if x in step.roots]
        steps += lower_group(step, writes, alignment, inputs or ())
    return _Allocator(steps, homes, alignment).run()


class _Allocator:
    def __init__(
        self, steps: list[Lowered | Value], homes: dict[Value, list[Buffer]], alignment: int
    ) -> None:
        self.steps, self.homes, self.alignment = steps, homes, alignment
        self.block = Block([], [])
        self.free: list[int] = []
        self.freed_after: dict[int, list[int]] = collections.defaultdict(list)
        self.last_read: dict[object, int] = {}
        for number, step in enumerate(steps):
            for value in step.args if isinstance(step, Value) else step.reads:
                self.last_read[_key(value)] = number
        self.results: dict[object, Buffer] = {}

    def run(self) -> Block:
        for number, step in enumerate(self.steps):
            if isinstance(step, Value):
                self._loop(step, number)
            else:
                self._call(step, number)
            self.free += self.freed_after.pop(number, ())
        return self.block

    def _take(self, size: int) -> int:
        scratch = self.block.scratch
        if not self.free:
            scratch.append(size)
            return len(scratch) - 1
        index = min(self.free, key=lambda at: abs(hint_of(scratch[at]) - hint_of(size)))
        self.free.remove(index)
        scratch[index] = largest(scratch[index], size)
        return index

    def _buffer_of(self, value: Value) -> Buffer:
        if value.op == "input":
            return Buffer("input", value.attr)
        return self.results[_key(value)] if is_in_memory(value) else self.homes[value][0]

    def _call(self, lowered: Lowered, number: int) -> None:
        for value in lowered.writes:
            if value not in self.homes:
                index = self._take(value.size * value.dtype.itemsize)
                self.homes[value].append(Buffer("scratch", index))
                self.freed_after[self.last_read.get(value, number)].append(index)
        unwritten = {value: iter(self.homes[value]) for value in lowered.writes}
        written = [next(unwritten[value]) for value in lowered.writes]
        status = [STATUS] * lowered.fusion.nest.has_status
        buffers = (*map(self._buffer_of, lowered.reads), *written, *status)
        self.block.steps.append(Call(lowered.fusion, buffers))

    def _loop(self, loop: Value, number: int) -> None:
        """The body writes the next state to a second set of buffers, and the two sets alternate."""
        trips, following = loop.attr
        body, operands = bufferise(following, self.alignment), list(map(self._buffer_of, loop.args))
        first, invariants = operands[: len(following)], operands[len(following) :]
        second = [
            own if is_in_place(x) else Buffer("scratch", self._take(x.size * x.dtype.itemsize))
            for x, own in zip(following, first, strict=True)
        ]
        scratch = [Buffer("scratch", self._take(size)) for size in body.scratch]

        def trip(source: list[Buffer], target: list[Buffer]) -> list[Call | Calls]:
            places = {"input": source + invariants, "output": target, "scratch": scratch}
            return _renamed(body.steps, lambda x: x if x == STATUS else places[x.kind][x.position])

        there, is_odd = trip(first, second), trips % 2 == 1
        self.block.steps.extend([Calls(trips // 2, there + trip(second, first)), *there * is_odd])
        self.freed_after[number] += [
            buffer.position for buffer in (*second, *scratch) if buffer not in first
        ]
        for position, buffer in enumerate(second if is_odd else first):
            self.results[loop, position] = buffer
            self.freed_after[number].remove(buffer.position)
            self.freed_after[self.last_read.get((loop, position), number)].append(buffer.position)


def _key(value: Value) -> object:
    is_loop_result = value.op == "result" and is_in_memory(value)
    return (value.args[0], value.attr) if is_loop_result else value


def _renamed(
    steps: Sequence[Call | Calls], rename: Callable[[Buffer], Buffer]
) -> list[Call | Calls]:
    return [
        Call(step.fusion, tuple(map(rename, step.buffers)))
        if isinstance(step, Call)
        else Calls(step.times, _renamed(step.steps, rename))
        for step in steps
    ]
