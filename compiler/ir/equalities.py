"""Writing symbols in terms of others, where a trace's guards have found them to be equal.

Index analysis reads only formulas. It cannot see that a size is 3, or the sum of two others, if
nothing but a guard says so.
"""

import math

from compiler.ir.sizes import SizeTrace, Symbolic


class Equalities:
    """The symbols that a trace's `==` guards define in terms of others."""

    def __init__(self, trace: SizeTrace) -> None:
        self._trace = trace
        # By the number of each symbol that is replaced.
        self.formulas: dict[int, int] = {}
        for size, relation, _ in trace.guards:
            if relation == "==" and isinstance(zero := self.rewritten(size), Symbolic):
                self._solve(zero)

    def rewritten(self, size: int) -> int:
        if not isinstance(size, Symbolic):
            return size
        return sum(
            factor * math.prod(map(self._atom, monomial)) for monomial, factor in size.terms.items()
        )

    def _atom(self, number: int) -> int:
        if number in self.formulas:
            return self.rewritten(self.formulas[number])
        return self._trace.size({(number,): 1})

    def _solve(self, zero: Symbolic) -> None:
        """Solves `zero == 0` for the latest symbol that needs no division or subtraction."""
        terms, atoms = zero.terms, self._trace.atoms
        numbers = [number for monomial in terms for number in monomial]
        if any(atoms[number].function != "symbol" for number in numbers):
            return
        for number in sorted(numbers, reverse=True):
            if numbers.count(number) == 1 and (factor := terms.get((number,))):
                others = {key: x for key, x in terms.items() if key != (number,)}
                is_sum = all(x * factor < 0 for key, x in others.items() if key)
                if is_sum and all(x % factor == 0 for x in others.values()):
                    solved = {key: -x // factor for key, x in others.items()}
                    self.formulas[number] = self._trace.size(solved)
                    return
