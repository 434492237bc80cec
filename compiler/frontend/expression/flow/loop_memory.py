"""The older arrays that a loop writes to, and the memory that its variables may share."""

from collections.abc import Collection, Hashable, Sequence

from compiler.frontend.arrays.cells import Cell, Deferred, Journal
from compiler.frontend.arrays.conversion import as_tensor
from compiler.frontend.arrays.lists import Witness
from compiler.frontend.expression.flow.bindings import Leaf
from compiler.frontend.expression.flow.loop_slots import Parts, Piece, Unsteady
from compiler.frontend.tracing import MustUnroll, current, op
from compiler.ir.value import Value


class LoopMemory:
    def __init__(self, loop: Hashable, carries_sharers: bool) -> None:
        """With `carries_sharers`, an older array that a variable may be is kept up to date.

        That costs a select in each trip. Without it, such an array cannot be read after a write.
        """
        self.carries_sharers = carries_sharers
        # The arrays that the body makes have serial numbers from this on.
        self.began = 0
        self.written: dict[Cell, Piece] = {}
        # The older arrays that a trip may change in a way that is not tracked.
        self._lost: set[Cell] = set()
        # Those that a trip changes if they are the same array as an older one that it writes to.
        self._deferred: dict[Cell, Cell] = {}
        self._loss = MustUnroll(loop, "it writes to an array that two names may share", True)

    def add_written(self, cell: Cell) -> None:
        if cell not in self.written and cell.refusal is None and cell.content is not None:
            self.written[cell] = Piece.starting_as(Leaf(cell.get()))

    def guess(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if first := piece.first:
                others = [x for x in pieces if x.first and first.shares(x.first)]
                piece.sharers = {*first.memory, *others}

    def update(self, parts: Parts, results: Sequence[Value] | None = None) -> None:
        """Make the older arrays what they are as a trip begins, or after the loop."""
        for cell, piece in self.written.items():
            cell.replace(parts.content(piece, results))
        for cell in self._lost:
            cell.lose(self._loss)
        for cell, writer in self._deferred.items():
            if cell not in self.written:
                cell.defer_to(writer)

    def link(self, pieces: Sequence[Piece]) -> None:
        """As a trip begins."""
        for piece in pieces:
            for other in piece.sharers:
                sharer = other.inside if isinstance(other, Piece) else other
                if isinstance(piece.inside, Cell) and isinstance(sharer, Cell):
                    piece.inside.may_share(sharer, self._loss)

    def lasting_identity(self, cell: Cell | None) -> Value:
        """An array that a trip has made is not the one that the next trip makes in its place."""
        identity, numbers = Cell.identity_of(cell), current().identities.items()
        for number in [x for own, x in numbers if getattr(own, "serial", -1) >= self.began]:
            identity = op("SelectV2", op("Equal", identity, number), -1, identity)
        return identity

    def learn(self, changes: Journal, pieces: Sequence[Piece]) -> bool:
        """From what a trip has changed, which has been undone. True if the guess was wrong."""
        before = len(self.written), len(self._lost), len(self._deferred)
        for cell, (content, base, _) in changes.items():
            if cell.serial >= self.began or base is not None or content is cell.content:
                continue
            # A trip may write to an array before it appends it, and so to the last trip's item.
            self._lost |= {x for x in cell.sharers if type(x) is Witness and x.serial < self.began}
            if content is None:
                self._lost.add(cell)
            elif cell in self.written or cell.holds(content):
                continue
            elif not isinstance(content, Deferred):
                self._add_found(cell)
            elif content.writer.serial < self.began and cell.holds(content.own):
                self._deferred[cell] = content.writer
            elif self.carries_sharers:
                self._add_found(cell)
            else:
                self._lost.add(cell)
        is_wrong = before != (len(self.written), len(self._lost), len(self._deferred))
        # What a piece shares as one trip begins, another may share as the next one ends.
        for piece in pieces:
            sharers = self._sharers_after(piece, pieces)
            is_wrong |= not sharers <= piece.sharers
            piece.sharers |= sharers
        return is_wrong

    def _add_found(self, cell: Cell) -> None:
        self.add_written(cell)
        if cell.base or cell not in self.written:
            raise Unsteady("it writes to an array that may share its memory, as after reshape")

    def _sharers_after(self, piece: Piece, pieces: Sequence[Piece]) -> set[Cell | Piece]:
        if not (last := piece.last):
            return set()
        older = [x for x in last.memory if x.serial < self.began]
        return {*older, *(x for x in pieces if x.last and last.shares(x.last))}

    def arrays(
        self,
        carried: Sequence[Piece],
        later: Collection[Piece],
        parts: Parts,
        results: Sequence[Value],
        surely_runs: bool,
    ) -> dict[Piece, Cell]:
        """The arrays after the loop, which share memory as they may have at the end of any trip.

        The `later` pieces have a value only if a trip has been made.
        """
        pieces = [*carried, *later]
        made: dict[Piece, Cell] = {}
        by_cell: dict[Cell, Cell] = {}
        for piece in pieces:
            if not (piece.is_array and piece.last):
                continue
            sure = piece.last.cell if surely_runs or piece in later else None
            if sure and (sure.serial < self.began or sure in by_cell):
                made[piece] = by_cell.get(sure, sure)
                continue
            made[piece] = cell = Cell(parts.content(piece, results))
            cell.identity = None if piece.identity is None else results[piece.identity]
            cell.is_whole = piece.is_whole and piece.identity is not None
            if sure:
                by_cell[sure] = cell
        for piece, cell in made.items():
            sharers = self._sharers_after(piece, pieces)
            for other in sharers if surely_runs else sharers | piece.sharers:
                found = made.get(other) if isinstance(other, Piece) else other
                if found and max(cell.serial, found.serial) >= self.began:
                    cell.root.may_share(found.root, self._loss)
        for cell in made.values():
            cell.is_whole |= cell.serial >= self.began and not cell.sharers
        self._restore_exchanged(_exchanged([x for x in carried if x in made]), made, results)
        return made

    def _restore_exchanged(
        self, firsts: dict[Piece, Cell], made: dict[Piece, Cell], results: Sequence[Value]
    ) -> None:
        """After `a, b = b, a`, the arrays that `a` and `b` began as have what was written."""
        for piece, first in firsts.items():
            if first in self._lost:
                found, *others = [x for x in firsts if x.form == piece.form]
                content = as_tensor(made[found].get())
                for other in others:
                    is_it = op("Equal", results[other.identity or 0], Cell.identity_of(first))
                    content = op("SelectV2", is_it, as_tensor(made[other].get()), content)
                first.replace(content)
            made[piece].candidates = frozenset().union(*(x.candidates for x in firsts.values()))


def _exchanged(pieces: Sequence[Piece]) -> dict[Piece, Cell]:
    """The pieces that only pass whole arrays among themselves, each with its first array."""
    ends: dict[Piece, tuple[Cell, Cell]] = {}
    for piece in pieces:
        first, last = (leaf and leaf.cell for leaf in (piece.first, piece.last))
        is_apart = not any(isinstance(x, Piece) and x is not piece for x in piece.sharers)
        if first and last and first.base is last.base is None and is_apart:
            ends[piece] = first, last
    while others := [x for x in ends if not ends[x][1].candidates <= {y.inside for y in ends}]:
        del ends[others[0]]
    return {piece: first for piece, (first, _) in ends.items()}
