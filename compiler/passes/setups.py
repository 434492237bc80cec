"""What depends on a model's weights alone is computed once, by set-ups, and then is an input.

A device keeps a set-up's result in place of the weights, so one that is much larger is not made.

    y = x @ pack(w * s)    ->    set-up: p = pack(w * s)
                                 y = x @ p
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from compiler.ir.hlo.flow import FLOW, parameter
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import has_symbols
from compiler.ir.value import Value
from compiler.passes.fusion.fuse import source_of

# A result may be this much larger than its sources, unless it is a product's operand.
_MOST_GROWTH = 1.25
_SMALL_BYTES = 64 * 1024


class Hoisted(NamedTuple):
    """A formula whose input `i` is the program's input `sources[i]`."""

    formula: Value
    sources: tuple[int, ...]


class Constants:
    """The values that are the same in every call, whatever its sizes."""

    def __init__(self, positions: Collection[int]) -> None:
        self.positions = positions
        self._known: dict[Value, bool] = {}

    def __contains__(self, value: object) -> bool:
        if not (self.positions and isinstance(value, Value)):
            return False
        for x in walk([value], self._known):
            is_fixed = not (x.op in FLOW or has_symbols(x.shape) or has_symbols(x.attr))
            is_given = x.op != "input" or x.attr in self.positions
            self._known[x] = is_fixed and is_given and all(self._known[arg] for arg in x.args)
        return self._known[value]


def hoist(
    outputs: Sequence[Value], constants: Constants, first_position: int
) -> tuple[Sequence[Value], list[Hoisted]]:
    """The outputs, reading each set-up's result as a further input, and those set-ups."""
    if not constants.positions:
        return outputs, []
    hoisted: dict[Value, Hoisted] = {}

    def operands(value: Value) -> Sequence[Value]:
        if value not in constants or not value.args or source_of(value) is not value:
            return value.args
        sources = [x for x in walk([value]) if x.op == "input"]
        most_bytes = _MOST_GROWTH * sum(x.nbytes for x in sources) + _SMALL_BYTES
        if not sources or (value.op != "copy" and value.nbytes > most_bytes):
            return value.args if sources and value.op != "result" else ()
        (formula,) = substitute([value], {x: parameter(at, x) for at, x in enumerate(sources)})
        hoisted[value] = Hoisted(formula, tuple(x.attr for x in sources))
        return ()

    walk(outputs, children=operands)
    inputs = {value: parameter(at, value) for at, value in enumerate(hoisted, first_position)}
    return substitute(outputs, inputs), list(hoisted.values())
