"""Which of a trace's numbers are inputs of its text, so that other values compile nothing."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from kernelmill.jit.text.formulas import Formulas
from kernelmill.jit.text.lines import Line, Literal, Slot, with_slots

_MOST_REMEMBERED_FORMS = 64


def with_computed_inputs(
    lines: list[Line], formulas: Formulas, room: int, new_name: Callable[[str], str]
) -> tuple[list[Line], dict[str, int]]:
    """The lines with an input for each number that Python computes, and those inputs' registers.

    If the text has no `room` for so many inputs, the numbers of each type share one array.
    """
    slots = [x for line in lines for x in line.slots if isinstance(x, Literal)]
    numbers = {x.register: x for x in slots if x.register is not None}
    if len(numbers) <= room:
        names: dict[int | None, Slot] = {register: new_name("number") for register in numbers}
        registers = {str(names[register]): register for register in numbers}
        return with_slots(
            lines, lambda x: names.get(x.register, x) if isinstance(x, Literal) else x
        ), registers
    planned = {x.register for x in slots if x.is_planned}
    tables: dict[type, tuple[str, list[Literal]]] = {}
    items: dict[int | None, Line] = {}
    for register, x in numbers.items():
        if type(x.value) is int and (register in planned or abs(x.value) >= 2**63):
            formulas.seen |= formulas.sources[register]
            continue
        name, table = tables.get(kind := type(x.value)) or (new_name("numbers"), [])
        tables[kind] = name, table
        items[register] = Line((), f"{{0}}[{len(table)}].item()", (name,), ops=2)
        table.append(x)
    registers = {}
    for kind, (name, table) in tables.items():
        formulas.computed(functools.partial(_table, kind), table)
        registers[name] = len(formulas.values) - 1
    found: list[Line] = []
    for line in lines:
        own = list(line.slots)
        for at, slot in enumerate(own):
            if isinstance(slot, Literal) and slot.register in items:
                own[at] = name = f"t{len(found)}_00"
                found.append(items[slot.register]._replace(targets=(name,), places=line.places[:1]))
        found.append(line._replace(slots=tuple(own)))
    return found, registers


def _table(kind: type, *numbers: Any) -> Any:
    return np.array(numbers, kind)


class LiteralHistory:
    """Turns a number that has differed between traces into an input, so that it compiles once."""

    def __init__(self) -> None:
        # For the lines of each earlier trace, each number's text, or None if it has differed.
        self._steady: dict[tuple[str, ...], list[str | None]] = {}

    def with_inputs(self, lines: list[Line], room: int, add: Callable[[Any], str]) -> list[Line]:
        """The lines with an input, which `add` names, for each number that has differed."""
        form = tuple(line.template for line in lines)
        numbers = [repr(x.value) for line in lines for x in line.slots if _is_operand(x)]
        before = self._steady.get(form, numbers)
        steady = [x if x == y else None for x, y in itertools.zip_longest(numbers, before)][
            : len(numbers)
        ]
        if len(self._steady) >= _MOST_REMEMBERED_FORMS:
            self._steady.clear()
        self._steady[form] = steady
        if not 0 < steady.count(None) <= room:
            return lines
        flags = iter(steady)
        return with_slots(
            lines, lambda x: add(x.value) if _is_operand(x) and next(flags) is None else x
        )


def _is_operand(slot: object) -> TypeGuard[Literal]:
    return isinstance(slot, Literal) and slot.is_operand
