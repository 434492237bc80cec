"""The statements that a trace records, and their text."""

import ast
import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

# A value that is read once is written where it is read, while the text stays about this short.
_LONGEST_INLINED = 120


class Literal(NamedTuple):
    value: Any
    # Whether it is only computed with, so that it could as well be a bare input.
    is_operand: bool = False
    # Where the formulas keep it, if it is computed from the arguments at each call.
    register: int | None = None
    # Whether planning needs its value or its range, which an item of a table does not have.
    is_planned: bool = False


# A variable's name, or a number.
Slot = str | Literal


class Line(NamedTuple):
    """`targets = template`, in which `{0}` stands for the first slot, and so on."""

    targets: tuple[str, ...]
    template: str
    slots: tuple[Slot, ...]
    # Whether it changes an array or a variable that exists, so that nothing may move past it.
    changes: bool = False
    unpacks: bool = False


class Loop(NamedTuple):
    counter: str
    trips: int
    body: "Block"


Block = list[Line | Loop]


def lines_in(block: Sequence[Line | Loop]) -> Iterator[Line]:
    for item in block:
        yield from lines_in(item.body) if isinstance(item, Loop) else [item]


def names_read(block: Sequence[Line | Loop]) -> Iterator[str]:
    return (slot for line in lines_in(block) for slot in line.slots if isinstance(slot, str))


def with_slots(block: Block, new: Callable[[Slot], Slot]) -> Block:
    return [
        x._replace(body=with_slots(x.body, new))
        if isinstance(x, Loop)
        else x._replace(slots=tuple(map(new, x.slots)))
        for x in block
    ]


def without_dead_lines(lines: Sequence[Line]) -> list[Line]:
    needed: set[str] = set()
    kept = []
    for line in reversed(lines):
        if line.changes or not needed.isdisjoint(line.targets):
            needed.update(names_read([line]))
            kept.append(line)
    return kept[::-1]


def literal_text(number: Any) -> str:
    if isinstance(number, complex):
        return f"complex({literal_text(number.real)}, {literal_text(number.imag)})"
    if isinstance(number, float) and not math.isfinite(number):
        return {math.inf: "np.inf", -math.inf: "(-np.inf)"}.get(number, "np.nan")
    return f"({number!r})"


def text_of(block: Block) -> str:
    text = "\n".join(_printed(block, collections.Counter(names_read(block))))
    tree = ast.parse(text)
    # Variables are numbered afresh, so that a loop's text is the same for any count.
    made = {name for line in lines_in(block) for name in line.targets}
    names = [x for x in ast.walk(tree) if isinstance(x, ast.Name) and x.id in made]
    numbers: dict[str, int] = {}
    for name in sorted(names, key=lambda x: (x.lineno, x.col_offset)):
        name.id = f"t{numbers.setdefault(name.id, len(numbers))}"
    return ast.unparse(tree)  # It also drops spare brackets.


def _printed(block: Block, reads: collections.Counter[str]) -> Iterator[str]:
    waiting: dict[str, str] = {}

    def flush() -> list[str]:
        texts = [f"{name} = {text}" for name, text in waiting.items()]
        waiting.clear()
        return texts

    def slot_text(slot: Slot) -> str:
        if isinstance(slot, Literal):
            return literal_text(slot.value)
        return f"({waiting.pop(slot)})" if slot in waiting else slot

    for item in block:
        if isinstance(item, Loop):
            yield from flush()
            yield f"for {item.counter} in range({item.trips}):"
            yield from (f"    {text}" for text in _printed(item.body, reads))
            continue
        is_update = item.changes and item.template.startswith("{0}") and not item.targets
        if is_update and item.slots[0] in waiting:
            yield f"{item.slots[0]} = {waiting.pop(str(item.slots[0]))}"
        text = item.template.format(*map(slot_text, item.slots))
        is_read_once = not (item.changes or item.unpacks) and reads[item.targets[0]] == 1
        if is_read_once and len(text) - 2 * text.count("(") <= _LONGEST_INLINED:
            waiting[item.targets[0]] = text
            continue
        yield from flush() if item.changes else ()
        yield f"{', '.join(item.targets)}{',' * item.unpacks} = {text}" if item.targets else text
    yield from flush()
