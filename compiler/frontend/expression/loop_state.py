"""What a loop carries from trip to trip, and the variables and arrays that it leaves behind."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

from compiler.dtypes import BOOLEAN
from compiler.frontend.arrays.cells import Cell, Deferred, Journal
from compiler.frontend.arrays.conversion import as_tensor
from compiler.frontend.arrays.tracing import MustUnroll, current, op
from compiler.frontend.arrays.untyped import Untyped, typed
from compiler.frontend.expression.bindings import Leaf, Maybe, Snapshot, Unreadable, nested
from compiler.frontend.expression.branches import Exit, Flag, branch
from compiler.frontend.expression.forms import (
    ArrayForm,
    Form,
    Mismatch,
    Varying,
    flattened,
    form_of,
    holds,
    is_exact,
    joined,
    rebuilt,
    steady,
    with_own_lengths,
)
from compiler.frontend.expression.scopes import UNBOUND, Scope
from compiler.frontend.extents import Extent
from compiler.ir.flow import placeholder
from compiler.ir.value import Value

_FLAG = ArrayForm(BOOLEAN, ())


class Unsteady(Exception):
    """One trip is not like the next."""


class Again(Exception):
    """The guess at the state has been improved, so the body must be traced again."""


@dataclass(eq=False)
class _Piece:
    """An array or a number that is carried, with what it is before, in and after a trip."""

    form: Form
    first: Leaf | None
    is_array: bool
    # The older arrays and the other pieces whose memory it may share as a trip begins.
    sharers: set["Cell | _Piece"]
    inside: Cell | Value | Untyped | None = None
    last: Leaf | None = None
    # Where its tensors begin among the state, and where that one is which says what array it is.
    position: int = 0
    identity: int | None = None
    # As for a cell.
    is_whole: bool = True


@dataclass
class _Variable:
    layout: object
    pieces: list[_Piece]
    # For one that may have no value: a piece that says whether it has.
    is_bound: _Piece | None = None


class LoopState:
    def __init__(self, scope: Scope, loop: Hashable, may_promote: bool, may_widen: bool) -> None:
        """Unless it `may_promote` numbers and `may_widen` sizes, such a change is unsteady."""
        self.scope, self.loop, self.tracing = scope, loop, current()
        self.may_promote, self.may_widen = may_promote, may_widen
        self.variables: dict[str, _Variable] = {}
        # The names that a trip may read before it binds them, but that have no value at first.
        self.unbound: set[str] = set()
        self.cells: dict[Cell, _Piece] = {}
        # The older arrays that a trip may change in a way that is not tracked.
        self.lost: set[Cell] = set()
        # Those that a trip changes if they are the same array as an older one that it writes to.
        self.deferred: dict[Cell, Cell] = {}
        # Whether any that may be one of the loop's own arrays are carried, at a select a trip.
        self.carries_sharers = False
        self.loss = MustUnroll(loop, "it writes to an array that two names may share", True)
        # For each tensor of the state: its placeholder, its first value and its next one.
        self.parts: list[list[Value]] = []
        # Lengths that start equal are guessed to stay so. Those found to differ get other labels.
        self.labels: dict[tuple[_Piece, int], int] = {}

    def guess(self, carried: Collection[str], updated: Collection[str], written: set[str]) -> None:
        for name in sorted({*carried, *updated, *written}):
            value = self.scope.find(name)
            if isinstance(value, Cell) and (name in updated or name not in carried):
                if (name in updated or name in written) and (value.base is None or value.view):
                    self._add_cell(value.root)
            elif name in carried and (value is UNBOUND or isinstance(value, Unreadable)):
                self.unbound.add(name)
            elif name in carried:
                layout, leaves = Snapshot.of(value.value if isinstance(value, Maybe) else value)
                self.variables[name] = _Variable(layout, list(map(_piece_for, leaves)))
                if isinstance(value, Maybe):
                    self.variables[name].is_bound = _piece_for(Leaf(value.is_bound))
        pieces = self._pieces()
        for piece in pieces:
            if first := piece.first:
                piece.sharers = {
                    *first.memory,
                    *(x for x in pieces if x.first and first.shares(x.first)),
                }

    def _add_cell(self, cell: Cell) -> None:
        if cell not in self.cells and cell.refusal is None and cell.content is not None:
            self.cells[cell] = _piece_for(Leaf(cell.get()))

    def written_names(self) -> list[str]:
        scopes = [self.scope.names, *([self.scope.outer.names] if self.scope.outer else [])]
        cells = [(name, x) for names in scopes for name, x in names.items() if isinstance(x, Cell)]
        return [name for name, cell in cells if cell.root in self.cells]

    def _pieces(self) -> list[_Piece]:
        return [piece for variable in self.variables.values() for piece in variable.pieces]

    def begin(self, began: int) -> None:
        """Outside the body: the state's first values. Arrays from `began` on are the body's own."""
        self.began, self.parts = began, []
        flags = [x.is_bound for x in self.variables.values() if x.is_bound]
        for piece in (*self._pieces(), *flags, *self.cells.values()):
            self._place(piece, flattened(piece.first and piece.first.content, piece.form))
            if piece.is_array:
                piece.identity = len(self.parts)
                self._add_part(Cell.identity_of(piece.first and piece.first.cell))
        leaders: dict[object, int] = {}
        # For each length, the part of the state that stands for it.
        self.leaders = {
            at: leaders.setdefault((self.parts[at][1], self.labels.get(key)), at)
            for key, at in self._lengths()
        }

    def _lengths(self) -> list[tuple[tuple[_Piece, int], int]]:
        """The lengths that are carried, each with its position in the state."""
        return [
            ((piece, number), piece.position + 1 + number)
            for piece in self._pieces()
            for number in range(
                sum(isinstance(x, Varying) for x in getattr(piece.form, "shape", ()))
            )
        ]

    def _part_differing_lengths(self) -> None:
        labels: dict[tuple[int, Value], int] = {}
        for key, at in self._lengths():
            leader, following = self.leaders[at], self.parts[at][2]
            self.labels[key] = labels.setdefault((leader, following), len(labels))
            self.is_wrong |= following is not self.parts[leader][2]

    def _content(self, piece: _Piece, state: Sequence[Value]) -> Value | Untyped:
        positions = range(piece.position, len(state))
        return rebuilt(piece.form, (state[self.leaders.get(at, at)] for at in positions))

    def _place(self, piece: _Piece, initial: Sequence[Value]) -> None:
        piece.position, piece.identity = len(self.parts), None
        for value in initial:
            self._add_part(value)

    def _add_part(self, initial: Value) -> None:
        inside = placeholder(initial)
        self.tracing.flows[inside] = self.loop
        self.parts.append([inside, initial, inside])

    def _inside(self, piece: _Piece) -> Value | Untyped:
        return self._content(piece, [part[0] for part in self.parts])

    def enter(self) -> None:
        for cell, piece in self.cells.items():
            cell.replace(self._inside(piece))
        self._mark_untracked()
        for piece in self._pieces():
            piece.inside = self._inside(piece)
            if piece.identity is not None:
                piece.inside = Cell(piece.inside)
                piece.inside.identity = self.parts[piece.identity][0]
                piece.inside.is_whole = piece.is_whole
        for piece in self._pieces():
            for other in piece.sharers:
                sharer = other.inside if isinstance(other, _Piece) else other
                if isinstance(piece.inside, Cell) and isinstance(sharer, Cell):
                    piece.inside.may_share(sharer, self.loss)
        for name, variable in self.variables.items():
            value = nested(variable.layout, (piece.inside for piece in variable.pieces))
            flag = variable.is_bound and self._inside(variable.is_bound)
            self.scope.names[name] = _maybe(name, value, flag if isinstance(flag, Value) else True)

    def _mark_untracked(self) -> None:
        for cell in self.lost:
            cell.lose(self.loss)
        for cell, writer in self.deferred.items():
            if cell not in self.cells:
                cell.defer_to(writer)

    def leave(self, read_later: Collection[str], ended: Exit) -> None:
        """At the end of the body: the state's next values, and what the last trip leaves."""
        self.is_wrong = False
        for name in [*self.variables, *sorted(self.unbound)]:
            self._carry(name, self.scope.find(name))
        for cell, piece in self.cells.items():
            if cell.content is not None:
                self._follow(piece, Leaf(cell.get()), "an array that it writes to")
        if not self.is_wrong:
            self._part_differing_lengths()
        if self.is_wrong:
            return
        names = sorted({*read_later} - {*self.variables})
        values = {name: self.scope.find(name) for name in names}
        self.finals = {name: self._final(value) for name, value in values.items()}
        flags = [
            self._final(x if x is not False else UNBOUND) for x in (ended.broke, ended.returned)
        ]
        self.ending = [*flags, self._final(ended.value)]
        self.token = None
        if (token := self.tracing.token) is not None:
            self.token = len(self.parts)
            self._add_part(typed(True, BOOLEAN))
            self.parts[-1][2] = op("LogicalAnd", self.parts[-1][0], token)

    def _carry(self, name: str, value: object) -> None:
        if isinstance(value, Unreadable) and name in self.variables:
            raise value.error
        if value is UNBOUND or isinstance(value, Unreadable):
            if name in self.variables:
                raise Unsteady(f"{name} has no value after a trip")
            return
        flag = value.is_bound if isinstance(value, Maybe) else True
        layout, leaves = Snapshot.of(value.value if isinstance(value, Maybe) else value)
        if name in self.unbound:
            if not self.may_promote and flag is True:
                raise Unsteady(f"{name} has no value before it")
            pieces = [_piece_for(leaf, is_first=False) for leaf in leaves]
            self.variables[name] = _Variable(
                layout, pieces, _piece_for(Leaf(typed(False, BOOLEAN)))
            )
            self.unbound.remove(name)
            self.is_wrong = True
            return
        variable = self.variables[name]
        if layout != variable.layout:
            raise Unsteady(f"{name} is a different kind of thing from trip to trip")
        for piece, leaf in zip(variable.pieces, leaves, strict=True):
            self._follow(piece, leaf, name)
        if variable.is_bound:
            self._follow(variable.is_bound, Leaf(typed(flag, BOOLEAN)), name)
        elif flag is not True:
            variable.is_bound, self.is_wrong = _piece_for(Leaf(typed(True, BOOLEAN))), True

    def _follow(self, piece: _Piece, leaf: Leaf, name: str) -> None:
        piece.last, form = leaf, form_of(leaf.content)
        try:
            both = joined(piece.form, form)
        except Mismatch:
            both = None
        own = piece.first and form_of(piece.first.content)
        is_widened = both is not None and isinstance(both, ArrayForm) and bool(both.shape)
        has_extent = isinstance(form, ArrayForm) and any(isinstance(x, Extent) for x in form.shape)
        may_change = (self.may_widen or has_extent) if is_widened else self.may_promote
        if both is None or not (
            may_change or (is_exact(both, form) and is_exact(both, own or form))
        ):
            raise Unsteady(f"{name} must keep its type, but is {piece.form} and then {form}")
        if piece.is_array != (leaf.cell is not None) and not is_widened:
            if not self.may_promote:
                raise Unsteady(f"{name} is an array in one trip and a number in the next")
            self.is_wrong |= piece.is_array
            piece.is_array = False
        if not holds(piece.form, form):
            piece.form, self.is_wrong = steady(both), True
            return
        for part, value in zip(
            self.parts[piece.position :], flattened(leaf.content, piece.form), strict=False
        ):
            part[2] = value
        if piece.identity is not None:
            self.parts[piece.identity][2] = self._lasting(Cell.identity_of(leaf.cell))
            if piece.is_whole and not (leaf.cell and leaf.cell.is_whole):
                piece.is_whole, self.is_wrong = False, True

    def _lasting(self, identity: Value) -> Value:
        """An array that a trip has made is not the one that the next trip makes in its place."""
        numbers = self.tracing.identities.items()
        for number in [x for cell, x in numbers if getattr(cell, "serial", -1) >= self.began]:
            identity = op("SelectV2", op("Equal", identity, number), -1, identity)
        return identity

    def _final(self, value: object) -> _Variable | Unreadable | None:
        """State for what only the last trip gives, or the last one to give it."""
        if value is UNBOUND or isinstance(value, Unreadable):
            return None if value is UNBOUND else value  # type: ignore[return-value]
        try:
            layout, leaves = Snapshot.of(value.value if isinstance(value, Maybe) else value)
        except MustUnroll as stop:
            return Unreadable(stop.flow, stop.reason)
        variable, first = _Variable(layout, []), len(self.parts)
        for leaf in leaves:
            variable.pieces.append(piece := _piece_for(leaf, is_first=False))
            piece.form, piece.last = with_own_lengths(form_of(leaf.content)), leaf
            self._place(piece, flattened(None, piece.form))
            for part, x in zip(
                self.parts[piece.position :], flattened(leaf.content, piece.form), strict=True
            ):
                part[2] = x
        if isinstance(value, Maybe):
            own, builder = self.parts[first:], self.tracing.builder
            kept = builder.branch(
                value.is_bound, lambda: [x[2] for x in own], lambda: [x[0] for x in own]
            )
            for part, x in zip(own, kept, strict=True):
                part[2] = x
            variable.is_bound = _piece_for(Leaf(value.is_bound))
            self._place(variable.is_bound, [typed(False, BOOLEAN)])
            self.parts[-1][2] = op("LogicalOr", self.parts[-1][0], value.is_bound)
        return variable

    def check(self, written: Journal) -> None:
        """After the body, whose changes to arrays are undone. Raises if the guess was wrong."""
        older = {x: now for x, now in written.items() if x.serial < self.began and now.base is None}
        lost, more = set[Cell](), list[Cell]()
        for cell, (content, _, _) in older.items():
            if content is None or content is cell.content or cell in self.cells:
                lost.update([cell] * (content is None and cell.content is not None))
            elif not isinstance(content, Deferred):
                more += [cell] * (not cell.holds(content))
            elif content.writer.serial < self.began and cell.holds(content.own):
                self.is_wrong |= cell not in self.deferred
                self.deferred[cell] = content.writer
            elif self.carries_sharers:
                more.append(cell)
            else:
                lost.add(cell)
        for cell in more:
            if cell.base:
                raise Unsteady("it writes to an array that may share its memory, as after reshape")
            self._add_cell(cell)
        self.is_wrong |= bool(more) or not lost <= self.lost
        self.lost |= lost
        pieces = self._pieces()
        # What a piece shares as one trip begins, another may share as the next one ends.
        for piece in pieces:
            sharers = self._sharers_after(piece, pieces)
            self.is_wrong |= not sharers <= piece.sharers
            piece.sharers |= sharers
        if self.is_wrong:
            raise Again

    def _sharers_after(self, piece: _Piece, pieces: Sequence[_Piece]) -> set[Cell | _Piece]:
        if not (last := piece.last):
            return set()
        older = [x for x in last.memory if x.serial < self.began]
        return {*older, *(x for x in pieces if x.last and last.shares(x.last))}

    def finish(self, results: Sequence[Value], going: Flag) -> Exit:
        """Bind what the loop has changed. `going` says whether it has made any trip."""
        names, finals = self.scope.names, [*self.finals.values(), *self.ending]
        later = [x for one in finals if isinstance(one, _Variable) for x in one.pieces]
        pieces = [*self._pieces(), *later]

        def content(piece: _Piece) -> Value | Untyped:
            return self._content(piece, results)

        for cell, piece in self.cells.items():
            cell.replace(content(piece))
        self._mark_untracked()
        made = self._arrays(pieces, later, content, results, going)
        self._restore_exchanged(made, results)

        def value_of(variable: _Variable) -> tuple[object, Flag]:
            leaves = (made.get(piece) or content(piece) for piece in variable.pieces)
            flag = variable.is_bound and content(variable.is_bound)
            return nested(variable.layout, leaves), flag if isinstance(flag, Value) else True

        for name, variable in self.variables.items():
            names[name] = _maybe(name, *value_of(variable))
        for name, final in self.finals.items():
            if final is not None:
                value, is_bound = (
                    (final, True) if isinstance(final, Unreadable) else value_of(final)
                )
                bind = functools.partial(self._bind, name, value)
                condition = going if is_bound is True else is_bound
                branch(self.scope, self.loop, condition, bind, Exit, [name], prefers_then=True)
        if self.token is not None:
            self.tracing.add_token(results[self.token])
        if isinstance(failed := self.ending[2], Unreadable):
            raise failed.error
        broke, returned, value = (
            value_of(x)[0] if isinstance(x, _Variable) else None for x in self.ending
        )
        has_broken, has_returned = (isinstance(x, Value | bool) and x for x in (broke, returned))
        value = UNBOUND if self.ending[2] is None else value
        return Exit(has_broken, has_broken, has_returned, value)

    def _bind(self, name: str, value: object) -> Exit:
        self.scope.names[name] = value
        return Exit()

    def _arrays(
        self,
        pieces: Sequence[_Piece],
        later: Collection[_Piece],
        content: Callable[[_Piece], Value | Untyped],
        results: Sequence[Value],
        going: Flag,
    ) -> dict[_Piece, Cell]:
        """The arrays after the loop, which share memory as they may have at the end of any trip."""
        made: dict[_Piece, Cell] = {}
        by_cell: dict[Cell, Cell] = {}
        for piece in (x for x in pieces if x.is_array and x.last):
            cell = piece.last and piece.last.cell
            is_sure = cell is not None and (going is True or piece in later)
            if is_sure and cell and (cell.serial < self.began or cell in by_cell):
                made[piece] = by_cell.get(cell, cell)
                continue
            made[piece] = Cell(content(piece))
            by_cell |= {cell: made[piece]} if is_sure and cell else {}
            if piece.identity is not None:
                made[piece].identity = results[piece.identity]
            made[piece].is_whole = piece.is_whole and piece.identity is not None
        for piece, cell in made.items():
            sharers = self._sharers_after(piece, pieces)
            for other in sharers if going is True else sharers | piece.sharers:
                found = made.get(other) if isinstance(other, _Piece) else other
                if found and max(cell.serial, found.serial) >= self.began:
                    cell.root.may_share(found.root, self.loss)
        for cell in made.values():
            if cell.serial >= self.began and not cell.sharers:
                cell.is_whole = True
        return made

    def _restore_exchanged(self, made: dict[_Piece, Cell], results: Sequence[Value]) -> None:
        """Arrays that variables only pass among themselves are each still held by one of those.

        So after `a, b = b, a`, the arrays that `a` and `b` began as have what was written to them.
        """

        def is_whole(leaf: Leaf | None) -> bool:
            return leaf is not None and leaf.cell is not None and leaf.cell.base is None

        group = [x for x in self._pieces() if x in made and is_whole(x.first) and is_whole(x.last)]
        group = [
            x for x in group if not any(isinstance(y, _Piece) and y is not x for y in x.sharers)
        ]
        while closed := [x for x in group if x.last.cell.candidates <= {y.inside for y in group}]:  # type: ignore[union-attr]
            if closed == group:
                break
            group = closed
        for piece in closed:
            first = piece.first and piece.first.cell
            if first in self.lost and first is not None:
                alike = [x for x in closed if x.form == piece.form]
                found, *others = [as_tensor(made[x].get()) for x in alike]
                for other, tensor in zip(alike[1:], others, strict=True):
                    is_it = op("Equal", results[other.identity or 0], Cell.identity_of(first))
                    found = op("SelectV2", is_it, tensor, found)
                first.replace(found)
            made[piece].candidates = frozenset().union(*(x.first.cell.candidates for x in closed))  # type: ignore[union-attr]


def _piece_for(leaf: Leaf, is_first: bool = True) -> _Piece:
    form = steady(form_of(leaf.content))
    form = form if is_first else with_own_lengths(form)
    piece = _Piece(form, leaf if is_first else None, leaf.cell is not None, set())
    piece.is_whole = leaf.cell is not None and leaf.cell.is_whole
    return piece


def _maybe(name: str, value: object, is_bound: Flag) -> object:
    if isinstance(is_bound, bool):
        return value
    return Maybe(value, is_bound, f"{name} has no value on the path that was taken")
