"""A whole number as a sum of scalars, each times a constant, so that two can be compared."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from compiler.ir.rewrite import walk
from compiler.ir.value import Value


class Linear(NamedTuple):
    terms: Mapping[Value, int]
    offset: int = 0

    def plus(self, other: "Linear", scale: int = 1) -> "Linear":
        added = {x: self.terms.get(x, 0) + factor * scale for x, factor in other.terms.items()}
        terms = {x: factor for x, factor in {**self.terms, **added}.items() if factor}
        return Linear(terms, self.offset + other.offset * scale)

    def times(self, scale: int) -> "Linear":
        return ZERO.plus(self, scale)


ZERO = Linear({})

# What a value is in terms of its operands: "add", "sub", "neg" or "mul" of them, "same" as its
# first, a number, or None if it is none of those.
Meaning = Callable[[Value], str | int | None]


def _machine_meaning(value: Value) -> str | int | None:
    if value.op == "const":
        return int(value.number)
    return value.op if value.op in ("add", "sub", "neg", "mul") else None


def linear(root: Value, meaning: Meaning = _machine_meaning) -> Linear:
    """`root` as a linear form. Whatever is not a sum, or a product with a constant, is a term."""

    def operands(value: Value) -> tuple[Value, ...]:
        word = meaning(value)
        return () if not isinstance(word, str) else value.args[:1] if word == "same" else value.args

    forms: dict[Value, Linear] = {}
    for value in walk([root], children=operands):
        match meaning(value), [forms[x] for x in operands(value)]:
            case "same", [x]:
                forms[value] = x
            case "add" | "sub" as word, [x, y]:
                forms[value] = x.plus(y, 1 if word == "add" else -1)
            case "neg", [x]:
                forms[value] = x.times(-1)
            case "mul", [x, y] if not (x.terms and y.terms):
                forms[value] = x.times(y.offset) if x.terms else y.times(x.offset)
            case number, _ if number is not None and not isinstance(number, str):
                forms[value] = Linear({}, number)
            case _:
                forms[value] = Linear({value: 1})
    return forms[root]
