"""How numbers that are not written in the text reach it: by name, by a stride, or in a table."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelmill.jit.formulas import Formulas
from kernelmill.jit.lines import Block, Line, Literal, Slot, lines_in, names_read, with_slots

# Up to here, a formula of whole numbers is exact in float64 too.
_LARGEST_STRIDED = 2**52


class Tables:
    def __init__(self, formulas: Formulas, new_name: Callable[[str], str]) -> None:
        self._formulas, self._new_name = formulas, new_name
        # A loop has one table for each type of number, with a row for each series of them.
        self._names: dict[tuple[str, type], str] = {}
        self._rows: dict[str, list[Sequence[Literal]]] = {}
        # These become steps only if their loop is kept.
        self._strides: dict[Slot, Sequence[Literal]] = {}
        # The register of each input that is made here.
        self.registers: dict[str, int] = {}

    def by_counter(self, series: Sequence[Literal], counter: str, name: str) -> Line | None:
        """The line that gives each trip of a loop its number, if there is one."""
        numbers = [x.value for x in series]
        if type(numbers[0]) is int:
            first, stride = numbers[0], _stride(*numbers)
            varies = any(self._formulas.varies(x.register) for x in series)
            if stride is not None and varies:
                self._strides[f"{name}_stride"] = series
                slots = counter, f"{name}_stride", series[0]._replace(is_planned=True)
                return Line((name,), "{0} * {1} + {2}", slots)
            if stride is not None:
                template = "{0}" + f" * {stride}" * (stride != 1) + f" + {first}" * (first != 0)
                return Line((name,), template, (counter,))
            if any(abs(x.value) >= 2**63 or x.is_planned for x in series):
                return None
        table, row = self._add_row(counter, series)
        return Line((name,), f"{{0}}[{row}, {{1}}].item()", (table, counter))

    def _add_row(self, counter: str, series: Sequence[Literal]) -> tuple[str, int]:
        key = counter, type(series[0].value)
        if key not in self._names:
            self._names[key] = self._new_name(f"{key[1].__name__}s_{counter}".rstrip("_"))
        rows = self._rows.setdefault(self._names[key], [])
        rows.append(series)
        return self._names[key], len(rows) - 1

    def with_inputs(self, block: Block, room: int) -> Block:
        """The block with an input for each computed number. There is `room` for so many inputs."""
        strides: dict[Slot, Slot] = {
            name: self._formulas.computed(_stride, self._strides[name])._replace(is_planned=True)
            for name in names_read(block)
            if name in self._strides
        }
        block = with_slots(block, lambda x: strides.get(x, x))
        slots = [x for line in lines_in(block) for x in line.slots if isinstance(x, Literal)]
        numbers = {x.register: x for x in slots if x.register is not None}
        planned = {x.register for x in slots if x.is_planned}
        is_crowded = len(numbers) + len(self._rows.keys() & set(names_read(block))) > room
        names: dict[int | None, Slot] = {}
        reads: Block = []
        for register, x in numbers.items():
            if not is_crowded:
                names[register] = name = self._new_name("number")
                self.registers[name] = register
            elif type(x.value) is int and (register in planned or abs(x.value) >= 2**63):
                self._formulas.seen |= self._formulas.sources[register]
            else:
                table, row = self._add_row("", [x])
                names[register] = name = f"t_{register}"
                reads.append(Line((name,), f"{{0}}[{row}, 0].item()", (table,)))
        block = reads + with_slots(
            block, lambda x: names.get(x.register, x) if isinstance(x, Literal) else x
        )
        for name in self._rows.keys() & set(names_read(block)):
            rows = self._rows[name]
            build = functools.partial(_table, len(rows), type(rows[0][0].value))
            self._formulas.computed(build, itertools.chain(*rows))
            self.registers[name] = len(self._formulas.values) - 1
        return block


def _stride(*numbers: int) -> int | None:
    stride = numbers[1] - numbers[0]
    is_even = all(y - x == stride for x, y in itertools.pairwise(numbers))
    return stride if is_even and max(map(abs, numbers)) <= _LARGEST_STRIDED else None


def _table(rows: int, kind: type, *numbers: Any) -> Any:
    return np.array(numbers, kind).reshape(rows, -1)
