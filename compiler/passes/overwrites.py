"""Which nodes may write over their operands, and what must be read or copied before they do.

A loop keeps its state in its operands' buffers, and an update changes its tensor where it lies.
That is right only if nothing reads the old tensor afterwards, so readers go first where they can.
What is still needed later is copied: the part that is read, and the whole only as a last resort.

    b = update(a, i, a[j])          t = copy(a[i])
    c = update(b, j, a[i])    ->    b = update(a, i, a[j])     in place, after t
                                    c = update(b, j, t)        in place
"""

import collections
import itertools
import weakref
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from compiler.ir.hlo.flow import FLOW, LOOPS
from compiler.ir.hlo.movement import stored
from compiler.ir.hlo.ordering import Scatter
from compiler.ir.hlo.tensor import reshape
from compiler.ir.rewrite import users_of, walk
from compiler.ir.value import Value

# The nodes that are no part of a fused kernel. Their operands and results are all in memory.
STEPS = FLOW | {"serial"}

_labels = itertools.count()
# Each branch's overwrites are cached, as finding them goes through all the branches within it.
_taken = weakref.WeakKeyDictionary[Value, dict[int, int]]()


def underlying(value: Value) -> Value:
    """The value under any reshapes and trims, which leave its memory as it is."""
    while value.op in ("reshape", "trim"):
        value = value.args[0]
    return value


def overwritten(value: Value) -> dict[int, int]:
    """For each result that takes an operand's buffer, that operand's position."""
    if value.op in LOOPS:
        return {at: at for at in range(len(value.attr.following))}
    if value.op == "serial":
        return dict(enumerate(range(value.attr.fusion.nest.read_only, len(value.args))))
    if value.op == "if":
        if value not in _taken:
            _taken[value] = _taken_by_both_arms(value)
        return _taken[value]
    return {0: 0} if _is_update(value) else {}


def _is_update(value: Value) -> bool:
    return value.op in ("update_slice", "overwrite") or type(value.attr) is Scatter


def _taken_by_both_arms(branch: Value) -> dict[int, int]:
    """`overwritten` for a branch: the results that both arms leave in one operand's buffer."""
    origins = [[buffer_owner(x) for x in arm] for arm in branch.attr]
    pairs = reversed(list(enumerate(zip(*origins, strict=True))))
    taken = {x.attr: at for at, (x, y) in pairs if x is y and x.op == "input" and x.attr > 0}
    return {at: position for position, at in taken.items()}


def _writer_of(value: Value) -> tuple[Value, int] | None:
    """The node that made the value in an operand's buffer, and that operand's position."""
    writer, result = (value.args[0], value.attr) if value.op == "result" else (value, 0)
    if value.op == "result" and writer.op not in STEPS:
        return None
    position = overwritten(writer).get(result)
    return None if position is None else (writer, position)


def buffer_owner(value: Value) -> Value:
    """The value that first had this one's buffer, if every update on the way is in place."""
    value = underlying(value.args[0] if value.op == "appended" else value)
    while found := _writer_of(value):
        value = underlying(found[0].args[found[1]])
    return value


def is_in_memory(value: Value) -> bool:
    """Whether the value is in a buffer that no fused kernel has to fill."""
    if value.op == "result":
        return value.args[0].op in STEPS
    return value.op in ("input", "appended") or _is_update(value)


class Ordered(NamedTuple):
    outputs: Sequence[Value]
    # What must be computed before a node, though it is not among its operands.
    before: Mapping[Value, Sequence[Value]]

    def needs(self, value: Value) -> Sequence[Value]:
        return (*self.before[value], *value.args) if value in self.before else value.args


def ordered(outputs: Sequence[Value], own_inputs: Container[int], kept: Container[int]) -> Ordered:
    """The outputs, with the copies and the order that make every overwrite safe.

    Only `own_inputs` may be overwritten. The outputs at the positions `kept` stay in the buffer of
    their `buffer_owner`.
    """
    order = walk(outputs)
    writes = {x: list(found.values()) for x in order if (found := overwritten(x))}
    if not writes:
        return Ordered(outputs, {})
    owners: dict[Value, tuple[Value, int] | None] = {}
    for value in (underlying(x) for at, x in enumerate(outputs) if at in kept):
        owners[value] = None
        while owner := _writer_of(value):
            owners[value := underlying(owner[0].args[owner[1]])] = owner
    for writer in reversed(writes):
        for position in writes[writer]:
            base = underlying(writer.args[position])
            if base.attr in own_inputs if base.op == "input" else is_in_memory(base):
                owners.setdefault(base, (writer, position))
    new: dict[Value, Value] = {}
    for value in order:
        args = [new[x] for x in value.args]
        for position in writes.get(value, ()):
            if owners.get(underlying(value.args[position])) != (value, position):
                args[position] = stored(args[position], next(_labels))
        new[value] = value.with_args(tuple(args))
    return _Order([new[x] for x in outputs], {new[x]: writes[x] for x in writes}).run()


class _Order:
    """Puts each writer as late as it can go, and finds what must be saved from it."""

    def __init__(self, outputs: Sequence[Value], writes: Mapping[Value, Sequence[int]]) -> None:
        self.outputs, self.writes, self.waiting = outputs, writes, walk(outputs)
        self.users = users_of(self.waiting, outputs)
        self.done: dict[Value, None] = {}
        self.copied: set[Value] = set()
        self.before: dict[Value, list[Value]] = collections.defaultdict(list)

    def run(self) -> Ordered:
        while ready := self._advance():
            writer = min(ready, key=self._copies) if len(ready) > 1 else ready[0]
            for position in self.writes[writer]:
                self._protect(writer, underlying(writer.args[position]))
            self.done[writer] = None
        return self._rebuilt()

    def _advance(self) -> list[Value]:
        """Marks as done all that needs no further writer. Gives the writers that could go next."""
        ready = []
        for value in self.waiting:
            if value not in self.done and all(x in self.done for x in value.args):
                if value in self.writes:
                    ready.append(value)
                else:
                    self.done[value] = None
        self.waiting = [x for x in self.waiting if x not in self.done]
        return ready

    def _readers(self, base: Value) -> list[Value]:
        """The values that read a buffer whenever they are computed, and the first stored ones."""

        def users(value: Value) -> list[Value]:
            if value is not base and self._is_saved(value):
                return []
            return [x for x in self.users[value] if x is not None and x in self.done]

        return walk([base], children=users)

    def _is_saved(self, value: Value) -> bool:
        return (
            value.op in STEPS or value.op == "copy" or value in self.writes or value in self.copied
        )

    def _needed_later(self, writer: Value, base: Value) -> list[Value]:
        """Of the values that read `base` as they are computed, those that outlive the writer."""
        found = []
        for value in self._readers(base):
            is_live = any(x is not writer and x not in self.done for x in self.users[value])
            if is_live and (value is base or not self._is_saved(value)):
                while value.op == "broadcast":
                    value = value.args[0]
                found.append(value)
        # A step reads its operands as it goes, so it cannot be given one buffer twice.
        is_given_twice = writer.op in STEPS and sum(underlying(x) is base for x in writer.args) > 1
        return [base] if is_given_twice or any(underlying(x) is base for x in found) else found

    def _copies(self, writer: Value) -> tuple[bool, bool]:
        """Whether a whole buffer must be saved if this writer goes next, and whether a part."""
        bases = [underlying(writer.args[at]) for at in self.writes[writer]]
        needed = [x for base in bases for x in self._needed_later(writer, base)]
        return any(x in bases for x in needed), any(x.size != 1 for x in needed)

    def _protect(self, writer: Value, base: Value) -> None:
        self.copied.update(needed := self._needed_later(writer, base))
        readers = [x for x in self._readers(base) if x is not base and self._is_saved(x)]
        self.before[writer] += [base] if base in needed else readers

    def _rebuilt(self) -> Ordered:
        new: dict[Value, Value] = {}
        uncopied: dict[Value, Value] = {}
        for value in self.done:
            args = [new[x] for x in value.args]
            for position in self.writes.get(value, ()):
                if (base := underlying(value.args[position])) in self.copied:
                    args[position] = reshape(uncopied[base], args[position].shape)
            new[value] = uncopied[value] = value.with_args(tuple(args))
            if value in self.copied:
                new[value] = stored(new[value], next(_labels))
        before = {uncopied[x]: [new[y] for y in ys] for x, ys in self.before.items() if ys}
        return Ordered([new[x] for x in self.outputs], before)
