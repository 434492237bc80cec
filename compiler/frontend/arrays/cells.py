"""The memory behind a variable. Names and views that share it see each other's assignments."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from compiler.errors import ProgramError
from compiler.frontend.arrays.conversion import as_tensor
from compiler.frontend.arrays.exact import with_sizes
from compiler.frontend.arrays.indexing import get_item, set_item, transposed_back
from compiler.frontend.arrays.untyped import Untyped
from compiler.frontend.tensors import iota, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.hlo.tensor import count
from compiler.ir.sizes import is_same_formula
from compiler.ir.value import Value
from compiler.request import Shape

Content = Value | Untyped


class Deferred(NamedTuple):
    """The content of an array that may be the very array that `writer` is.

    It is the writer's content if a run finds their identities equal, and otherwise `own`.
    """

    writer: "Cell"
    own: "Content | Deferred"


class CellState(NamedTuple):
    """What a cell holds at one moment."""

    content: Content | Deferred | None
    base: "Cell | None"
    base_content: Content | None


Journal = dict["Cell", CellState]

# Deeper views are attached to the root, so that a read or a write takes few steps.
_DEEPEST_VIEW = 8

_serials = itertools.count()
# What each cell held before its first change in the body that is being traced.
_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


class View(NamedTuple):
    """How an array follows from its base, and how a write to it gives the new base."""

    read: Callable[[Value], Any]
    write: Callable[[Value, Value], Value]
    # Whether it only picks elements, and so can be applied to their positions as well.
    picks: bool = True

    @classmethod
    def indexing(cls, key: object) -> "View":
        return cls(lambda base: get_item(base, key), lambda base, new: set_item(base, key, new))

    @classmethod
    def picking(cls, read: Callable[[Value], Any]) -> "View":
        """The view for any function that only moves elements, such as `transpose`."""

        def write(base: Value, new: Value) -> Value:
            old = read(base)
            match "Identity" if old is base else old.args[:1] == (base,) and old.op:
                case "Transpose":
                    return transposed_back(old, new)
                case "ReverseV2":
                    return read(new)  # type: ignore[no-any-return]
                case "Identity" | "Reshape" | "Squeeze" | "ExpandDims":
                    return reshaped(new, base.shape)
            return reshaped(set_item(_flat(base), read(_positions(base)), new), base.shape)

        return cls(read, write)

    def reshaping(self, before: Shape, after: Shape) -> "View":
        """The same elements in another shape."""
        return View(
            lambda base: reshaped(self.read(base), after),
            lambda base, new: self.write(base, reshaped(new, before)),
            self.picks,
        )


def _flat(x: Value) -> Value:
    return reshaped(x, (x.size,))


def _positions(x: Value) -> Value:
    return reshaped(iota(x.size), x.shape)


class Cell:
    """One NumPy array: its current content, and its ties to the arrays that share its memory.

    Values never change, so an assignment replaces the content. A view has a base, from which it
    reads again once that has changed, and through which it writes.
    """

    __slots__ = (
        *(
            "base",
            "content",
            "depth",
            "is_row_major",
            "read_error",
            "write_error",
            "base_content",
            "serial",
            "view",
        ),
        *(
            "candidates",
            "identity",
            "is_in_c_order",
            "is_reshaped",
            "may_have_gaps",
            "is_whole",
            "sharers",
        ),
    )

    def __init__(
        self, content: Content, base: "Cell | None" = None, view: View | None = None
    ) -> None:
        """A base with no `view` means that the two may share memory in an unknown way.

        Then neither can be read once the other has changed.
        """
        # The error for a read once the content is invalid, if it is not the usual one.
        self.read_error: Exception | None = base.read_error if base and view else None
        if base and base.depth >= _DEEPEST_VIEW:
            base, view = base.root, _from_root(base, view)
        self.content: Content | Deferred | None = content
        self.base, self.view = base, view
        self.depth: int = base.depth + 1 if base else 0
        # What the base held when `content` was taken from it.
        self.base_content: Content | None = base.get() if base else None
        # The error for an assignment, if the array is read-only.
        self.write_error: Exception | None = None
        # Whether NumPy's array is surely contiguous in C order, and whether it is a slice of one
        # that is.
        self.is_row_major = self.is_in_c_order = False
        # Whether it is a view that may skip elements of its base, or take them out of order.
        self.may_have_gaps = base is not None
        # Whether its shape has been assigned to, which does not change the views taken before.
        self.is_reshaped = False
        self.serial = next(_serials)
        # The arrays that may have this one's memory after a loop or a branch. Each maps to the
        # error for reading it once this one has been written to.
        self.sharers: dict[Cell, Exception] = {}
        # A run may decide which of several arrays this is. These are the candidates, and a scalar
        # that says which one it is.
        self.candidates: frozenset[Cell | None] = frozenset([None if base else self])
        self.identity: Value | None = None
        # Whether it can share memory with another array only by being that same array, and not a
        # view of it. Comparing identities then settles whether they share.
        self.is_whole = base is None

    def may_share(self, other: "Cell", read_error: Exception) -> None:
        if other is not self:
            self.sharers[other] = other.sharers[self] = read_error
            self.write_error = self.write_error or other.write_error
            current().sharing.update((self, other))

    def is_one_of(self, cells: Sequence["Cell | None"], identity: Value) -> None:
        self.candidates = frozenset().union(*(x.candidates if x else [None] for x in cells))
        self.identity, self.is_whole = identity, all(x is None or x.is_whole for x in cells)

    @staticmethod
    def identity_of(cell: "Cell | None") -> Value:
        """An int64 scalar that is equal for two cells if they are the same array at run time."""
        if cell is None or cell.identity is None:
            numbers = current().identities
            return count(numbers.setdefault(cell, len(numbers)))
        return cell.identity

    @property
    def root(self) -> "Cell":
        return self.base.root if self.base else self

    def get(self) -> Content:
        if self.base and (source := self._source(self.base)) is not self.base_content:
            if self.view is None:
                raise self.read_error or _shared()
            self.replace(self.view.read(as_tensor(source)), self.base, source)
        if self.content is None:
            raise self.read_error or _shared()
        return self._resolved(self.content)

    def _resolved(self, content: Content | Deferred) -> Content:
        if not isinstance(content, Deferred):
            return content
        is_same = op("Equal", Cell.identity_of(self), Cell.identity_of(content.writer))
        new, own = as_tensor(content.writer.get()), as_tensor(self._resolved(content.own))
        return op("SelectV2", is_same, new, own)

    def set(self, content: Content) -> None:
        if write_error := self.root.write_error:
            raise write_error
        if self.base and self.view:
            new = with_sizes(self.view.write, *map(as_tensor, (self._source(self.base), content)))
            self.base.set(reshaped(new, self.base.get().shape) if self.base.is_reshaped else new)
            return
        deferring = [x for x in self.root.sharers if x.can_defer_to(self)]
        for other, read_error in self.root.sharers.items():
            if other not in deferring:
                other.invalidate(read_error)
        for other in deferring:
            other.defer_to(self)
        if self.base:
            self.root.invalidate(self.read_error)
        self.replace(content)

    def _source(self, base: "Cell") -> Content:
        """What the base holds, in the shape that it had when this view was taken."""
        source = base.get()
        if not base.is_reshaped or self.base_content is None:
            return source
        return reshaped(as_tensor(source), self.base_content.shape)

    def reshape(self, shape: Shape) -> None:
        """Does `x.shape = shape`, which every name of this array sees."""
        old = as_tensor(self.get())
        new = op("Reshape", old, shape=shape)
        self.view, self.is_reshaped = self.view and self.view.reshaping(old.shape, new.shape), True
        self.replace(new, self.base, self.base_content)

    def holds(self, content: Content | Deferred) -> bool:
        is_deferred = isinstance(self.content, Deferred)
        return content is self.content or (is_deferred and content is self.get())

    def can_defer_to(self, writer: "Cell") -> bool:
        """Whether comparing identities can tell if a write to `writer` changes this array.

        Exactly one of the identities must be decided at run time, as two such may be equal for
        arrays that different trips have made.
        """
        if not (self.is_whole and writer.is_whole) or None in (self.content, writer.content):
            return False
        if (self.identity is None) == (writer.identity is None):
            return False
        shape, other = self.get().shape, writer.get().shape
        return len(shape) == len(other) and all(map(is_same_formula, shape, other))

    def defer_to(self, writer: "Cell") -> None:
        own = self.content
        if own is not None and not (isinstance(own, Deferred) and own.writer is writer):
            self.replace(Deferred(writer, own))

    def invalidate(self, read_error: Exception | None) -> None:
        """Makes the array unreadable, because its memory changes in a way that is not tracked."""
        for other in self.sharers:
            if self.content is not None and self in _writers(other.content):
                other.replace(other.get())
        self.read_error = read_error
        self.replace(None)

    def replace(
        self,
        content: Content | Deferred | None,
        base: "Cell | None" = None,
        base_content: Content | None = None,
    ) -> None:
        if (journal := _journal.get()) is not None:
            journal.setdefault(self, CellState(self.content, self.base, self.base_content))
        self.content, self.base, self.base_content = content, base, base_content


def _writers(content: Content | Deferred | None) -> Iterator[Cell]:
    while isinstance(content, Deferred):
        yield content.writer
        content = content.own


def _from_root(base: Cell, last: View | None) -> View | None:
    """The one view of the root that does what a chain of views does."""
    views = [last]
    while base.base:
        if base.base.is_reshaped:
            return None
        views.append(base.view)
        base = base.base
    positions = _positions(as_tensor(base.get()))
    for view in reversed(views):
        if view is None or not view.picks:
            return None
        positions = view.read(positions)
    return View.picking(lambda root: get_item(_flat(root), positions))


def _shared() -> ProgramError:
    return ProgramError(
        "this array may share its memory with one that has been assigned to since, as after "
        "reshape or ravel: use only one of the two from there on, or make one a .copy()"
    )


def in_cell(x: object) -> object:
    """`x` as a variable or a list keeps it: an array goes in a cell, and anything else as it is."""
    if not (isinstance(x, Value | Untyped) and x.shape):
        return x
    cell, row_major = Cell(x), current().row_major
    cell.is_row_major = x in row_major
    row_major.discard(x)
    return cell


def out_of_cell(x: object) -> Any:
    return x.get() if isinstance(x, Cell) else x


def forget_sharers(first: int, end: int) -> None:
    """Forgets the arrays with these serial numbers, which were local to a finished body."""
    sharing = current().sharing
    sharing -= {x for x in sharing if first <= x.serial < end}
    for cell in sharing:
        cell.sharers = {x: read_error for x, read_error in cell.sharers.items() if x in sharing}


def next_serial() -> int:
    """A serial number that is lower than that of every cell that is made from now on."""
    return next(_serials)


@contextlib.contextmanager
def changes() -> Iterator[Journal]:
    """Undoes all changes to cells on exit, and then fills the journal with their last states."""
    before: Journal = {}
    after: Journal = {}
    token = _journal.set(before)
    try:
        yield after
    finally:
        _journal.reset(token)
        for cell, first in before.items():
            after[cell] = CellState(cell.content, cell.base, cell.base_content)
            cell.content, cell.base, cell.base_content = first


@contextlib.contextmanager
def restored(journal: Journal) -> Iterator[None]:
    """The context in which cells have the states that a journal from `changes` has recorded."""
    with changes():
        for cell, last in journal.items():
            cell.replace(*last)
        yield


@contextlib.contextmanager
def undone_on_error() -> Iterator[None]:
    with changes() as written:
        yield
    for cell, last in written.items():
        cell.replace(*last)
