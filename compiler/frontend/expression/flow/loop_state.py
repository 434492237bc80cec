"""The variables that a loop carries from trip to trip, and those that it leaves behind.

Each attempt at tracing the loop calls `begin`, `enter`, `leave`, `check` and `finish` in turn.
"""

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from compiler.dtypes import BOOLEAN
from compiler.frontend.arrays.cells import Cell, Journal
from compiler.frontend.arrays.untyped import typed
from compiler.frontend.expression.flow.bindings import (
    Leaf,
    MaybeBound,
    Snapshot,
    Unreadable,
    unflattened,
)
from compiler.frontend.expression.flow.branches import Condition, Exit, branch
from compiler.frontend.expression.flow.forms import (
    ArrayForm,
    Form,
    Mismatch,
    form_of,
    holds,
    is_exact,
    joined,
    with_assumed_limits,
    with_own_lengths,
)
from compiler.frontend.expression.flow.loop_memory import LoopMemory
from compiler.frontend.expression.flow.loop_slots import Slot, StateTensors, TripsDiffer
from compiler.frontend.expression.scopes import UNBOUND, Scope
from compiler.frontend.extents import extents_in
from compiler.frontend.tracing import MustUnroll, current, op
from compiler.ir.value import Value


class GuessChanged(Exception):
    """The guess at the state has been improved, so the body must be traced again."""


@dataclass
class _Variable:
    layout: object
    slots: list[Slot]
    # If the variable may be unbound, this slot holds whether it is bound.
    is_bound: Slot | None = None


class LoopState:
    """A guess at a loop's variables, which improves with each attempt at tracing it."""

    def __init__(
        self, scope: Scope, loop: Hashable, memory: LoopMemory, may_promote: bool, may_widen: bool
    ) -> None:
        """Only with `may_promote` can a number change type, and with `may_widen` a size vary."""
        self.scope, self.loop, self.memory = scope, loop, memory
        self.may_promote, self.may_widen = may_promote, may_widen
        self.tensors = StateTensors(loop)
        self._variables: dict[str, _Variable] = {}
        # The names that a trip may read before it binds them, but that have no value at first.
        self._unbound: set[str] = set()
        self._length_labels: dict[Hashable, int] = {}

    def guess(self, carried: Collection[str], updated: Collection[str], written: set[str]) -> None:
        """Makes the first guess from the names that the loop binds, updates and assigns into."""
        for name in sorted({*carried, *updated, *written}):
            value = self.scope.find(name)
            if isinstance(value, Cell) and (name in updated or name not in carried):
                if (name in updated or name in written) and (value.base is None or value.view):
                    self.memory.add_written(value.root)
            elif name in carried and (value is UNBOUND or isinstance(value, Unreadable)):
                self._unbound.add(name)
            elif name in carried:
                layout, leaves = _snapshot(value)
                is_bound = _flag(value.is_bound) if isinstance(value, MaybeBound) else None
                self._variables[name] = _Variable(
                    layout, [*map(Slot.starting_as, leaves)], is_bound
                )
        self.memory.guess(self._slots())

    def written_names(self) -> list[str]:
        scopes = [self.scope.names, *([self.scope.outer.names] if self.scope.outer else [])]
        cells = [(name, x) for names in scopes for name, x in names.items() if isinstance(x, Cell)]
        return [name for name, cell in cells if cell.root in self.memory.written]

    def _slots(self) -> list[Slot]:
        return [slot for variable in self._variables.values() for slot in variable.slots]

    def begin(self, began: int) -> None:
        """Sets the state's first values. Arrays with serial numbers from `began` are the body's."""
        self.memory.began, self.tensors = began, StateTensors(self.loop)
        flags = [x.is_bound for x in self._variables.values() if x.is_bound]
        for slot in (*self._slots(), *flags, *self.memory.written.values()):
            self.tensors.place(slot)
            if slot.is_array:
                slot.identity = self.tensors.add(Cell.identity_of(slot.first and slot.first.cell))
        self.tensors.join_lengths(self._slots(), self._length_labels)

    def enter(self) -> None:
        """At the start of the body, binds the variables and the arrays to the state."""
        self.memory.update(self.tensors)
        for slot in self._slots():
            slot.inside = self.tensors.content(slot)
            if slot.identity is not None:
                slot.inside = cell = Cell(slot.inside)
                cell.identity, cell.is_whole = self.tensors[slot.identity].inside, slot.is_whole
        self.memory.link(self._slots())
        for name, variable in self._variables.items():
            value = unflattened(variable.layout, (slot.inside for slot in variable.slots))
            self.scope.names[name] = _maybe(name, value, self._is_bound(variable))

    def _is_bound(self, variable: _Variable, results: Sequence[Value] | None = None) -> Condition:
        flag = variable.is_bound and self.tensors.content(variable.is_bound, results)
        return flag if isinstance(flag, Value) else True

    def leave(self, read_later: Collection[str], ended: Exit) -> None:
        """At the end of the body, records the state's next values and what the last trip leaves."""
        self._is_wrong, tensors = False, self.tensors
        for name in [*self._variables, *sorted(self._unbound)]:
            self._carry(name, self.scope.find(name))
        for cell, slot in self.memory.written.items():
            if cell.content is not None:
                self._follow(slot, Leaf(cell.get()), "an array that it writes to")
        self._is_wrong = self._is_wrong or tensors.split_lengths(self._slots(), self._length_labels)
        if self._is_wrong:
            return
        names = sorted({*read_later} - {*self._variables})
        self._finals = {name: self._final(self.scope.find(name)) for name in names}
        flags = [UNBOUND if x is False else x for x in (ended.broke, ended.returned)]
        self._ending = [*map(self._final, (*flags, ended.value))]
        self._token = None
        if (token := current().token) is not None:
            self._token = tensors.add(typed(True, BOOLEAN))
            tensors[-1].following = op("LogicalAnd", tensors[-1].inside, token)

    def _carry(self, name: str, value: object) -> None:
        variable = self._variables.get(name)
        if value is UNBOUND or isinstance(value, Unreadable):
            if variable is None:
                return
            raise getattr(value, "error", TripsDiffer(f"{name} has no value after a trip"))
        is_bound = value.is_bound if isinstance(value, MaybeBound) else True
        layout, leaves = _snapshot(value)
        if variable is None:
            if not self.may_promote and is_bound is True:
                raise TripsDiffer(f"{name} has no value before it")
            self._variables[name] = _Variable(layout, [*map(Slot.like, leaves)], _flag(False))
            self._unbound.remove(name)
            self._is_wrong = True
            return
        if layout != variable.layout:
            raise TripsDiffer(f"{name} is a different kind of thing from trip to trip")
        for slot, leaf in zip(variable.slots, leaves, strict=True):
            self._follow(slot, leaf, name)
        if variable.is_bound:
            self._follow(variable.is_bound, Leaf(typed(is_bound, BOOLEAN)), name)
        elif is_bound is not True:
            variable.is_bound, self._is_wrong = _flag(True), True

    def _follow(self, slot: Slot, leaf: Leaf, name: str) -> None:
        slot.last, form = leaf, form_of(leaf.content)
        if (both := self._common_form(slot, form)) is None:
            raise TripsDiffer(f"{name} must keep its type, but is {slot.form} and then {form}")
        if slot.is_array != (leaf.cell is not None) and not _has_axes(both):
            if not self.may_promote:
                raise TripsDiffer(f"{name} is an array in one trip and a number in the next")
            self._is_wrong |= slot.is_array
            slot.is_array = False
        if not holds(slot.form, form):
            slot.form, self._is_wrong = with_assumed_limits(both), True
            return
        self.tensors.follow(slot, leaf)
        if slot.identity is not None:
            self.tensors[slot.identity].following = self.memory.lasting_identity(leaf.cell)
            if slot.is_whole and not (leaf.cell and leaf.cell.is_whole):
                slot.is_whole, self._is_wrong = False, True

    def _common_form(self, slot: Slot, form: Form) -> Form | None:
        """The form that holds the slot before and after a trip, if it may have that."""
        try:
            both = joined(slot.form, form)
        except Mismatch:
            return None
        may_change = self.may_promote
        if _has_axes(both):
            may_change = self.may_widen or bool(extents_in(getattr(form, "shape", ())))
        first = form_of(slot.first.content) if slot.first else form
        return both if may_change or (is_exact(both, form) and is_exact(both, first)) else None

    def _final(self, value: object) -> _Variable | Unreadable | None:
        """Adds state for a value that is read only after the loop, as its last binding left it."""
        if value is UNBOUND:
            return None
        if isinstance(value, Unreadable):
            return value
        try:
            layout, leaves = _snapshot(value)
        except MustUnroll as stop:
            return Unreadable(stop.flow, stop.reason)
        variable, tensors, first = _Variable(layout, []), self.tensors, len(self.tensors)
        for leaf in leaves:
            variable.slots.append(slot := Slot.like(leaf))
            slot.form, slot.last = with_own_lengths(form_of(leaf.content)), leaf
            tensors.place(slot)
            tensors.follow(slot, leaf)
        if isinstance(value, MaybeBound):
            own = tensors[first:]
            kept = current().builder.branch(
                value.is_bound, lambda: [x.following for x in own], lambda: [x.inside for x in own]
            )
            for tensor, x in zip(own, kept, strict=True):
                tensor.following = x
            variable.is_bound = _flag(False)
            tensors.place(variable.is_bound)
            tensors[-1].following = op("LogicalOr", tensors[-1].inside, value.is_bound)
        return variable

    def check(self, changes: Journal) -> None:
        """Raises `GuessChanged` if the traced body, which made these changes, refutes the guess."""
        if self.memory.learn(changes, self._slots()) or self._is_wrong:
            raise GuessChanged

    def finish(self, results: Sequence[Value], going: Condition) -> Exit:
        """Binds what the loop has changed. `going` says whether it has made any trip."""
        finals = [x for x in (*self._finals.values(), *self._ending) if isinstance(x, _Variable)]
        later = [slot for variable in finals for slot in variable.slots]
        self.memory.update(self.tensors, results)
        made = self.memory.arrays(self._slots(), later, self.tensors, results, going is True)

        def value_of(variable: _Variable | Unreadable | None) -> object:
            if not isinstance(variable, _Variable):
                return UNBOUND if variable is None else variable
            leaves = (made.get(x) or self.tensors.content(x, results) for x in variable.slots)
            return unflattened(variable.layout, leaves)

        for name, variable in self._variables.items():
            is_bound = self._is_bound(variable, results)
            self.scope.names[name] = _maybe(name, value_of(variable), is_bound)
        for name, final in self._finals.items():
            if final is not None:
                is_bound = isinstance(final, Unreadable) or self._is_bound(final, results)
                bind = functools.partial(self._bind, name, value_of(final))
                condition = going if is_bound is True else is_bound
                branch(self.scope, self.loop, condition, bind, Exit, [name], prefers_then=True)
        if self._token is not None:
            current().add_token(results[self._token])
        *flags, value = map(value_of, self._ending)
        if isinstance(value, Unreadable):
            raise value.error
        broke, returned = (isinstance(x, Value | bool) and x for x in flags)
        return Exit(broke, broke, returned, value)

    def _bind(self, name: str, value: object) -> Exit:
        self.scope.names[name] = value
        return Exit()


def _snapshot(value: object) -> Snapshot:
    return Snapshot.of(value.value if isinstance(value, MaybeBound) else value)


def _flag(first: Condition) -> Slot:
    return Slot.starting_as(Leaf(typed(first, BOOLEAN)))


def _has_axes(form: Form) -> bool:
    return isinstance(form, ArrayForm) and bool(form.shape)


def _maybe(name: str, value: object, is_bound: Condition) -> object:
    if isinstance(is_bound, bool):
        return value
    return MaybeBound(value, is_bound, f"{name} has no value on the path that was taken")
