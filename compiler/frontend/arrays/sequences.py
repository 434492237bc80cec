"""Python's lists, tuples, ranges and iterators, which hold arrays in their cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from compiler.errors import ProgramError
from compiler.frontend.arrays.cells import Cell, View, held, next_serial
from compiler.frontend.arrays.conversion import Masked, as_operand, as_tensor, describe
from compiler.frontend.arrays.indexing import get_item, is_view
from compiler.frontend.arrays.tracing import current
from compiler.frontend.arrays.untyped import is_operand, shape_of
from compiler.ir.value import Value

# The steps that an item of an array counts as, since taking one makes an op.
_STEPS_PER_ROW = 8


class DatedList(list[object]):
    """A list that knows when it was made: a counted loop may change only the lists it makes."""

    def __init__(self, items: list[object]) -> None:
        super().__init__(items)
        self.serial = next_serial()


@dataclass(frozen=True)
class Range:
    start: int
    step: int
    count: int


class Lazy:
    """A generator, or what `zip` and its kin give. An item is made when it is taken, and once."""

    def __init__(self, items: Iterator[object], numbers: Range | None = None) -> None:
        self._items, self._serial, self._is_running = items, next_serial(), False
        # The range that its items are, until one is taken.
        self._numbers = numbers

    def __iter__(self) -> "Lazy":
        return self

    def __next__(self) -> object:
        current().changing(self._serial, "an iterator")
        current().spend(1)
        if self._is_running:
            raise ProgramError("this generator takes its items from itself")
        self._numbers, self._is_running = None, True
        try:
            return next(self._items)
        finally:
            self._is_running = False

    def taken_whole(self) -> "Range | Lazy":
        """Its items as a range, if they are one, for a loop that runs to its end."""
        if (numbers := self._numbers) is None:
            return self
        current().changing(self._serial, "an iterator")
        self._items, self._numbers = iter(()), None
        return numbers


class Generated(tuple[object, ...]):
    """The items that an iterator gave, which only Python's own functions take."""


def contents(x: object) -> Any:
    """With each array taken out of its cell, for a function that only reads."""
    if isinstance(x, Cell):
        return x.get()
    if isinstance(x, Range):
        return items_of(x)
    if isinstance(x, Lazy):
        return Generated(map(contents, x))
    if isinstance(x, list | tuple):
        current().spend(len(x))
        kind = Generated if isinstance(x, Generated) else tuple if isinstance(x, tuple) else list
        return kind([contents(item) for item in x])
    if isinstance(x, slice):
        return slice(contents(x.start), contents(x.stop), contents(x.step))
    return x


def length(x: object) -> int:
    if isinstance(x, Range):
        return x.count
    if isinstance(x, list | tuple | str):
        return len(x)
    if isinstance(x, Lazy):
        raise ProgramError("an iterator has no length and no order to reverse: make it a list()")
    content = x.get() if isinstance(x, Cell) else as_operand(x) if isinstance(x, Masked) else x
    if not is_operand(content) or not shape_of(content):
        raise ProgramError(f"{describe(content)} has no length, and no items")
    current().need_shapes("a length")
    return shape_of(content)[0]


def indexed(x: object, key: object) -> object:
    """`x[key]` for an array. As in NumPy, a slice goes on sharing its memory."""
    tensor = as_tensor(contents(x))
    part = get_item(tensor, key)
    parts = key if isinstance(key, tuple) else (key,)
    # With `...` in the key, one element is an array of rank 0 and not a scalar.
    if isinstance(part, Value) and is_view(key) and (part.shape or any(k is ... for k in parts)):
        return Cell(part, x, View.indexing(key)) if isinstance(x, Cell) else Cell(part)
    return held(part)


def item_at(x: object, at: int) -> object:
    is_array = not isinstance(x, Range | list | tuple | str)
    current().spend(_STEPS_PER_ROW if is_array else 1)
    if isinstance(x, Range):
        return x.start + at * x.step
    return x[at] if isinstance(x, list | tuple | str) else indexed(x, at)


def iterate(x: object) -> Iterator[object]:
    """As Python's `iter`: an item is read when it is reached, so it shows earlier assignments."""
    if isinstance(x, Lazy):
        return x
    if isinstance(x, list):
        return (item_at(x, at) for at, _ in enumerate(x))
    return (item_at(x, at) for at in range(length(x)))


def items_of(x: object) -> list[object]:
    return list(iterate(x))
