"""A branch that data decides. Both arms are traced, and what they change becomes its results."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import NamedTuple

from compiler.dtypes import BOOLEAN
from compiler.errors import Failure, Place, ProgramError
from compiler.frontend.arrays.cells import Cell, Deferred, Journal, changes, next_serial, restored
from compiler.frontend.arrays.untyped import Operand, typed
from compiler.frontend.expression.flow.bindings import (
    Leaf,
    MaybeBound,
    Snapshot,
    Unreadable,
    has_newer_traced_list,
    has_older_list,
    link_sharers,
    unflattened,
)
from compiler.frontend.expression.flow.forms import (
    ArrayForm,
    Form,
    Mismatch,
    all_flattened,
    form_of,
    is_exact,
    joined,
    rebuilt,
    with_own_lengths,
)
from compiler.frontend.expression.scopes import UNBOUND, Scope
from compiler.frontend.known import DependsOnData, Unknown, is_within_reach, scalars
from compiler.frontend.readings import current_readings
from compiler.frontend.tracing import MustUnroll, current
from compiler.ir.hlo.flow import TensorBranch
from compiler.ir.value import Value

Condition = bool | Value

_FLAG = ArrayForm(BOOLEAN, ())


class Exit(NamedTuple):
    """How a block has ended. Each of the three flags implies the ones before it."""

    # Whether it has jumped, so that the rest of the block is skipped.
    jumped: Condition = False
    # Whether the loop around it ends.
    broke: Condition = False
    returned: Condition = False
    # What the block returns or, for an expression, its value.
    value: object = UNBOUND


Arm = Callable[[], Exit]


class _Path(NamedTuple):
    """The state at the end of an arm."""

    names: dict[str, object]
    cells: Journal
    exit: Exit
    token: Value | None
    has_failed: bool


class _Slot(NamedTuple):
    """One of the branch's results, with each arm's leaf, or None where that is never read."""

    form: Form
    leaves: tuple[Leaf | None, ...]


def branch(
    scope: Scope,
    tree: Hashable,
    condition: Condition,
    then: Arm,
    otherwise: Arm,
    live: Collection[str] = (),
    prefers_then: bool = False,
) -> Exit:
    """Traces both arms, or just one if the condition is a Python bool.

    `tree` is the syntax that must be decided when planning if the arms cannot be merged. Only the
    `live` variables have a value afterwards. If the arms give a variable different types and the
    branch `prefers_then`, that variable has a value only after the first arm.
    """
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    return _Branch(scope, tree, condition, prefers_then).run((then, otherwise), live)


class _Branch:
    """Merges what two arms have done.

    Results exist only once the branch is closed, so the methods that merge something return a
    function that gives it then.
    """

    def __init__(self, scope: Scope, tree: Hashable, condition: Value, prefers_then: bool) -> None:
        self.scope, self.tree = scope, tree
        self.condition, self.prefers_then = condition, prefers_then
        self.tracing, self.began = current(), next_serial()
        # A branch on scalar inputs alone can be decided when planning, which is better than
        # promoting a type or raising an error.
        self.is_decidable = is_within_reach(condition, scalars)
        self.slots: list[_Slot] = []
        self.results: list[object] = []
        self.paths: list[_Path] = []

    def run(self, arms: tuple[Arm, Arm], live: Collection[str]) -> Exit:
        self.paths = paths = list(map(self._traced, arms))
        names = [
            name
            for name in dict.fromkeys(name for path in paths for name in path.names)
            if any(path.names.get(name) is not self.scope.names.get(name) for path in paths)
        ]
        merged = {name: self._variable(name) for name in names if name in live}
        flags = [self._flag([getattr(x.exit, name) for x in paths]) for name in Exit._fields[:3]]
        try:
            value = self._value([UNBOUND if x.has_failed else x.exit.value for x in paths])
        except Mismatch as mismatch:
            raise MustUnroll(self.tree, f"what it gives is {mismatch}") from None
        written = self._written()
        tokens = [path.token for path in paths]
        has_token = any(x is not None for x in tokens)
        token = has_token and self._flag([x is None or x for x in tokens], is_token=True)
        self._close()
        for cell, content in written.items():
            cell.replace(content())  # type: ignore[arg-type]
        for name in names:
            self.scope.names[name] = merged[name]() if name in merged else UNBOUND
        if token:
            self.tracing.add_token(typed(token(), BOOLEAN))
        jumped, broke, returned = (flag() for flag in flags)
        return Exit(jumped, broke, returned, value())

    def _traced(self, arm: Arm) -> _Path:
        tracing, before = self.tracing, self.scope.names
        self.scope.names = names = dict(before)
        with tracing.body(self.tree, self.began), changes() as cells:
            try:
                return _Path(names, cells, arm(), tracing.token, has_failed=False)
            except Failure as failure:
                with tracing.at(Place(failure.line, failure.column)):
                    tracing.fail_if(typed(True, BOOLEAN), failure.cause)
                return _Path(dict(before), {}, Exit(), tracing.token, has_failed=True)
            except ProgramError as error:
                # Outside any other body, a reading can decide any branch.
                may_cut = current_readings() is not None and len(tracing.bodies) == 1
                kinds = (ProgramError, Unknown, *[DependsOnData] * may_cut)
                if (self.is_decidable or may_cut) and type(error) in kinds:
                    raise MustUnroll(self.tree, error.cause) from None
                raise
            finally:
                self.scope.names = before

    @contextlib.contextmanager
    def _on(self, path: _Path) -> Iterator[None]:
        """The context at the end of an arm again. What is built in it belongs to that arm."""
        with self.tracing.builder.body(), restored(path.cells):
            yield

    def _add(self, form: Form, leaves: list[Leaf | None]) -> Callable[[], object]:
        """Adds a result to the branch, unless one has the same cells already."""
        cells = [leaf and leaf.cell for leaf in leaves]
        for at, slot in enumerate(self.slots):
            if any(cells) and [leaf and leaf.cell for leaf in slot.leaves] == cells:
                return lambda: self.results[at]
        self.slots.append(_Slot(form, tuple(leaves)))
        at = len(self.slots) - 1
        return lambda: self.results[at]

    def _flag(self, flags: list[Condition], is_token: bool = False) -> Callable[[], Condition]:
        taken = [
            x for x, path in zip(flags, self.paths, strict=True) if is_token or not path.has_failed
        ]
        if all(isinstance(x, bool) and x is taken[0] for x in taken):
            return lambda: bool(taken and taken[0])
        return self._add(_FLAG, [Leaf(x) for x in flags])  # type: ignore[return-value]

    def _variable(self, name: str) -> Callable[[], object]:
        values, flags, cause = (
            [],
            list[Condition](),
            f"{name} has no value on the path that was taken",
        )
        for path in self.paths:
            value = path.names[name] if name in path.names else self.scope.find(name)
            flags.append(True)
            if path.has_failed or path.exit.returned is True:
                value = UNBOUND
            elif isinstance(value, Unreadable):
                return functools.partial(_itself, value)
            elif isinstance(value, MaybeBound):
                flags[-1], cause, value = value.is_bound, value.cause, value.value
            else:
                flags[-1] = value is not UNBOUND
            values.append(value)
        merged = self._merged(name, values)
        if isinstance(merged, str) and self.prefers_then and not self.is_decidable:
            cause, merged, flags[1] = merged, self._merged(name, [values[0], UNBOUND]), False
        if isinstance(merged, str):
            merged = Unreadable(self.tree, merged)
        if isinstance(merged, Unreadable):
            return functools.partial(_itself, merged)
        is_bound = self._flag(flags)

        def binding() -> object:
            value, flag = merged(), is_bound()
            if value is UNBOUND or flag is False:
                return UNBOUND
            return value if flag is True else MaybeBound(value, flag, cause)

        return binding

    def _merged(self, name: str, values: list[object]) -> Callable[[], object] | Unreadable | str:
        """As `_value`, but a failure gives an `Unreadable`, or text that says how types differ."""
        count = len(self.slots)
        failure: Unreadable | str
        try:
            return self._value(values)
        except Mismatch as mismatch:
            failure = f"{name} must keep its type, but is {mismatch}"
        except MustUnroll as stop:
            failure = Unreadable(stop.flow, stop.reason)
        except ProgramError as error:
            if type(error) is not ProgramError:
                raise
            failure = Unreadable(self.tree, error.cause)
        del self.slots[count:]
        return failure

    def _value(self, values: list[object]) -> Callable[[], object]:
        """Merges the arms' values. One that is `UNBOUND` is never read after its arm."""
        given = [x for x in values if x is not UNBOUND]
        if not given or (
            len(given) == len(values) and given[0] is given[1] and self._is_older(given[0])
        ):
            return lambda: values[0]
        if any(has_older_list(x, self.began) for x in given):
            raise Mismatch("a list that another name may hold too")
        if any(has_newer_traced_list(x, self.began) for x in given):
            raise Mismatch("a list that grows on one path alone")
        snapshots: list[Snapshot | None] = []
        for value, path in zip(values, self.paths, strict=True):
            with self._on(path):
                snapshots.append(None if value is UNBOUND else Snapshot.of(value))
        first, *others = [x for x in snapshots if x is not None]
        if any(x.layout != first.layout for x in others):
            raise Mismatch("a different kind of thing on each path")
        parts = [
            self._leaf([x and x.leaves[at] for x in snapshots]) for at in range(len(first.leaves))
        ]
        return lambda: unflattened(first.layout, (part() for part in parts))

    def _is_older(self, value: object) -> bool:
        """Whether the value means the same outside the arms.

        A tensor does, as it is computed wherever it is used. A tuple may hold newer arrays.
        """
        return getattr(value, "serial", -1) < self.began and not isinstance(value, tuple)

    def _leaf(self, leaves: list[Leaf | None]) -> Callable[[], object]:
        given = [x for x in leaves if x is not None]
        first, last = given[0], given[-1]
        if first.cell and first.cell is last.cell and first.cell.serial < self.began:
            return lambda: first.cell
        is_number = not isinstance(first.content, Value) and not first.cell and not last.cell
        if is_number and type(first.content) in (bool, int) and first.content is last.content:
            return lambda: first.content
        return self._add(self._form([x.content for x in given]), leaves)

    def _form(self, contents: list[Operand]) -> Form:
        with self.tracing.builder.body():
            forms = list(map(form_of, contents))
        form = joined(*forms) if len(forms) > 1 else with_own_lengths(forms[0])
        if self.is_decidable and not all(is_exact(form, x) for x in forms):
            raise Mismatch(f"{forms[0]} on one path, and {forms[-1]} on another")
        return form

    def _written(self) -> dict[Cell, Callable[[], object]]:
        """The new contents of the older arrays that an arm writes to."""
        written: dict[Cell, Callable[[], object]] = {}
        changed = [x for path in self.paths for x, now in path.cells.items() if now.base is None]
        for cell in dict.fromkeys(x for x in changed if x.serial < self.began):
            ends = [path.cells[cell].content for path in self.paths if cell in path.cells]
            writers = {x.writer for x in ends if isinstance(x, Deferred)}
            if None in ends:
                written[cell] = lambda: None
            elif all(isinstance(x, Deferred) and cell.holds(x.own) for x in ends) and (
                len(writers) == 1 and min(x.serial for x in writers) < self.began
            ):
                written[cell] = functools.partial(_itself, ends[0])
            elif any(x is not cell.content for x in ends):
                written[cell] = self._contents(cell)
        return written

    def _contents(self, cell: Cell) -> Callable[[], object]:
        contents: list[Operand] = []
        for path in self.paths:
            with self._on(path):
                if cell.content is None:
                    return lambda: None
                contents.append(cell.get())
        return self._add(self._form(contents), list(map(Leaf, contents)))

    def _close(self) -> None:
        tracing, forms = self.tracing, [slot.form for slot in self.slots]
        paths = [[slot.leaves[at] for slot in self.slots] for at in range(len(self.paths))]
        are_arrays = [all(x is None or x.cell for x in slot.leaves) for slot in self.slots]
        arms = []
        for path, leaves in zip(self.paths, paths, strict=True):
            with self._on(path):
                values = all_flattened([x and x.content for x in leaves], forms)
                cells = [
                    x and x.cell for x, is_array in zip(leaves, are_arrays, strict=True) if is_array
                ]
                arms.append((*values, *map(Cell.identity_of, cells)))
        results = tracing.builder.closed(TensorBranch(self.condition, *arms)) if forms else ()
        tracing.flows |= dict.fromkeys(results, self.tree)
        rest = iter(results)
        contents = [rebuilt(form, rest) for form in forms]
        new = [
            Cell(x) if is_array or (x.shape and any(y and y.cell for y in slot.leaves)) else None
            for x, is_array, slot in zip(contents, are_arrays, self.slots, strict=True)
        ]
        for cell, is_array, slot in zip(new, are_arrays, self.slots, strict=True):
            if cell and is_array:
                cell.is_one_of([x and x.cell for x in slot.leaves], next(rest))
            elif cell:
                cell.is_whole = False
        reason = "an array is written to that is one array or another, as a branch has chosen"
        link_sharers(new, paths, self.began, MustUnroll(self.tree, reason, may_peel=True))
        self.results = [cell or x for cell, x in zip(new, contents, strict=True)]


def _itself(x: object) -> object:
    return x
