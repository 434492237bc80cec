"""What a name is bound to where paths meet, and which memory its arrays may then share."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from compiler.frontend.arrays.cells import Cell
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.sequences import PythonList
from compiler.frontend.arrays.untyped import Operand, is_operand
from compiler.frontend.tracing import MustUnroll, current
from compiler.ir.value import Value


class MaybeBound:
    """A variable that has a value only if a bool is true. Reading it otherwise fails the run."""

    def __init__(self, value: object, is_bound: Value, cause: str) -> None:
        self.value, self.is_bound, self.cause = value, is_bound, cause


class Unreadable:
    """A variable whose type differs between paths. That is an error only if it is read."""

    def __init__(self, flow: Hashable, reason: str) -> None:
        self.error = MustUnroll(flow, reason, may_peel=True)


class Leaf(NamedTuple):
    """An array or a number within a variable, as it is at one moment."""

    content: Operand
    cell: Cell | None = None

    @property
    def memory(self) -> frozenset[Cell]:
        """The arrays that a write to this one may change."""
        return frozenset(() if self.cell is None else (self.cell.root, *self.cell.root.sharers))

    def shares(self, other: "Leaf") -> bool:
        return other.cell is not None and other.cell.root in self.memory


class Snapshot(NamedTuple):
    """A variable at one moment, flattened into its arrays and numbers."""

    # The nesting of lists and tuples, and what in them is neither an array nor a number.
    layout: object
    leaves: list[Leaf]

    @classmethod
    def of(cls, value: object) -> "Snapshot":
        if isinstance(value, Cell):
            return cls(None, [Leaf(value.get(), value)])
        if is_operand(value):
            return cls(None, [Leaf(value)])
        if isinstance(value, TracedList):
            for flow, began in current().bodies[-1:]:
                if value.serial > began:
                    raise MustUnroll(flow, "a list that grows in it is used after it")
        if not isinstance(value, list | tuple):
            return cls(_Fixed(value), [])
        current().spend(len(value))
        items = [cls.of(item) for item in value]
        layout = isinstance(value, list), tuple(item.layout for item in items)
        return cls(layout, [leaf for item in items for leaf in item.leaves])


class _Fixed:
    """An item that is neither an array nor a number, and so must be the same on every path."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Fixed):
            return False
        return other.value is self.value or (type(self.value) is str and other.value == self.value)


def unflattened(layout: object, leaves: Iterator[object]) -> object:
    """The inverse of `Snapshot.of`, with new leaves."""
    if not isinstance(layout, tuple):
        return layout.value if isinstance(layout, _Fixed) else next(leaves)
    is_list, layouts = layout
    items = [unflattened(item, leaves) for item in layouts]
    return PythonList(items) if is_list else tuple(items)


def has_older_list(value: object, serial: int) -> bool:
    if isinstance(value, list) and getattr(value, "serial", -1) < serial:
        return True
    return isinstance(value, list | tuple) and any(has_older_list(x, serial) for x in value)


def has_newer_traced_list(value: object, serial: int) -> bool:
    if isinstance(value, list | tuple):
        return any(has_newer_traced_list(x, serial) for x in value)
    return isinstance(value, TracedList) and value.serial > serial


def link_sharers(
    cells: Sequence[Cell | None],
    paths: Sequence[Sequence[Leaf | None]],
    began: int,
    read_error: Exception,
) -> None:
    """Marks what each new cell may share memory with: whatever its leaf does, on any path.

    Arrays with serial numbers before `began` still exist. The others were local to a path.
    """
    for leaves in paths:
        pairs = [(x, leaf) for x, leaf in zip(cells, leaves, strict=True) if x and leaf]
        current().spend(len(pairs) ** 2)
        for cell, leaf in pairs:
            older = [x for x in leaf.memory if x.serial < began]
            for other in (*older, *(x for x, y in pairs if leaf.shares(y))):
                cell.may_share(other, read_error)
