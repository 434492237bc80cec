"""The variables that a loop carries from trip to trip, and those that it leaves behind.

Each attempt at tracing the loop calls `begin`, `enter`, `leave`, `check` and `finish` in turn.
"""

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from compiler.dtypes import BOOLEAN
from compiler.frontend.arrays.cells import Cell, Journal
from compiler.frontend.arrays.untyped import typed
from compiler.frontend.expression.flow.bindings import Leaf, Maybe, Snapshot, Unreadable, nested
from compiler.frontend.expression.flow.branches import Exit, Flag, branch
from compiler.frontend.expression.flow.forms import (
    ArrayForm,
    Form,
    Mismatch,
    form_of,
    holds,
    is_exact,
    joined,
    steady,
    with_own_lengths,
)
from compiler.frontend.expression.flow.loop_memory import LoopMemory
from compiler.frontend.expression.flow.loop_slots import Parts, Piece, Unsteady
from compiler.frontend.expression.scopes import UNBOUND, Scope
from compiler.frontend.extents import extents_in
from compiler.frontend.tracing import MustUnroll, current, op
from compiler.ir.value import Value


class Again(Exception):
    """The guess at the state has been improved, so the body must be traced again."""


@dataclass
class _Variable:
    layout: object
    pieces: list[Piece]
    # For one that may have no value: a piece that says whether it has.
    is_bound: Piece | None = None


class LoopState:
    def __init__(
        self, scope: Scope, loop: Hashable, memory: LoopMemory, may_promote: bool, may_widen: bool
    ) -> None:
        """Unless it `may_promote` numbers and `may_widen` sizes, such a change is unsteady."""
        self.scope, self.loop, self.memory = scope, loop, memory
        self.may_promote, self.may_widen = may_promote, may_widen
        self.parts = Parts(loop)
        self._variables: dict[str, _Variable] = {}
        # The names that a trip may read before it binds them, but that have no value at first.
        self._unbound: set[str] = set()
        self._length_labels: dict[Hashable, int] = {}

    def guess(self, carried: Collection[str], updated: Collection[str], written: set[str]) -> None:
        for name in sorted({*carried, *updated, *written}):
            value = self.scope.find(name)
            if isinstance(value, Cell) and (name in updated or name not in carried):
                if (name in updated or name in written) and (value.base is None or value.view):
                    self.memory.add_written(value.root)
            elif name in carried and (value is UNBOUND or isinstance(value, Unreadable)):
                self._unbound.add(name)
            elif name in carried:
                layout, leaves = _snapshot(value)
                is_bound = _flag(value.is_bound) if isinstance(value, Maybe) else None
                self._variables[name] = _Variable(
                    layout, [*map(Piece.starting_as, leaves)], is_bound
                )
        self.memory.guess(self._pieces())

    def written_names(self) -> list[str]:
        scopes = [self.scope.names, *([self.scope.outer.names] if self.scope.outer else [])]
        cells = [(name, x) for names in scopes for name, x in names.items() if isinstance(x, Cell)]
        return [name for name, cell in cells if cell.root in self.memory.written]

    def _pieces(self) -> list[Piece]:
        return [piece for variable in self._variables.values() for piece in variable.pieces]

    def begin(self, began: int) -> None:
        """Outside the body: the state's first values. Arrays from `began` on are the body's own."""
        self.memory.began, self.parts = began, Parts(self.loop)
        flags = [x.is_bound for x in self._variables.values() if x.is_bound]
        for piece in (*self._pieces(), *flags, *self.memory.written.values()):
            self.parts.place(piece)
            if piece.is_array:
                piece.identity = self.parts.add(Cell.identity_of(piece.first and piece.first.cell))
        self.parts.join_lengths(self._pieces(), self._length_labels)

    def enter(self) -> None:
        """At the start of the body: the variables and the arrays are those of any trip."""
        self.memory.update(self.parts)
        for piece in self._pieces():
            piece.inside = self.parts.content(piece)
            if piece.identity is not None:
                piece.inside = cell = Cell(piece.inside)
                cell.identity, cell.is_whole = self.parts[piece.identity].inside, piece.is_whole
        self.memory.link(self._pieces())
        for name, variable in self._variables.items():
            value = nested(variable.layout, (piece.inside for piece in variable.pieces))
            self.scope.names[name] = _maybe(name, value, self._is_bound(variable))

    def _is_bound(self, variable: _Variable, results: Sequence[Value] | None = None) -> Flag:
        flag = variable.is_bound and self.parts.content(variable.is_bound, results)
        return flag if isinstance(flag, Value) else True

    def leave(self, read_later: Collection[str], ended: Exit) -> None:
        """At the end of the body: the state's next values, and what the last trip leaves."""
        self._is_wrong, parts = False, self.parts
        for name in [*self._variables, *sorted(self._unbound)]:
            self._carry(name, self.scope.find(name))
        for cell, piece in self.memory.written.items():
            if cell.content is not None:
                self._follow(piece, Leaf(cell.get()), "an array that it writes to")
        self._is_wrong = self._is_wrong or parts.part_lengths(self._pieces(), self._length_labels)
        if self._is_wrong:
            return
        names = sorted({*read_later} - {*self._variables})
        self._finals = {name: self._final(self.scope.find(name)) for name in names}
        flags = [UNBOUND if x is False else x for x in (ended.broke, ended.returned)]
        self._ending = [*map(self._final, (*flags, ended.value))]
        self._token = None
        if (token := current().token) is not None:
            self._token = parts.add(typed(True, BOOLEAN))
            parts[-1].following = op("LogicalAnd", parts[-1].inside, token)

    def _carry(self, name: str, value: object) -> None:
        variable = self._variables.get(name)
        if value is UNBOUND or isinstance(value, Unreadable):
            if variable is None:
                return
            raise getattr(value, "error", Unsteady(f"{name} has no value after a trip"))
        is_bound = value.is_bound if isinstance(value, Maybe) else True
        layout, leaves = _snapshot(value)
        if variable is None:
            if not self.may_promote and is_bound is True:
                raise Unsteady(f"{name} has no value before it")
            self._variables[name] = _Variable(layout, [*map(Piece.like, leaves)], _flag(False))
            self._unbound.remove(name)
            self._is_wrong = True
            return
        if layout != variable.layout:
            raise Unsteady(f"{name} is a different kind of thing from trip to trip")
        for piece, leaf in zip(variable.pieces, leaves, strict=True):
            self._follow(piece, leaf, name)
        if variable.is_bound:
            self._follow(variable.is_bound, Leaf(typed(is_bound, BOOLEAN)), name)
        elif is_bound is not True:
            variable.is_bound, self._is_wrong = _flag(True), True

    def _follow(self, piece: Piece, leaf: Leaf, name: str) -> None:
        piece.last, form = leaf, form_of(leaf.content)
        if (both := self._common_form(piece, form)) is None:
            raise Unsteady(f"{name} must keep its type, but is {piece.form} and then {form}")
        if piece.is_array != (leaf.cell is not None) and not _has_axes(both):
            if not self.may_promote:
                raise Unsteady(f"{name} is an array in one trip and a number in the next")
            self._is_wrong |= piece.is_array
            piece.is_array = False
        if not holds(piece.form, form):
            piece.form, self._is_wrong = steady(both), True
            return
        self.parts.follow(piece, leaf)
        if piece.identity is not None:
            self.parts[piece.identity].following = self.memory.lasting_identity(leaf.cell)
            if piece.is_whole and not (leaf.cell and leaf.cell.is_whole):
                piece.is_whole, self._is_wrong = False, True

    def _common_form(self, piece: Piece, form: Form) -> Form | None:
        """The form that holds the piece before and after a trip, if it may have that."""
        try:
            both = joined(piece.form, form)
        except Mismatch:
            return None
        may_change = self.may_promote
        if _has_axes(both):
            may_change = self.may_widen or bool(extents_in(getattr(form, "shape", ())))
        first = form_of(piece.first.content) if piece.first else form
        return both if may_change or (is_exact(both, form) and is_exact(both, first)) else None

    def _final(self, value: object) -> _Variable | Unreadable | None:
        """State for what only the last trip gives, or the last one to give it."""
        if value is UNBOUND:
            return None
        if isinstance(value, Unreadable):
            return value
        try:
            layout, leaves = _snapshot(value)
        except MustUnroll as stop:
            return Unreadable(stop.flow, stop.reason)
        variable, parts, first = _Variable(layout, []), self.parts, len(self.parts)
        for leaf in leaves:
            variable.pieces.append(piece := Piece.like(leaf))
            piece.form, piece.last = with_own_lengths(form_of(leaf.content)), leaf
            parts.place(piece)
            parts.follow(piece, leaf)
        if isinstance(value, Maybe):
            own = parts[first:]
            kept = current().builder.branch(
                value.is_bound, lambda: [x.following for x in own], lambda: [x.inside for x in own]
            )
            for part, x in zip(own, kept, strict=True):
                part.following = x
            variable.is_bound = _flag(False)
            parts.place(variable.is_bound)
            parts[-1].following = op("LogicalOr", parts[-1].inside, value.is_bound)
        return variable

    def check(self, changes: Journal) -> None:
        """After the body, whose changes to arrays are undone. Raises if the guess was wrong."""
        if self.memory.learn(changes, self._pieces()) or self._is_wrong:
            raise Again

    def finish(self, results: Sequence[Value], going: Flag) -> Exit:
        """Bind what the loop has changed. `going` says whether it has made any trip."""
        finals = [x for x in (*self._finals.values(), *self._ending) if isinstance(x, _Variable)]
        later = [piece for variable in finals for piece in variable.pieces]
        self.memory.update(self.parts, results)
        made = self.memory.arrays(self._pieces(), later, self.parts, results, going is True)

        def value_of(variable: _Variable | Unreadable | None) -> object:
            if not isinstance(variable, _Variable):
                return UNBOUND if variable is None else variable
            leaves = (made.get(x) or self.parts.content(x, results) for x in variable.pieces)
            return nested(variable.layout, leaves)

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
    return Snapshot.of(value.value if isinstance(value, Maybe) else value)


def _flag(first: Flag) -> Piece:
    return Piece.starting_as(Leaf(typed(first, BOOLEAN)))


def _has_axes(form: Form) -> bool:
    return isinstance(form, ArrayForm) and bool(form.shape)


def _maybe(name: str, value: object, is_bound: Flag) -> object:
    if isinstance(is_bound, bool):
        return value
    return Maybe(value, is_bound, f"{name} has no value on the path that was taken")
