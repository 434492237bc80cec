"""Lists that a loop or a branch appends to, so that only a run can tell how long they are.

Such a list is two cells, a buffer and a count, which loops and branches carry as they carry any
array that is written to. Its items have one type, and it is read as the tensor `buffer[:count]`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, INT64, DType
from compiler.errors import OUT_OF_RANGE, Failure, ProgramError
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.cells import Cell, next_serial, out_of_cell
from compiler.frontend.arrays.conversion import as_tensor, describe
from compiler.frontend.arrays.indexing import get_item, set_item
from compiler.frontend.arrays.integers import Integer
from compiler.frontend.arrays.promotion import promote
from compiler.frontend.arrays.untyped import (
    KINDS,
    WIDEST,
    Operand,
    Untyped,
    is_operand,
    kind_of,
    shape_of,
    typed,
    widest,
)
from compiler.frontend.extents import Extent, extents_in
from compiler.frontend.tensors import broadcast_to
from compiler.frontend.tracing import current, op
from compiler.ir.hlo.flow import TensorLoop
from compiler.ir.hlo.tensor import count
from compiler.ir.value import Value
from compiler.request import Shape

OUT_OF_ROOM = "a list has outgrown the {} bytes that it has: call reserve_lists(bytes) before it"
_WRITTEN = (
    "an array that was appended to this list may have been written to since, which would change "
    "the list's item too: append a .copy(), and write to a .copy() of an item"
)
# A list gets room for all the appends that its loops can make, up to this many bytes.
_MODEST = 2**28
_FEWEST_ITEMS = 4


class Retrace(Exception):
    """More has been learnt about a list, so the program must be traced again."""


class ItemType(NamedTuple):
    dtype: DType
    shape: Shape
    # Whether it is one of Python's numbers, which the buffer has in the widest dtype of its kind.
    is_python: bool

    def __str__(self) -> str:
        if self.is_python:
            return f"a Python {kind_of(self.dtype)}"
        return f"{self.dtype} {list(self.shape)}" if self.shape else str(self.dtype)

    @classmethod
    def of(cls, item: object) -> "ItemType":
        x = out_of_cell(item)
        if not is_operand(x):
            raise ProgramError(f"a list that grows holds arrays or numbers, not {describe(x)}")
        if not isinstance(x, Value) and not shape_of(x):
            return cls(WIDEST[kind_of(x)], (), True)
        if extents_in((tensor := widest(x)).shape):
            raise ProgramError("a list that grows cannot hold arrays whose size data decides")
        return cls(tensor.dtype, tensor.shape, tensor in current().python_bools)

    def joined(self, other: "ItemType") -> "ItemType":
        """The type that holds both. A Python number is promoted to the other's dtype."""
        low, high = sorted((self, other), key=lambda x: (not x.is_python, _rank(x.dtype)))
        if low != high and not (
            low.is_python and not high.shape and _rank(low.dtype) <= _rank(high.dtype)
        ):
            raise _mixed(self, other)
        return high


def _rank(dtype: DType) -> int:
    return KINDS.index(kind_of(dtype))


def _mixed(one: ItemType, other: ItemType) -> ProgramError:
    return ProgramError(
        f"the items of a list that grows must have one type, but are {one} and {other}"
    )


@dataclass
class ListLayout:
    """What is known of the lists that one expression in a text makes."""

    item: ItemType | None = None
    # The most items that its loops can append, or infinity.
    most: float = 0
    # Whether the text that makes the list has been planned, and cannot be traced again.
    is_final: bool = False


class Append(NamedTuple):
    owner: "GrowingList"
    item: ItemType
    # The most times that it can run, or infinity.
    most: float


class WriteSentinel(Cell):
    """Shares memory with the arrays in a list, so that a write to one of them invalidates it."""

    __slots__ = ()


class TracedList:
    """A read-only list of the rows of a tensor, such as a slice of a list that grows."""

    description = "a list that grows"

    def __init__(self, rows: Value | None, layout: ListLayout, sentinel: WriteSentinel) -> None:
        self._rows, self.layout, self._sentinel = rows, layout, sentinel
        self.serial = next_serial()

    def rows(self) -> Value:
        if self._sentinel.content is None:
            raise ProgramError(_WRITTEN)
        rows = self._stored()
        return broadcast_to(typed(0, WIDEST["float"]), (0,)) if rows is None else rows

    def _stored(self) -> Value | None:
        return self._rows

    def size(self) -> Integer:
        size = 0 if (rows := self._stored()) is None else rows.shape[0]
        return size.length if isinstance(size, Extent) else size

    @property
    def holds_python_numbers(self) -> bool:
        return self.layout.item is not None and self.layout.item.is_python

    def item(self, key: object) -> object:
        if isinstance(key, slice):
            return TracedList(get_item(self.rows(), key), self.layout, self._sentinel)
        if not is_operand(key) or shape_of(key) or kind_of(key) != "int":
            raise ProgramError(f"the index of a list is a whole number, not {describe(key)}")
        if isinstance(size := self.size(), int) and not size:
            raise Failure(OUT_OF_RANGE.cause)
        found = get_item(self.rows(), key)
        return Cell(found, self._sentinel) if found.shape else self.as_item(found)

    def as_item(self, scalar: Value) -> Operand:
        """A scalar as an item of this list: a Python number if the items are those."""
        if not self.holds_python_numbers:
            return scalar
        if scalar.dtype is BOOLEAN:
            current().python_bools.add(scalar)
            return scalar
        return Untyped.whole(scalar) if scalar.dtype is INT64 else Untyped(kind_of(scalar), scalar)

    def version(self) -> object:
        """An object whose identity changes whenever the list may have changed."""
        return None

    def append(self, item: object) -> None:
        raise ProgramError("a slice of a list that grows cannot be changed")

    def pop(self) -> object:
        raise ProgramError("a slice of a list that grows cannot be changed")


class GrowingList(TracedList):
    """A list that is appended to at run time."""

    def __init__(self, items: Sequence[object], layout: ListLayout) -> None:
        current().need_shapes("a list that grows")
        super().__init__(None, layout, WriteSentinel(count(0)))
        self._sentinel.is_whole = False
        for item in items:
            own = ItemType.of(item)
            layout.item = (layout.item or own).joined(own)
        self._count, self._buffer = Cell(count(0)), None
        # The list has no buffer until the type of its items is known.
        if (kind := layout.item) is not None:
            size = max(1, int(math.prod(kind.shape)) * kind.dtype.itemsize)
            room = current().list_room
            self._room = room if layout.most == math.inf else max(room, _MODEST)
            fitting = max(self._room // size, len(items) + _FEWEST_ITEMS)
            self._capacity = int(min(max(layout.most, len(items), 2), fitting))
            self._buffer = Cell(broadcast_to(typed(0, kind.dtype), (self._capacity, *kind.shape)))
        for item in items:
            self.append(item)

    def _length(self) -> Integer:
        length = as_tensor(self._count.get())
        return length.attr if length.op == "count" else length

    def _stored(self) -> Value | None:
        if self._buffer is None:
            return None
        buffer, builder = as_tensor(self._buffer.get()), current().builder
        if not isinstance(length := self._length(), Value):
            if length > self._capacity:  # The run has failed by then, so only the shape matters.
                return broadcast_to(get_item(buffer, 0), (length, *buffer.shape[1:]))
            return get_item(buffer, slice(0, length))
        length = op("Minimum", op("Maximum", length, 0), self._capacity)
        return builder.shaped(buffer, (builder.extent(length, self._capacity), *buffer.shape[1:]))

    def version(self) -> object:
        return self._count.content

    def append(self, item: object) -> None:
        tracing, layout, kind = current(), self.layout, ItemType.of(item)
        trips = [tracing.trips.get(began, 1) for _, began in tracing.bodies if began > self.serial]
        most = math.inf if None in trips else math.prod(int(x or 0) for x in trips)
        wider = (layout.item or kind).joined(kind)
        if wider != layout.item or self._buffer is None:
            if layout.is_final:
                raise _mixed(layout.item or kind, kind)
            layout.item, layout.most = wider, max(layout.most, most)
            raise Retrace
        tracing.count_op()
        tracing.appends.append(Append(self, kind, most))
        length, last = self._length(), self._capacity - 1
        is_full = op("Greater", integers.as_scalar(length), last)
        if isinstance(length, Value) or length > last:
            tracing.fail_if(is_full, OUT_OF_ROOM.format(self._room))
        at = op("Minimum", op("Maximum", length, 0), last) if isinstance(length, Value) else length
        x = out_of_cell(item)
        assert is_operand(x)
        value = typed(x, wider.dtype)
        buffer = as_tensor(self._buffer.get())
        self._buffer.set(set_item(buffer, at if isinstance(at, Value) else min(at, last), value))
        self._count.set(_moved(integers.as_scalar(length), count(1)))
        if isinstance(item, Cell):
            for other in (item.root, *item.root.sharers):
                other.may_share(self._sentinel, ProgramError(_WRITTEN))

    def pop(self) -> object:
        last = self.item(-1)
        length = integers.as_scalar(self._length())
        current().fail_if(op("Less", length, 1), "this raises IndexError: pop from an empty list")
        self._count.set(_moved(length, count(-1)))
        return last

    @staticmethod
    def check_every_room() -> None:
        check_room(current().appends)

    def count_trips(self, loop: TensorLoop, results: Sequence[Value]) -> None:
        """Makes the length known after a counted loop, if every trip appends as many items."""
        at = next((at for at, x in enumerate(results) if x is self._count.content), None)
        if at is None or not isinstance(loop.count, int):
            return
        following, step = loop.following[at], 0
        while following.op == "AddV2" and following.args[1].op == "count":
            following, step = following.args[0], step + following.args[1].attr
        if following is loop.state[at]:
            self._count.replace(_moved(loop.initial[at], count(step * loop.count)))


def _moved(length: Value, step: Value) -> Value:
    return count(length.attr + step.attr) if length.op == "count" else op("AddV2", length, step)


def _by_owner(appends: Sequence[Append]) -> dict[GrowingList, list[Append]]:
    found: dict[GrowingList, list[Append]] = {}
    for one in appends:
        found.setdefault(one.owner, []).append(one)
    return found


def check_room(appends: Sequence[Append]) -> None:
    """Raises `Retrace` if a list needs a larger buffer for these appends."""
    is_short = False
    for owner, own in _by_owner(appends).items():
        if not owner.layout.is_final and (most := sum(x.most for x in own)) > owner.layout.most:
            owner.layout.most, is_short = most, True
    if is_short:
        raise Retrace


def check_types(appends: Sequence[Append]) -> None:
    """Raises unless each list's dtype is the one that NumPy would give an array of its items.

    For example, NumPy makes float64 of `[0.0, np.float32(1)]`, which a float32 buffer cannot hold.
    """
    for owner, own in _by_owner(appends).items():
        item, kinds = owner.layout.item, dict.fromkeys(x.item for x in own)
        assert item is not None
        for kind in kinds:
            is_narrowed = promote(kind.dtype, item.dtype) is not item.dtype
            if is_narrowed or not (item in kinds or owner.layout.is_final):
                raise _mixed(kind, item)
