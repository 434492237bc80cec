"""Indexing lists, and their methods `append`, `extend` and `pop`."""

from typing import Any

from compiler.errors import Failure, ProgramError
from compiler.frontend.arrays.arguments import known_int
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.sequences import contents, items_of
from compiler.frontend.expression.growth import CHANGING, Growth
from compiler.frontend.functions.table import Function


def position(key: object, length: int) -> Any:
    """The key of a list as an int or a slice of ints, which must be known when planning."""
    what = "the index of a list"
    if isinstance(key, slice):
        bounds = [
            x if x is None else int(known_int(x, what)) for x in (key.start, key.stop, key.step)
        ]
        if bounds[2] == 0:
            raise ProgramError("a slice's step cannot be 0")
        return slice(*bounds)
    if not -length <= (at := int(known_int(key, what))) < length:
        raise Failure(f"index {at} is out of range for {length} items")
    return at


def of_python_list(owner: list[object], name: str, growth: Growth) -> Function:
    def append(item: object) -> None:
        growth.resizing(owner)
        owner.append(item)

    def extend(items: object) -> None:
        growth.resizing(owner)
        owner.extend(items_of(items))

    def pop(index: object = -1) -> object:
        growth.resizing(owner)
        return owner.pop(position(known_int(contents(index), "pop's index"), len(owner)))

    define: Any = {"append": append, "extend": extend, "pop": pop}[name]
    return Function(name, define, elementwise=True, keeps_cells=True)


def extend(owner: TracedList, items: object) -> None:
    for item in items_of(items):
        owner.append(item)


def of_traced_list(owner: TracedList, name: str) -> Function:
    if name not in CHANGING:
        raise ProgramError(f"a list that grows has only the methods {', '.join(CHANGING)}")
    define: Any = (lambda items: extend(owner, items)) if name == "extend" else getattr(owner, name)
    return Function(name, define, elementwise=True, keeps_cells=True)
