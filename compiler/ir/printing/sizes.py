"""Printing sizes as straight-line code, for a plan's exported C."""

import abc
from collections.abc import Sequence

from compiler.ir.sizes import LEAST_SYMBOL, Function, SizeTrace, Symbolic


class SizePrinter(abc.ABC):
    """Each formula is defined once, when it is first needed. A subclass supplies the syntax."""

    def __init__(self, trace: SizeTrace) -> None:
        self.trace = trace
        self.lines: list[str] = []
        self._sizes: dict[int, str] = {}
        self._atoms: dict[int, str] = {}

    @abc.abstractmethod
    def definition(self, name: str, formula: str) -> str: ...

    @abc.abstractmethod
    def refusal(self, condition: str) -> str:
        """A statement that leaves the code unless the condition holds."""

    @abc.abstractmethod
    def function(self, function: Function, operands: Sequence[str]) -> str: ...

    def product(self, factors: Sequence[str]) -> str:
        return " * ".join(factors)

    def number(self, number: int) -> str:
        return str(number)

    def check(self, sizes: Sequence[int]) -> None:
        """Bind the symbols among the traced `sizes` to the array `sizes`, then test each guard."""
        for place, size in enumerate(sizes):
            given = f"sizes[{place}]"
            if isinstance(size, Symbolic) and id(size) not in self._sizes:
                (((number,), _),) = size.terms.items()
                self._sizes[id(size)] = self._atoms[number] = name = self._define(given)
                self.lines.append(self.refusal(f"{name} >= {LEAST_SYMBOL}"))
            else:
                self.lines.append(self.refusal(f"{given} == {self.size(size)}"))
        for guard in self.trace.guards:
            self.lines.append(self.refusal(f"{self.size(guard.size)} {guard.relation} 0"))

    def size(self, size: int) -> str:
        if not isinstance(size, Symbolic):
            return self.number(size)
        if id(size) not in self._sizes:
            products = []
            for monomial, factor in size.terms.items():
                coefficient = [self.number(factor)] * (factor != 1 or not monomial)
                products.append(self.product([*map(self._atom, monomial), *coefficient]))
            self._sizes[id(size)] = self._define(" + ".join(products))
        return self._sizes[id(size)]

    def _atom(self, number: int) -> str:
        for needed in self.trace.needed_for(number, self._atoms):
            atom = self.trace.atoms[needed]
            function, operands = atom.function, list(map(self.size, atom.operands))
            assert not callable(function), "an export's trace takes no functions"
            self._atoms[needed] = self._define(self.function(function, operands))
        return self._atoms[number]

    def _define(self, formula: str) -> str:
        if formula.isidentifier():
            return formula
        name = f"v{len(self.lines)}"
        self.lines.append(self.definition(name, formula))
        return name
