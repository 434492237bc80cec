"""The memory behind a variable. Names and views that share it see each other's assignments."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from compiler.errors import ProgramError
from compiler.frontend.arrays.conversion import as_tensor
from compiler.frontend.arrays.indexing import get_item, set_item
from compiler.frontend.arrays.untyped import Untyped
from compiler.frontend.tensors import iota, reshaped
from compiler.ir.value import Value

Content = Value | Untyped
# What each cell held before its first change, so that a trial run of a loop can be undone.
Journal = dict["Cell", tuple[Content | None, "Cell | None", Content | None]]

# Deeper views are attached to the root, so that a read or a write takes few steps.
_DEEPEST_VIEW = 8

_serials = itertools.count()
_journals: ContextVar[tuple[Journal, ...]] = ContextVar("journals", default=())


class View(NamedTuple):
    """How an array follows from its base, and how a write to it gives the new base."""

    read: Callable[[Value], Any]
    write: Callable[[Value, Value], Value]
    # Whether it only picks elements, so that it can be applied to their positions as well.
    picks: bool = True

    @classmethod
    def indexing(cls, key: object) -> "View":
        return cls(lambda base: get_item(base, key), lambda base, new: set_item(base, key, new))

    @classmethod
    def picking(cls, read: Callable[[Value], Any]) -> "View":
        """The view that any function gives which moves elements about, such as `transpose`."""

        def write(base: Value, new: Value) -> Value:
            return reshaped(set_item(_flat(base), read(_positions(base)), new), base.shape)

        return cls(read, write)


def _flat(x: Value) -> Value:
    return reshaped(x, (x.size,))


def _positions(x: Value) -> Value:
    return reshaped(iota(x.size), x.shape)


class Cell:
    __slots__ = "base content depth is_row_major loss refusal seen serial view".split()

    def __init__(
        self, content: Content, base: "Cell | None" = None, view: View | None = None
    ) -> None:
        """With a base and no `view`, it is not known how or whether the two share their memory.

        Then neither can be read once the other has changed.
        """
        # What a read raises once the content is unknown, if it is not the usual error.
        self.loss: Exception | None = base.loss if base and view else None
        if base and base.depth >= _DEEPEST_VIEW:
            base, view = base.root, _from_root(base, view)
        self.content: Content | None = content
        self.base, self.view = base, view
        self.depth: int = base.depth + 1 if base else 0
        # What the base held when `content` was taken from it.
        self.seen: Content | None = base.content if base else None
        # What an assignment raises, if it may not be assigned to.
        self.refusal: Exception | None = None
        # Whether NumPy's array is surely contiguous, in C order.
        self.is_row_major = False
        self.serial = next(_serials)

    @property
    def root(self) -> "Cell":
        return self.base.root if self.base else self

    def get(self) -> Content:
        if self.base and (source := self.base.get()) is not self.seen:
            if self.view is None:
                raise self.loss or _shared()
            self.replace(self.view.read(as_tensor(source)), self.base, source)
        if self.content is None:
            raise self.loss or _shared()
        return self.content

    def set(self, content: Content) -> None:
        if refusal := self.root.refusal:
            raise refusal
        if self.base and self.view:
            self.base.set(self.view.write(as_tensor(self.base.get()), as_tensor(content)))
            self.replace(content, self.base, self.base.content)
            return
        if self.base:
            self.root.lose(self.loss)
        self.replace(content)

    def lose(self, loss: Exception | None) -> None:
        """Its memory changes in a way that is not tracked, so it can no longer be read."""
        self.loss = loss
        self.replace(None)

    def replace(
        self, content: Content | None, base: "Cell | None" = None, seen: Content | None = None
    ) -> None:
        for journal in _journals.get():
            journal.setdefault(self, (self.content, self.base, self.seen))
        self.content, self.base, self.seen = content, base, seen


def _from_root(base: Cell, last: View | None) -> View | None:
    """The one view of the root that does what a chain of views does."""
    views = [last]
    while base.base:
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


def held(x: object) -> object:
    """What a variable or a list keeps: an array is put in a cell, and a scalar cannot change."""
    return Cell(x) if isinstance(x, Value | Untyped) and x.shape else x


def next_serial() -> int:
    """Cells that are made from now on have higher ones."""
    return next(_serials)


@contextlib.contextmanager
def undone_on_error() -> Iterator[Journal]:
    journal: Journal = {}
    token = _journals.set((*_journals.get(), journal))
    try:
        yield journal
    except BaseException:
        for cell, before in journal.items():
            cell.content, cell.base, cell.seen = before
        raise
    finally:
        _journals.reset(token)
