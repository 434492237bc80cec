"""What a function computes from Python's numbers alone. Python computes it again at each call.

Compiled code has no unbounded integers, raises no ZeroDivisionError, and cannot turn complex.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from kernelmill.jit.text.lines import Literal


class Formula(NamedTuple):
    """`registers[target] = function(*registers[operands])`."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    target: int
    # The type of the result that the program was traced for.
    kind: type


class Formulas:
    """A register holds an argument, a constant or a formula's result. The arguments come first."""

    def __init__(self, arguments: Sequence[Any], seen: set[int]) -> None:
        """`seen` are the arguments whose present values the trace depends on."""
        self.values = list(arguments)
        # For each register, the arguments that it follows from.
        self.sources = [frozenset([at]) for at in range(len(arguments))]
        self.seen = seen
        self._steps: list[Formula] = []

    def computed(self, function: Callable[..., Any], operands: Iterable[Literal]) -> Literal:
        registers = tuple(
            self._add(x.value, frozenset()) if x.register is None else x.register for x in operands
        )
        sources = frozenset[int]().union(*[self.sources[at] for at in registers])
        try:
            value = function(*[self.values[at] for at in registers])
        except Exception:
            self.seen |= sources  # The function may catch it, and go another way.
            raise
        target = self._add(value, sources)
        self._steps.append(Formula(function, registers, target, type(value)))
        return Literal(value, register=target)

    def _add(self, value: Any, sources: frozenset[int]) -> int:
        self.values.append(value)
        self.sources.append(sources)
        return len(self.values) - 1

    def _varies(self, register: int | None) -> bool:
        return register is not None and not self.sources[register] <= self.seen

    def steps(self) -> tuple[Formula, ...]:
        """The formulas that each call computes. An unused one is among them, as it may raise."""
        return tuple(step for step in self._steps if self._varies(step.target))


def replay(steps: Sequence[Formula], registers: list[Any]) -> bool:
    """Fill the registers. False if the function itself would not go as it did in the trace."""
    read = registers.__getitem__
    try:
        for function, operands, target, kind in steps:
            registers[target] = value = function(*map(read, operands))
            if type(value) is not kind:
                return False
    except Exception:  # A new trace raises it at the function's own line.
        return False
    return True
