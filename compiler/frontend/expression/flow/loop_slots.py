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
    steady,
    with_own_lengths,
)
from compiler.frontend.tracing import current
from compiler.ir.hlo.flow import placeholder
from compiler.ir.value import Value


class Unsteady(Exception):
    """One trip is not like the next."""


@dataclass
class Part:
    """One tensor of the state: before the loop, as a trip begins, and as it ends."""

    initial: Value
    inside: Value
    following: Value


@dataclass(eq=False)
class Piece:
    """An array or a number that is carried, with what it is before, in and after a trip."""

    form: Form
    first: Leaf | None
    is_array: bool
    # Whether it shares memory only by being the very same array as another.
    is_whole: bool
    # The older arrays and the other pieces whose memory it may share as a trip begins.
    sharers: set["Cell | Piece"] = field(default_factory=set)
    inside: Cell | Value | Untyped | None = None
    last: Leaf | None = None
    # Where its parts begin, and where the part is that says which array it is.
    position: int = 0
    identity: int | None = None

    @classmethod
    def starting_as(cls, leaf: Leaf) -> "Piece":
        is_whole = leaf.cell is not None and leaf.cell.is_whole
        return cls(steady(form_of(leaf.content)), leaf, leaf.cell is not None, is_whole)

    @classmethod
    def like(cls, leaf: Leaf) -> "Piece":
        """One that has no value until a trip gives it one."""
        piece = cls.starting_as(leaf)
        piece.form, piece.first = with_own_lengths(piece.form), None
        return piece


class Parts(list[Part]):
    """The state of one attempt at tracing a loop."""

    def __init__(self, loop: Hashable) -> None:
        self._loop = loop
        # For each length, the position of the part that stands for it and for its equals.
        self._leaders: dict[int, int] = {}

    def add(self, initial: Value) -> int:
        """A part that stays as it is, until it is given a `following`. Gives its position."""
        inside = placeholder(initial)
        current().flows[inside] = self._loop
        self.append(Part(initial, inside, inside))
        return len(self) - 1

    def place(self, piece: Piece) -> None:
        piece.position, piece.identity = len(self), None
        for value in flattened(piece.first and piece.first.content, piece.form):
            self.add(value)

    def follow(self, piece: Piece, leaf: Leaf) -> None:
        """At the end of a trip the piece is this."""
        for at, value in enumerate(flattened(leaf.content, piece.form), piece.position):
            self[at].following = value

    def content(self, piece: Piece, results: Sequence[Value] | None = None) -> Value | Untyped:
        """What the piece is as a trip begins or, given the loop's results, after the last one."""
        state = [x.inside for x in self] if results is None else results
        positions = range(piece.position, len(state))
        return rebuilt(piece.form, (state[self._leaders.get(at, at)] for at in positions))

    def join_lengths(self, pieces: Iterable[Piece], labels: dict[Hashable, int]) -> None:
        """Lengths that start equal are taken to stay so, unless their labels differ."""
        leaders: dict[Hashable, int] = {}
        for key, at in _lengths(pieces).items():
            self._leaders[at] = leaders.setdefault((self[at].initial, labels.get(key)), at)

    def part_lengths(self, pieces: Iterable[Piece], labels: dict[Hashable, int]) -> bool:
        """Relabel the joined lengths that a trip leaves unequal. True if there are any."""
        numbers: dict[Hashable, int] = {}
        lengths = _lengths(pieces)
        for key, at in lengths.items():
            labels[key] = numbers.setdefault((self._leaders[at], self[at].following), len(numbers))
        return len(numbers) > len({self._leaders[at] for at in lengths.values()})


def _lengths(pieces: Iterable[Piece]) -> dict[Hashable, int]:
    """The position of each length that is carried, by its piece and its number there."""
    positions: dict[Hashable, int] = {}
    for piece in pieces:
        count = sum(isinstance(x, Varying) for x in getattr(piece.form, "shape", ()))
        positions |= {(piece, number): piece.position + 1 + number for number in range(count)}
    return positions
