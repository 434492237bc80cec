"""Accumulating reductions and products, the same way on both targets.

A float sum is kept as a total and a running part. After at most `LONGEST_RUN` additions the part
is settled: added to the total, and replaced by what that addition lost (Kahan's compensation).
So the error stays under 64 epsilons of the terms' magnitudes at any length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from compiler.backends.memory import Parts
from compiler.ir.loops import Nest
from compiler.ir.machine import fma, is_finite, maximum, minimum, select
from compiler.ir.rewrite import walk
from compiler.ir.tensor import Combiner, identity
from compiler.ir.value import Value, const
from compiler.math.complex.arithmetic import plain_product

LONGEST_RUN = 96

Item = TypeVar("Item")


def settle(total: Value, running: Value) -> tuple[Value, Value]:
    new_total = total + running
    lost = running - (new_total - total)
    return new_total, select(is_finite(lost), lost, 0)


def pairwise(items: Sequence[Item], merge: Callable[[Item, Item], Item]) -> Item:
    middle = len(items) // 2
    return (
        merge(pairwise(items[:middle], merge), pairwise(items[middle:], merge))
        if middle
        else items[0]
    )


def multiply_add(total: Parts, a: Parts, b: Parts) -> Parts:
    if len(total) == 2:
        re = fma(-a[1], b[1], fma(a[0], b[0], total[0]))
        return [re, fma(a[1], b[0], fma(a[0], b[1], total[1]))]
    return [total[0] + a[0] * b[0] if a[0].dtype.is_integer else fma(a[0], b[0], total[0])]


class _Reduction(NamedTuple):
    combiner: Combiner
    terms: tuple[Value, ...]

    @property
    def identity(self) -> list[Value]:
        dtype = self.terms[0].dtype
        return [identity(self.combiner, dtype), const(0, dtype)][: len(self.terms)]

    def merge(self, x: Parts, y: Parts) -> Parts:
        if self.combiner == "mul":
            return plain_product(*x, *y) if len(x) == 2 else [x[0] * y[0]]
        operation = {"add": Value.__add__, "max": maximum, "min": minimum}[self.combiner]
        return [operation(*pair) for pair in zip(x, y, strict=True)]


class Fold:
    """The reductions that one pass over the terms computes, as one flat list of values.

    Its state is that list of running values, then the total of each float sum, if it is `long`.
    """

    def __init__(self, results: list[Value], long: bool) -> None:
        self._results = results
        self._reductions = list(dict.fromkeys(_Reduction(x.attr.of, x.args) for x in results))
        self.terms = [term for reduction in self._reductions for term in reduction.terms]
        self.identity = [x for reduction in self._reductions for x in reduction.identity]
        combiners = [reduction.combiner for reduction in self._reductions for _ in reduction.terms]
        self._sums = [
            index
            for index, term in enumerate(self.terms)
            if long and combiners[index] == "add" and term.dtype.kind == "float"
        ]
        self.start = [*self.identity, *(self.identity[index] for index in self._sums)]

    def _grouped(self, values: Parts) -> dict[_Reduction, Parts]:
        remaining = iter(values)
        return {
            reduction: [next(remaining) for _ in reduction.terms] for reduction in self._reductions
        }

    def merge(self, x: Parts, y: Parts) -> Parts:
        left, right = self._grouped(x), self._grouped(y)
        return [part for one in self._reductions for part in one.merge(left[one], right[one])]

    def masked(self, terms: Parts, wanted: Value | None) -> Parts:
        if wanted is None:
            return terms
        return [select(wanted, *pair) for pair in zip(terms, self.identity, strict=True)]

    def add(self, state: Parts, terms: Parts) -> Parts:
        return [*self.merge(state, terms), *state[len(self.terms) :]]

    def settle(self, state: Parts) -> Parts:
        settled = list(state)
        for total, running in enumerate(self._sums, len(self.terms)):
            settled[total], settled[running] = settle(state[total], state[running])
        return settled

    def finish(self, state: Parts) -> Parts:
        values = list(state[: len(self.terms)])
        for total, running in enumerate(self._sums, len(self.terms)):
            values[running] = state[total] + state[running]
        return values

    def results(self, values: Parts) -> dict[Value, Value]:
        """What each `reduce` of the body stands for, once `values` cover all the terms."""
        grouped = self._grouped(values)
        return {x: grouped[_Reduction(x.attr.of, x.args)][x.attr.part] for x in self._results}


def passes(nest: Nest, long: bool) -> list[Fold]:
    """One fold for each pass: a reduction comes after those that its terms are made from."""
    level: dict[Value, int] = {}
    for value in walk([*nest.results, *nest.anchors]):
        level[value] = functools.reduce(max, (level[x] for x in value.args), 0) + (
            value.op == "reduce"
        )
    reductions = nest.find("reduce")
    numbers = sorted({level[x] for x in reductions})
    return [Fold([x for x in reductions if level[x] == number], long) for number in numbers]
