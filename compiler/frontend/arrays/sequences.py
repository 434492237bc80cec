"""Python's lists, tuples and ranges, which hold arrays in their cells."""

from dataclasses import dataclass
from typing import Any

from compiler.errors import ProgramError
from compiler.frontend.arrays.cells import Cell, held, next_serial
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


class Generated(tuple[object, ...]):
    """The items of a generator expression, which only Python's own functions take."""


def contents(x: object) -> Any:
    """With each array taken out of its cell, for a function that only reads."""
    if isinstance(x, Cell):
        return x.get()
    if isinstance(x, Range):
        return items_of(x)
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
    content = x.get() if isinstance(x, Cell) else as_operand(x) if isinstance(x, Masked) else x
    if not is_operand(content) or not shape_of(content):
        raise ProgramError(f"{describe(content)} has no length, and no items")
    current().need_shapes("a length")
    return shape_of(content)[0]


def indexed(x: object, key: object) -> object:
    """`x[key]` for an array. As in NumPy, a slice goes on sharing its memory."""
    tensor = as_tensor(contents(x))
    part = get_item(tensor, key)
    if isinstance(x, Cell) and isinstance(part, Value) and part.shape and is_view(key):
        return Cell(part, x, key)
    return held(part)


def items_of(x: object) -> list[object]:
    count = length(x)
    if isinstance(x, list | tuple | str):
        current().spend(count)
        return list(x)
    current().spend(int(count) * (1 if isinstance(x, Range) else _STEPS_PER_ROW))
    if isinstance(x, Range):
        return [x.start + at * x.step for at in range(count)]
    return [indexed(x, at) for at in range(count)]
