"""Python's lists, tuples, ranges and iterators, which hold arrays in their cells."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler.errors import ProgramError
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.cells import Cell, View, in_cell, next_serial, out_of_cell
from compiler.frontend.arrays.conversion import as_tensor, describe
from compiler.frontend.arrays.indexing import get_item
from compiler.frontend.arrays.integers import Integer
from compiler.frontend.arrays.keys import is_view, parts_of
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.order import keeps_rows_whole
from compiler.frontend.arrays.python_numbers import formula_value, interval_of
from compiler.frontend.arrays.untyped import Untyped, is_operand, shape_of
from compiler.frontend.counts import as_count, is_count
from compiler.frontend.extents import Extent
from compiler.frontend.tracing import current
from compiler.ir.sizes import largest, smallest
from compiler.ir.value import Value

# The steps that an item of an array counts as, since taking one makes an op.
_STEPS_PER_ROW = 8


class PythonList(list[object]):
    """A list whose length is known when planning.

    It has a serial number, because a body that is traced once may change only the lists it makes.
    """

    def __init__(self, items: list[object]) -> None:
        super().__init__(items)
        self.serial = next_serial()
        # The expression that made the list, if that could make a list that grows instead.
        self.origin: object = None


@dataclass(frozen=True)
class Range:
    """Python's `range`. Its numbers are sizes, or int64 scalars if only a run can tell them."""

    start: Integer
    step: Integer
    count: Integer
    # The least and the most that an item can be.
    limits: tuple[int, int]

    def item(self, at: Integer) -> object:
        number = integers.plus(self.start, integers.times(at, self.step))
        if not isinstance(number, Value):
            return as_count(number) if is_count(self.start) or is_count(at) else number
        if not isinstance(at, Value):
            # The same value may be in use where the range is empty, so it cannot be given limits.
            within = integers.lesser(integers.greater(number, self.limits[0]), self.limits[1])
            return Untyped.whole(integers.as_scalar(within))
        tracing = current()
        if number not in tracing.builder.ranges and not interval_of(number).is_from_data:
            tracing.counters.add(number)
        least, most = integers.extremes(number)
        tracing.builder.ranges[number] = (
            largest(least, self.limits[0]),
            smallest(most, self.limits[1]),
        )
        return Untyped.whole(number)


class RandomAccess(NamedTuple):
    """A sequence's items by position, so that a loop which is traced once can take them."""

    count: Integer  # type: ignore[assignment]
    item: Callable[[Integer], object]
    is_range: bool = False
    # The iterators that would have given the items. Taking them by position uses these up.
    sources: tuple["LazyIterator", ...] = ()


class LazyIterator:
    """A generator, or what `zip` and its kin give. Each item is made once, when it is taken."""

    def __init__(
        self, items: Iterator[object], by_number: Callable[[], RandomAccess | None] = lambda: None
    ) -> None:
        self._items, self._serial, self._is_running = items, next_serial(), False
        # This gives the same items by position, but only until the first one has been taken.
        self._by_number = by_number

    def __iter__(self) -> "LazyIterator":
        return self

    def __next__(self) -> object:
        current().changing(self._serial, "an iterator")
        current().spend(1)
        if self._is_running:
            raise ProgramError("this generator takes its items from itself")
        self._by_number, self._is_running = (lambda: None), True
        try:
            return next(self._items)
        finally:
            self._is_running = False

    def random_access(self) -> RandomAccess | None:
        return self._by_number()

    def exhaust(self, error: Exception) -> None:
        """Makes any later read raise, as it is not known which items a traced loop has left."""

        def unknown() -> object:
            raise error

        current().changing(self._serial, "an iterator")
        self._items, self._by_number = iter(unknown, None), lambda: None


class Generated(tuple[object, ...]):
    """The items that an iterator gave, which only Python's own functions take."""


def contents(x: object) -> Any:
    """`x` with each array in it taken out of its cell, for a function that only reads."""
    if isinstance(x, Cell):
        return x.get()
    if isinstance(x, Range):
        return items_of(x)
    if isinstance(x, TracedList):
        return x.rows()
    if isinstance(x, LazyIterator):
        return Generated(map(contents, x))
    if isinstance(x, list | tuple):
        current().spend(len(x))
        kind = Generated if isinstance(x, Generated) else tuple if isinstance(x, tuple) else list
        return kind([contents(item) for item in x])
    if isinstance(x, slice):
        return slice(contents(x.start), contents(x.stop), contents(x.step))
    return x


def size_of(x: object) -> Integer:
    """The number of items in `x`, which may be known only at run time."""
    if isinstance(x, Range):
        return x.count
    if isinstance(x, TracedList):
        return x.size()
    if isinstance(x, list | tuple | str):
        return len(x)
    if isinstance(x, LazyIterator):
        raise ProgramError("an iterator has no length and no order to reverse: make it a list()")
    content = out_of_cell(x)
    if not is_operand(content) or not shape_of(content):
        raise ProgramError(f"{describe(content)} has no length, and no items")
    current().need_shapes("a length")
    size = shape_of(content)[0]
    return size.length if isinstance(size, Extent) else size


def length(x: object) -> int:
    """The number of items in `x`, which must be known when planning."""
    size = size_of(x)
    return formula_value(size, "the number of items") if isinstance(size, Value) else size


def random_access(x: object) -> RandomAccess | None:
    if isinstance(x, Range):
        return RandomAccess(x.count, x.item, is_range=True)
    if isinstance(x, Cell):
        return RandomAccess(size_of(x), lambda at: indexed(x, at))
    if isinstance(x, TracedList):
        return _items_by_number(x)
    return x.random_access() if isinstance(x, LazyIterator) else None


def _items_by_number(x: TracedList) -> RandomAccess:
    version = x.version()

    def item(at: Integer) -> object:
        if x.version() is not version:
            raise ProgramError("a loop cannot change the list that it runs over: write a `while`")
        return x.item(at)

    return RandomAccess(x.size(), item)


def indexed(x: object, key: object) -> object:
    """`x[key]` for an array. As in NumPy, a slice goes on sharing its memory."""
    tensor = as_tensor(contents(x))
    part = get_item(tensor, key)
    parts = parts_of(key)
    # With `...` in the key, one element is an array of rank 0 and not a scalar.
    if isinstance(part, Value) and is_view(key) and (part.shape or any(k is ... for k in parts)):
        if not isinstance(x, Cell):
            return Cell(part)
        cell = Cell(part, x, View.indexing(key))
        cell.is_in_c_order = x.is_row_major or x.is_in_c_order
        cell.is_row_major = x.is_row_major and keeps_rows_whole(key)
        cell.may_have_gaps = x.may_have_gaps or not keeps_rows_whole(key)
        return cell
    return in_cell(part)


def item_at(x: object, at: int) -> object:
    is_array = not isinstance(x, Range | list | tuple | str)
    current().spend(_STEPS_PER_ROW if is_array else 1)
    if isinstance(x, Range | TracedList):
        return x.item(at)
    return x[at] if isinstance(x, list | tuple | str) else indexed(x, at)


def iterate(x: object) -> Iterator[object]:
    """As Python's `iter`: an item is read when it is reached, so it shows earlier assignments."""
    if isinstance(x, LazyIterator):
        return x
    if isinstance(x, list):
        return (item_at(x, at) for at, _ in enumerate(x))
    if isinstance(x, TracedList):
        places = itertools.takewhile(lambda at: at < length(x), itertools.count())
        return (item_at(x, at) for at in places)
    size_of(x)  # What has no items is refused at once, but a size is not fixed until one is taken.
    return (item_at(x, at) for whole in [x] for at in range(length(whole)))


def items_of(x: object) -> list[object]:
    return list(iterate(x))
