"""The tensors that a loop carries, and the arrays and numbers that they stand for."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from compiler.frontend.arrays.cells import Cell
from compiler.frontend.arrays.untyped import Untyped
from compiler.frontend.expression.flow.bindings import Leaf
from compiler.frontend.expression.flow.forms import (
    Form,
    Varying,
    flattened,
    form_of,
    rebuilt,
    with_assumed_limits,
    with_own_lengths,
)
from compiler.frontend.tracing import current
from compiler.ir.hlo.flow import placeholder
from compiler.ir.value import Value


class TripsDiffer(Exception):
    """One trip is not like the next, so the body cannot be traced once for both."""


@dataclass
class StateTensor:
    """One tensor of the state: before the loop, as a trip begins, and as it ends."""

    initial: Value
    inside: Value
    following: Value


@dataclass(eq=False)
class Slot:
    """An array or a number that a loop carries, as one or more tensors of its state."""

    form: Form
    # What it is before the loop. Below, `inside` and `last` are what it is as a trip begins and
    # ends.
    first: Leaf | None
    is_array: bool
    # Whether it can share memory with another array only by being that same array.
    is_whole: bool
    # The older arrays and the other slots whose memory it may share as a trip begins.
    sharers: set["Cell | Slot"] = field(default_factory=set)
    inside: Cell | Value | Untyped | None = None
    last: Leaf | None = None
    # The position in the state of its first tensor, and of the one that has its identity.
    position: int = 0
    identity: int | None = None

    @classmethod
    def starting_as(cls, leaf: Leaf) -> "Slot":
        is_whole = leaf.cell is not None and leaf.cell.is_whole
        return cls(
            with_assumed_limits(form_of(leaf.content)), leaf, leaf.cell is not None, is_whole
        )

    @classmethod
    def like(cls, leaf: Leaf) -> "Slot":
        """A slot that has no value until a trip gives it one."""
        slot = cls.starting_as(leaf)
        slot.form, slot.first = with_own_lengths(slot.form), None
        return slot


class StateTensors(list[StateTensor]):
    """The state of one attempt at tracing a loop."""

    def __init__(self, loop: Hashable) -> None:
        self._loop = loop
        # For each length's position, that of the tensor which stands for all the lengths equal to
        # it.
        self._leaders: dict[int, int] = {}

    def add(self, initial: Value) -> int:
        """Adds a tensor that is constant until it is given a `following`. Returns its position."""
        inside = placeholder(initial)
        current().flows[inside] = self._loop
        self.append(StateTensor(initial, inside, inside))
        return len(self) - 1

    def place(self, slot: Slot) -> None:
        slot.position, slot.identity = len(self), None
        for value in flattened(slot.first and slot.first.content, slot.form):
            self.add(value)

    def follow(self, slot: Slot, leaf: Leaf) -> None:
        """Records that the slot holds this leaf at the end of a trip."""
        for at, value in enumerate(flattened(leaf.content, slot.form), slot.position):
            self[at].following = value

    def content(self, slot: Slot, results: Sequence[Value] | None = None) -> Value | Untyped:
        """What the slot is as a trip begins or, given the loop's results, after the last one."""
        state = [x.inside for x in self] if results is None else results
        positions = range(slot.position, len(state))
        return rebuilt(slot.form, (state[self._leaders.get(at, at)] for at in positions))

    def join_lengths(self, slots: Iterable[Slot], labels: dict[Hashable, int]) -> None:
        """Assumes that lengths which start equal stay equal, unless their labels differ."""
        leaders: dict[Hashable, int] = {}
        for key, at in _lengths(slots).items():
            self._leaders[at] = leaders.setdefault((self[at].initial, labels.get(key)), at)

    def split_lengths(self, slots: Iterable[Slot], labels: dict[Hashable, int]) -> bool:
        """Relabels the joined lengths that a trip leaves unequal. Returns whether there are any."""
        numbers: dict[Hashable, int] = {}
        lengths = _lengths(slots)
        for key, at in lengths.items():
            labels[key] = numbers.setdefault((self._leaders[at], self[at].following), len(numbers))
        return len(numbers) > len({self._leaders[at] for at in lengths.values()})


def _lengths(slots: Iterable[Slot]) -> dict[Hashable, int]:
    """The position of each length that is carried, by its slot and its number there."""
    positions: dict[Hashable, int] = {}
    for slot in slots:
        count = sum(isinstance(x, Varying) for x in getattr(slot.form, "shape", ()))
        positions |= {(slot, number): slot.position + 1 + number for number in range(count)}
    return positions
