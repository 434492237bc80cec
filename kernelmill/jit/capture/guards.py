"""Guards, which each call runs to see that what a trace has read is still as it was."""

import operator
import types
from collections.abc import Callable
from typing import Any

CallGuard = Callable[[], bool]

MISSING = object()


def cell_content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def cell_holds(cell: types.CellType, value: object) -> bool:
    return cell_content(cell) is value


def same_items(container: Any) -> CallGuard:
    """A guard that the container holds the very objects that it holds now."""

    def items() -> list[object]:
        return [*container, *container.values()] if isinstance(container, dict) else [*container]

    before = items()
    return lambda: len(now := items()) == len(before) and all(map(operator.is_, now, before))


def no_new_members(kind: type) -> CallGuard:
    """A guard that the class gains no member, which could hide one that it inherits."""
    members = vars(kind)
    # Copying an instance, as a trace does, adds `__slotnames__` to its class.
    count = len(members) - ("__slotnames__" in members)
    return lambda: len(members) - ("__slotnames__" in members) == count
