"""The memory behind a variable. Names and views that share it see each other's assignments."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from compiler.errors import ProgramError
from compiler.frontend.arrays.conversion import as_tensor
from compiler.frontend.arrays.indexing import get_item, set_item
from compiler.frontend.arrays.untyped import Untyped
from compiler.ir.value import Value

Content = Value | Untyped
# What each cell held before its first change, so that a trial run of a loop can be undone.
Journal = dict["Cell", tuple[Content | None, "Cell | None", Content | None]]

# The key of a view that a function made, such as `reshape`. NumPy copies for some layouts and not
# for others, so such a view and its base cannot be read once the other has changed.
OPAQUE = object()
_DEEPEST_VIEW = 8

_serials = itertools.count()
_journals: ContextVar[tuple[Journal, ...]] = ContextVar("journals", default=())


class Cell:
    __slots__ = ("base", "content", "depth", "key", "refusal", "seen", "serial")

    def __init__(self, content: Content, base: "Cell | None" = None, key: object = OPAQUE) -> None:
        if base and base.depth >= _DEEPEST_VIEW:
            base, key = base.root, OPAQUE
        self.content: Content | None = content
        self.base, self.key = base, key
        self.depth: int = base.depth + 1 if base else 0
        # What the base held when `content` was taken from it.
        self.seen: Content | None = base.content if base else None
        # What an assignment raises, if it may not be assigned to.
        self.refusal: Exception | None = None
        self.serial = next(_serials)

    @property
    def root(self) -> "Cell":
        return self.base.root if self.base else self

    def get(self) -> Content:
        if self.base and (source := self.base.get()) is not self.seen:
            if self.key is OPAQUE:
                raise _shared()
            part: Any = get_item(as_tensor(source), self.key)
            self.replace(part, self.base, source)
        if self.content is None:
            raise _shared()
        return self.content

    def set(self, content: Content) -> None:
        if refusal := self.root.refusal:
            raise refusal
        if self.base is None or self.key is OPAQUE:
            if self.base:
                self.root.replace(None)
            self.replace(content)
        else:
            self.base.set(set_item(as_tensor(self.base.get()), self.key, content))
            self.replace(content, self.base, self.base.content)

    def replace(
        self, content: Content | None, base: "Cell | None" = None, seen: Content | None = None
    ) -> None:
        """With no `content`, it can no longer be read."""
        for journal in _journals.get():
            journal.setdefault(self, (self.content, self.base, self.seen))
        self.content, self.base, self.seen = content, base, seen


def _shared() -> ProgramError:
    return ProgramError(
        "this array may share its memory with one that has been assigned to since, as after "
        "reshape or .T: use only one of the two from there on, or make one a .copy()"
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
