"""The statements that a trace records, and their text."""

import ast
import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernelmill.jit.text.names import with_final_names

# A value that is read once is written where it is read, while the text stays about this short.
_LONGEST_INLINED = 120

# A file, and a line in it.
Place = tuple[str, int]


class Literal(NamedTuple):
    value: Any
    # Whether it decides no shape or axis, so that it could as well be an input.
    is_operand: bool = False
    # Its register, if it is computed from the arguments at each call.
    register: int | None = None
    # Whether planning needs its value or its range, so that it cannot be passed in an array.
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
    # Whether its result is a tuple, with a target for each item.
    unpacks: bool = False
    # Where the user wrote it. A block has a place for each of its statements.
    places: tuple[Place, ...] = ()
    # Whether the template is a loop or a branch, which assigns to the targets itself.
    is_block: bool = False
    # What it counts as against the limit on an expression's ops.
    ops: int = 1
    # The memory that it writes to, as the front end has it.
    writes: tuple[object, ...] = ()


class Text(NamedTuple):
    expr: str
    # Where the user wrote each statement, by the number of its line in the text.
    places: dict[int, Place]


def names_read(lines: Sequence[Line]) -> Iterator[str]:
    return (slot for line in lines for slot in line.slots if isinstance(slot, str))


def with_slots(lines: Sequence[Line], new: Callable[[Slot], Slot]) -> list[Line]:
    return [x._replace(slots=tuple(map(new, x.slots))) for x in lines]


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


def statements_in(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements and all that are nested in them, in the order of their text."""
    for statement in body:
        yield statement
        yield from statements_in(
            [*getattr(statement, "body", ()), *getattr(statement, "orelse", ())]
        )


def text_of(lines: Sequence[Line], is_strict: bool) -> Text:
    printed = [("import strict", (None,))] * is_strict + [*_printed(lines)]
    made = {name for line in lines for name in line.targets}
    numbers: dict[str, int] = {}

    def renumbered(match: re.Match[str]) -> str:
        name = match[0]
        return f"t{numbers.setdefault(name, len(numbers))}" if name in made else name

    text = re.sub(r"\bt\d+_\d+\b", renumbered, "\n".join(text for text, _ in printed))
    text = ast.unparse(ast.parse(with_final_names(text)))  # This drops spare brackets.
    text = "\n".join(filter(None, text.split("\n")))
    places = itertools.chain(*(places for _, places in printed))
    pairs = zip(statements_in(ast.parse(text).body), places, strict=True)
    return Text(text, {statement.lineno: place for statement, place in pairs if place})


def _printed(lines: Sequence[Line]) -> Iterator[tuple[str, Sequence[Place | None]]]:
    """Each statement's text and places, with the values that are read once written inline.

    A statement holds only what one of the user's lines has computed, so an error can name that.
    """
    reads = collections.Counter(names_read(lines))
    waiting: dict[str, str] = {}
    place: Place | None = None

    def flush() -> list[tuple[str, Sequence[Place | None]]]:
        texts: list[Any] = [(f"{name} = {text}", [place]) for name, text in waiting.items()]
        waiting.clear()
        return texts

    def slot_text(slot: Slot) -> str:
        if isinstance(slot, Literal):
            return literal_text(slot.value)
        return f"({waiting.pop(slot)})" if slot in waiting else slot

    for line in lines:
        if line.is_block or (line.places and line.places[0] != place):
            yield from flush()
        place = line.places[0] if line.places else place
        is_update = line.changes and line.template.startswith("{0}") and not line.targets
        if is_update and line.slots[0] in waiting:
            yield f"{line.slots[0]} = {waiting.pop(str(line.slots[0]))}", [place]
        text = line.template.format(*map(slot_text, line.slots))
        is_read_once = not (line.changes or line.unpacks) and reads[line.targets[0]] == 1
        if line.is_block:
            yield text, line.places
        elif is_read_once and len(text) - 2 * text.count("(") <= _LONGEST_INLINED:
            waiting[line.targets[0]] = text
        else:
            yield from flush() if line.changes else ()
            head = f"{', '.join(line.targets)}{',' * line.unpacks} = " * bool(line.targets)
            yield head + text, [place]
    yield from flush()
