"""`for` over a range or an array, traced once for all its trips.

What the body changes becomes the loop's state: the variables that it binds again, and the arrays
that it writes to. A first trip that changes a dtype, a shape or what shares memory is peeled off.
"""

import ast
import collections
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from compiler.dtypes import BOOLEAN, COMPLEX128, FLOAT64
from compiler.errors import LimitError, ProgramError, ValuesNeeded
from compiler.frontend.arrays.cells import (
    Cell,
    Content,
    Journal,
    held,
    next_serial,
    undone_on_error,
)
from compiler.frontend.arrays.counts import as_count
from compiler.frontend.arrays.sequences import DatedList, Range, indexed, length
from compiler.frontend.arrays.tracing import MustUnroll, Tracing, current
from compiler.frontend.arrays.untyped import (
    Operand,
    Untyped,
    is_number,
    kind_of,
    typed,
    unchecked_integer,
)
from compiler.frontend.expression.free_names import stored_names
from compiler.frontend.expression.scopes import UNBOUND
from compiler.frontend.expression.source import Source
from compiler.frontend.functions.ufuncs import add, multiply
from compiler.ir.value import Value

if TYPE_CHECKING:
    from compiler.frontend.expression.interpreter import Interpreter

_MOST_PEELED = 2
_STEPS_PER_ATTEMPT = 60


class LoopFacts(NamedTuple):
    """What the text alone says of a loop."""

    # Whether every trip runs to its end, and leaves its counter alone.
    is_regular: bool
    bound: frozenset[str]
    # Those that only `+=` and its kin bind, which change an array in place.
    updated: frozenset[str]
    read_by_next_trip: frozenset[str]
    read_elsewhere: frozenset[str]

    @classmethod
    def of(cls, loop: ast.For, source: Source, tracing: Tracing) -> "LoopFacts":
        inside = [tree for statement in loop.body for tree in ast.walk(statement)]
        tracing.spend(len(inside))
        stores = collections.Counter(stored_names(loop.body))
        updates = collections.Counter(_updated_names(inside))
        reads, in_functions = _reads(source)
        own_reads = collections.Counter(_read_names(inside))
        read_first = _read_before_surely_bound(loop.body) | in_functions
        jumps = any(isinstance(x, ast.Break | ast.Continue | ast.Return) for x in inside)
        return cls(
            not jumps and stores.keys().isdisjoint(stored_names([loop.target])),
            frozenset(stores),
            frozenset(name for name in updates if updates[name] == stores[name]),
            frozenset(read_first & stores.keys()),
            frozenset(name for name in stores if reads[name] > own_reads[name]),
        )


def _updated_names(trees: Sequence[ast.AST]) -> Iterator[str]:
    return (
        x.target.id
        for x in trees
        if isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name)
    )


def _read_names(trees: Sequence[ast.AST]) -> list[str]:
    loads = [x.id for x in trees if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)]
    return [*loads, *_updated_names(trees)]


def _read_before_surely_bound(body: list[ast.stmt]) -> set[str]:
    bound: set[str] = set()
    read: set[str] = set()
    for statement in body:
        if isinstance(statement, ast.If | ast.For):
            head = statement.test if isinstance(statement, ast.If) else statement.iter
            inner = _read_before_surely_bound(statement.body) | _read_before_surely_bound(
                statement.orelse
            )
            counters = (
                set(stored_names([statement.target])) if isinstance(statement, ast.For) else set()
            )
            read |= ({*_read_names([*ast.walk(head)])} | (inner - counters)) - bound
        else:
            read |= set(_read_names([*ast.walk(statement)])) - bound
            bound.update(stored_names([statement]))
    return read


@functools.lru_cache(maxsize=1)
def _reads(source: Source) -> tuple[collections.Counter[str], set[str]]:
    """How often the text reads each name, and which names its functions read from outside them."""
    trees = [x for root in (*source.statements, source.result) if root for x in ast.walk(root)]
    in_functions = set()
    for function in trees:
        if isinstance(function, ast.FunctionDef | ast.Lambda):
            inside = [*ast.walk(function)]
            own = {x.arg for x in inside if isinstance(x, ast.arg)}
            own |= (
                set(stored_names(function.body)) if isinstance(function, ast.FunctionDef) else set()
            )
            in_functions |= set(_read_names(inside)) - own
    return collections.Counter(_read_names(trees)), in_functions


class _Unsteady(Exception):
    """One trip is not like the next."""


class _MoreState(Exception):
    """The body changes more than was known, so it must be traced again."""


class CountedLoop:
    def __init__(
        self, interpreter: "Interpreter", loop: ast.For, facts: LoopFacts, over: Range | Cell
    ) -> None:
        self.interpreter, self.loop, self.facts, self.over = interpreter, loop, facts, over
        self.scope, self.tracing = interpreter.scope, interpreter.tracing
        self.count = length(over)
        self.variables: list[str] = []
        self.cells: list[Cell] = []
        # Whether the body writes into arrays that the variables pass around, as when two swap.
        self.writes_variables = False

    def run(self) -> None:
        done = 0
        while done < self.count:
            try:
                if self.count - done > 1:
                    self._trace(done)
                    return
            except _Unsteady as unsteady:
                if done == _MOST_PEELED:
                    raise MustUnroll(self.loop, str(unsteady)) from None
            self._trip(done)
            done += 1

    def _item(self, at: Any) -> object:
        if isinstance(self.over, Cell):
            return indexed(self.over, at)
        offset = at if self.over.step == 1 else multiply(at, self.over.step)
        return (
            offset
            if type(self.over.start) is int and self.over.start == 0
            else add(offset, self.over.start)
        )

    def _trip(self, at: Operand) -> None:
        self.interpreter.assign(self.loop.target, self._item(at))
        self.interpreter.run(self.loop.body)

    def _trace(self, done: int) -> None:
        facts, names = self.facts, self.scope.names
        self.variables, self.cells, self.writes_variables = [], [], False
        for name in sorted(facts.read_by_next_trip | facts.read_elsewhere):
            value = self.scope.find(name)
            if name in facts.updated and isinstance(value, Cell):
                self.cells += [value.root] * (value.root not in self.cells)
            elif value is not UNBOUND and (name in facts.read_by_next_trip or not is_number(value)):
                self.variables.append(name)
        before = {name: self.scope.find(name) for name in facts.bound}
        ops = self.tracing.ops
        while True:
            try:
                with undone_on_error() as journal:
                    return self._attempt(done, before, journal)
            except (LimitError, ValuesNeeded):
                raise
            except (_MoreState, _Unsteady, ProgramError, MustUnroll) as stop:
                # A number that must be known may be an array once the first trip has run.
                if isinstance(stop, MustUnroll) and (done or stop.loop is not self.loop):
                    raise
                self.tracing.ops = ops
                for name, value in before.items():
                    names[name] = value
                # A real error shows again in the trip that is peeled, with a counter that is known.
                if not isinstance(stop, _MoreState):
                    raise _Unsteady(getattr(stop, "cause", str(stop))) from None

    def _attempt(self, done: int, before: dict[str, object], journal: Journal) -> None:
        self.tracing.spend(_STEPS_PER_ATTEMPT + 2 * len(before))
        began, names = next_serial(), self.scope.names
        entering = _leaves([before[name] for name in self.variables])
        first = [_content(x) for x in (*entering, *self.cells)]
        self._check_sharing(before, None)
        given_up = {x.root for x in self._live_cells(before)} if self.writes_variables else set()
        loss = MustUnroll(self.loop, "it leaves arrays that share memory, and one is written to")
        for cell in given_up:
            if cell.refusal:
                raise cell.refusal  # The first trip writes to it.
            cell.lose(loss)
        inside: list[object] = []
        leaving: list[object] = []

        def step(trip: Value, *state: Value) -> list[Value]:
            self.tracing.loops |= dict.fromkeys((trip, *state), self.loop)
            self.tracing.trips[trip] = self.count - done
            bound = zip(self._bind_cells(_rebuilt(first, state), entering), entering, strict=True)
            inside[:] = [_held_as(x, old) for x, old in bound]
            self._bind_variables(before, inside)
            self.tracing.counting.append((self.loop, began))
            try:
                self._trip(add(Untyped.whole(trip), done) if done else Untyped.whole(trip))
            finally:
                self.tracing.counting.pop()
            self._find_more_state(before, journal, began, given_up, inside)
            self._check_sharing(names, began)
            leaving[:] = _leaves([names[name] for name in self.variables])
            for cell in (*self.cells, *(leaving if self.writes_variables else ())):
                if isinstance(cell, Cell) and cell.root.refusal:
                    raise cell.root.refusal  # The next trip writes to it.
            last = [_content(x) for x in (*leaving, *self.cells)]
            old, new = (_layout([side[x] for x in self.variables]) for side in (before, names))
            if old != new or not all(map(_is_alike, first, last)):
                raise _Unsteady("a variable's dtype or shape changes from trip to trip")
            return _values(last)

        results = self.tracing.builder.loop(self.count - done, _values(first), step)
        self.tracing.loops |= dict.fromkeys(results, self.loop)
        finals = self._bind_cells(_rebuilt(first, results), leaving)
        finals = _in_cells(finals, leaving, began, loss)
        self._bind_variables(before, finals)
        if not self.writes_variables:
            self._forbid_writes_to_passed(entering, inside, leaving, finals, began)
        for name in self.facts.bound - self.facts.read_by_next_trip - self.facts.read_elsewhere:
            names.pop(name, None)
        self.interpreter.assign(self.loop.target, self._item(as_count(self.count - 1)))

    def _forbid_writes_to_passed(
        self,
        entering: list[object],
        inside: list[object],
        leaving: list[object],
        finals: list[object],
        began: int,
    ) -> None:
        """What an array that was passed on from trip to trip shares memory with is not tracked.

        That matters only if something is written later, and then the loop is unrolled.
        """
        state = {x for x in inside if isinstance(x, Cell)}
        pairs = zip(leaving, finals, strict=True)
        # An array that may not be written to was passed on by a loop inside this one.
        passed = [
            y for x, y in pairs if isinstance(x, Cell) and (x.root in state or x.root.refusal)
        ]
        outer = [x for x in leaving if isinstance(x, Cell) and x.root.serial < began]
        for cell in (*passed, *entering, *outer) if passed else ():
            if isinstance(cell, Cell):
                reason = "an array that its variables pass around is written to later"
                cell.root.refusal = MustUnroll(self.loop, reason)

    def _bind_cells(self, contents: list[Content | None], leaves: list[object]) -> list[object]:
        """Give the cells the last of the contents. The others are the leaves', where they vary."""
        for cell, content in zip(self.cells, contents[len(leaves) :], strict=True):
            cell.replace(content)
        return [leaf if x is None else x for leaf, x in zip(leaves, contents, strict=False)]

    def _bind_variables(self, like: dict[str, object], leaves: list[object]) -> None:
        rest = iter(leaves)
        self.scope.names.update({name: _nested(like[name], rest) for name in self.variables})

    def _live_cells(self, values: dict[str, object]) -> list[Cell]:
        live = [values[name] for name in self.variables if name in self.facts.read_by_next_trip]
        return [x for x in _leaves(live) if isinstance(x, Cell)]

    def _check_sharing(self, values: dict[str, object], began: int | None) -> None:
        """Each piece of state is an array of its own, so one that is written may share nothing."""
        roots = [x.root for x in self._live_cells(values)]
        is_shared = len(set(roots)) < len(roots) or any(began and x.serial < began for x in roots)
        if not set(roots).isdisjoint(self.cells) or (self.writes_variables and is_shared):
            raise _Unsteady("it writes to an array that two names share")

    def _find_more_state(
        self,
        before: dict[str, object],
        journal: Journal,
        began: int,
        given_up: set[Cell],
        inside: list[object],
    ) -> None:
        facts = self.facts
        written = [
            x
            for x, (_, base, _) in journal.items()
            if x.serial < began and not base and x not in given_up
        ]
        if any(cell.content is None for cell in written):
            raise _Unsteady("it writes to an array that two names share")
        cells = [cell for cell in written if cell not in self.cells]
        variables = []
        for name in sorted((facts.read_by_next_trip | facts.read_elsewhere) - {*self.variables}):
            old, new = before[name], self.scope.find(name)
            if old is UNBOUND and new is not UNBOUND:
                raise _Unsteady(f"{name} has no value before it")
            if new is not old and not (is_number(new) and type(new) is type(old) and new == old):
                variables.append(name)
        writes_variables = any(isinstance(x, Cell) and x in journal for x in inside)
        if cells or variables or writes_variables > self.writes_variables:
            self.cells += cells
            self.variables += variables
            self.writes_variables |= writes_variables
            raise _MoreState


def _leaves(value: object) -> list[object]:
    if not isinstance(value, list | tuple):
        return [value]
    current().spend(len(value))
    return [leaf for item in value for leaf in _leaves(item)]


def _layout(value: object) -> object:
    """The nesting of lists and tuples, and what in them is neither an array nor a number."""
    if isinstance(value, list | tuple):
        return isinstance(value, list), [_layout(item) for item in value]
    if isinstance(value, Cell):
        return Cell
    return None if isinstance(value, Value | Untyped) or is_number(value) else [value]


def _held_as(x: object, like: object) -> object:
    """An array of rank 0 stays an array."""
    return Cell(x) if isinstance(like, Cell) and isinstance(x, Value | Untyped) else held(x)


def _nested(like: object, leaves: Iterator[object]) -> object:
    if not isinstance(like, list | tuple):
        return next(leaves)
    items = [_nested(item, leaves) for item in like]
    return DatedList(items) if isinstance(like, list) else tuple(items)


def _content(leaf: object) -> Content | None:
    """What is carried from trip to trip for it, or None if it is no array or number."""
    x = leaf.get() if isinstance(leaf, Cell) else leaf
    if isinstance(x, bool):
        return typed(x, BOOLEAN)
    if is_number(x):
        kind = kind_of(x)
        x = Untyped(
            kind,
            typed(x, COMPLEX128 if kind == "complex" else FLOAT64),
            unchecked_integer(x) if kind == "int" else None,
        )
    if isinstance(x, Untyped) and x.shape and x.as_integer is not None:
        return x.as_integer  # Its range is not known, so it is NumPy's int64.
    return x if isinstance(x, Value | Untyped) else None


def _values(contents: Sequence[Content | None]) -> list[Value]:
    parts = [[x.as_float, x.as_integer] if isinstance(x, Untyped) else [x] for x in contents]
    return [value for values in parts for value in values if value is not None]


def _rebuilt(like: Sequence[Content | None], values: Sequence[Value]) -> list[Content | None]:
    rest = iter(values)

    def one(x: Content | None) -> Content | None:
        if isinstance(x, Untyped):
            return Untyped(
                x.kind, next(rest), None if x.as_integer is None else next(rest), x.default
            )
        return None if x is None else next(rest)

    return [one(x) for x in like]


def _is_alike(x: Content | None, y: Content | None) -> bool:
    def signature(content: Content | None) -> object:
        return getattr(content, "kind", None), [(v.dtype, v.shape) for v in _values([content])]

    return signature(x) == signature(y)


def _in_cells(
    finals: list[object], leaving: list[object], began: int, loss: MustUnroll
) -> list[object]:
    """The variables' last values. Where they share memory, a read after a write raises `loss`."""
    cells: dict[Cell, Cell] = {}
    pairs = [(x, old) for x, old in zip(finals, leaving, strict=True) if isinstance(old, Cell)]
    for final, old in sorted(pairs, key=lambda pair: pair[1].depth):
        if old.serial < began:
            cells[old] = old
        elif old not in cells and isinstance(final, Value | Untyped):
            root = old.root
            if root not in cells:
                # If no variable holds the root, this cell only ties its views together.
                cells[root] = root if root.serial < began else Cell(final)
                cells[root].refusal = root.refusal
            if old is not root:
                cells[old] = Cell(final, cells[root])
                cells[old].loss = loss
    return [
        cells[old] if isinstance(old, Cell) else x for x, old in zip(finals, leaving, strict=True)
    ]
