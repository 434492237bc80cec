"""The arrays from before a loop that it writes to, and the memory that its variables may share."""

from collections.abc import Collection, Hashable, Sequence

from compiler.frontend.arrays.cells import Cell, Deferred, Journal
from compiler.frontend.arrays.conversion import as_tensor
from compiler.frontend.arrays.lists import WriteSentinel
from compiler.frontend.expression.flow.bindings import Leaf
from compiler.frontend.expression.flow.loop_slots import Slot, StateTensors, TripsDiffer
from compiler.frontend.tracing import MustUnroll, current, op
from compiler.ir.value import Value


class LoopMemory:
    """A guess at what a loop does to memory, which improves with each attempt at tracing it."""

    def __init__(self, loop: Hashable, carries_sharers: bool) -> None:
        """With `carries_sharers`, an older array that a variable may be is kept up to date.

        That costs a select in each trip. Without it, such an array cannot be read after a write.
        """
        self.carries_sharers = carries_sharers
        # The arrays that the body makes have serial numbers from this on.
        self.began = 0
        self.written: dict[Cell, Slot] = {}
        # The older arrays that a trip may change in a way that is not tracked.
        self._invalidated: set[Cell] = set()
        # The older arrays that change only if they are the same array as one that a trip writes to.
        # Each maps to that one.
        self._deferred: dict[Cell, Cell] = {}
        self._read_error = MustUnroll(loop, "it writes to an array that two names may share", True)

    def add_written(self, cell: Cell) -> None:
        if cell not in self.written and cell.write_error is None and cell.content is not None:
            self.written[cell] = Slot.starting_as(Leaf(cell.get()))

    def guess(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if first := slot.first:
                others = [x for x in slots if x.first and first.shares(x.first)]
                slot.sharers = {*first.memory, *others}

    def update(self, tensors: StateTensors, results: Sequence[Value] | None = None) -> None:
        """Sets the older arrays to their contents as a trip begins, or to the loop's `results`."""
        for cell, slot in self.written.items():
            cell.replace(tensors.content(slot, results))
        for cell in self._invalidated:
            cell.invalidate(self._read_error)
        for cell, writer in self._deferred.items():
            if cell not in self.written:
                cell.defer_to(writer)

    def link(self, slots: Sequence[Slot]) -> None:
        """Marks the memory that the slots' arrays may share as a trip begins."""
        for slot in slots:
            for other in slot.sharers:
                sharer = other.inside if isinstance(other, Slot) else other
                if isinstance(slot.inside, Cell) and isinstance(sharer, Cell):
                    slot.inside.may_share(sharer, self._read_error)

    def lasting_identity(self, cell: Cell | None) -> Value:
        """The identity that the next trip sees for an array.

        It is -1 for one that this trip has made, as the next trip makes another with that number.
        """
        identity, numbers = Cell.identity_of(cell), current().identities.items()
        for number in [x for own, x in numbers if getattr(own, "serial", -1) >= self.began]:
            identity = op("SelectV2", op("Equal", identity, number), -1, identity)
        return identity

    def learn(self, changes: Journal, slots: Sequence[Slot]) -> bool:
        """Improves the guess from the changes of one trip. Returns whether it was wrong."""
        before = len(self.written), len(self._invalidated), len(self._deferred)
        for cell, (content, base, _) in changes.items():
            if cell.serial >= self.began or base is not None or content is cell.content:
                continue
            # A trip may write to an array before it appends it, and so to the last trip's item.
            self._invalidated |= {
                x for x in cell.sharers if type(x) is WriteSentinel and x.serial < self.began
            }
            if content is None:
                self._invalidated.add(cell)
            elif cell in self.written or cell.holds(content):
                continue
            elif not isinstance(content, Deferred):
                self._add_found(cell)
            elif content.writer.serial < self.began and cell.holds(content.own):
                self._deferred[cell] = content.writer
            elif self.carries_sharers:
                self._add_found(cell)
            else:
                self._invalidated.add(cell)
        is_wrong = before != (len(self.written), len(self._invalidated), len(self._deferred))
        # What a slot shares as one trip begins, another may share as the next one ends.
        for slot in slots:
            sharers = self._sharers_after(slot, slots)
            is_wrong |= not sharers <= slot.sharers
            slot.sharers |= sharers
        return is_wrong

    def _add_found(self, cell: Cell) -> None:
        self.add_written(cell)
        if cell.base or cell not in self.written:
            raise TripsDiffer("it writes to an array that may share its memory, as after reshape")

    def _sharers_after(self, slot: Slot, slots: Sequence[Slot]) -> set[Cell | Slot]:
        if not (last := slot.last):
            return set()
        older = [x for x in last.memory if x.serial < self.began]
        return {*older, *(x for x in slots if x.last and last.shares(x.last))}

    def arrays(
        self,
        carried: Sequence[Slot],
        later: Collection[Slot],
        tensors: StateTensors,
        results: Sequence[Value],
        surely_runs: bool,
    ) -> dict[Slot, Cell]:
        """The arrays after the loop, which share memory as they may have at the end of any trip.

        The `later` slots have a value only if a trip has been made.
        """
        slots = [*carried, *later]
        made: dict[Slot, Cell] = {}
        by_cell: dict[Cell, Cell] = {}
        for slot in slots:
            if not (slot.is_array and slot.last):
                continue
            sure = slot.last.cell if surely_runs or slot in later else None
            if sure and (sure.serial < self.began or sure in by_cell):
                made[slot] = by_cell.get(sure, sure)
                continue
            made[slot] = cell = Cell(tensors.content(slot, results))
            cell.identity = None if slot.identity is None else results[slot.identity]
            cell.is_whole = slot.is_whole and slot.identity is not None
            if sure:
                by_cell[sure] = cell
        for slot, cell in made.items():
            sharers = self._sharers_after(slot, slots)
            for other in sharers if surely_runs else sharers | slot.sharers:
                found = made.get(other) if isinstance(other, Slot) else other
                if found and max(cell.serial, found.serial) >= self.began:
                    cell.root.may_share(found.root, self._read_error)
        for cell in made.values():
            cell.is_whole |= cell.serial >= self.began and not cell.sharers
        self._restore_exchanged(_exchanged([x for x in carried if x in made]), made, results)
        return made

    def _restore_exchanged(
        self, firsts: dict[Slot, Cell], made: dict[Slot, Cell], results: Sequence[Value]
    ) -> None:
        """Gives the original arrays their final contents after a loop that does `a, b = b, a`."""
        for slot, first in firsts.items():
            if first in self._invalidated:
                found, *others = [x for x in firsts if x.form == slot.form]
                content = as_tensor(made[found].get())
                for other in others:
                    is_it = op("Equal", results[other.identity or 0], Cell.identity_of(first))
                    content = op("SelectV2", is_it, as_tensor(made[other].get()), content)
                first.replace(content)
            made[slot].candidates = frozenset().union(*(x.candidates for x in firsts.values()))


def _exchanged(slots: Sequence[Slot]) -> dict[Slot, Cell]:
    """The slots that only pass whole arrays among themselves, each with its first array."""
    ends: dict[Slot, tuple[Cell, Cell]] = {}
    for slot in slots:
        first, last = (leaf and leaf.cell for leaf in (slot.first, slot.last))
        is_apart = not any(isinstance(x, Slot) and x is not slot for x in slot.sharers)
        if first and last and first.base is last.base is None and is_apart:
            ends[slot] = first, last
    while others := [x for x in ends if not ends[x][1].candidates <= {y.inside for y in ends}]:
        del ends[others[0]]
    return {slot: first for slot, (first, _) in ends.items()}
