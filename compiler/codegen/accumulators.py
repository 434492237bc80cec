"""Accumulating reductions and products, the same way on both targets.

A float sum is kept as a total and a running part. After at most `LONGEST_RUN` additions the part
is compensated: added to the total, and replaced by what that addition lost (Kahan's compensation).
So the error stays under 64 epsilons of the terms' magnitudes at any length.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from compiler.codegen.emitter import Emitter, State
from compiler.codegen.memory import Parts
from compiler.codegen.reductions import Checked, Plain, reduction_of
from compiler.ir.loops import Nest
from compiler.ir.machine import fma, is_finite, select
from compiler.ir.rewrite import walk
from compiler.ir.value import Value

LONGEST_RUN = 96

Item = TypeVar("Item")


def compensate(total: Value, running: Value) -> tuple[Value, Value]:
    """One step of Kahan's summation: the new total, and what rounding lost from it."""
    new_total = total + running
    lost = running - (new_total - total)
    return new_total, select(is_finite(lost), lost, 0)


def pairwise(items: Sequence[Item], merge: Callable[[Item, Item], Item]) -> Item:
    """The items merged as a balanced tree, which keeps chains of dependent steps short."""
    middle = len(items) // 2
    return (
        merge(pairwise(items[:middle], merge), pairwise(items[middle:], merge))
        if middle
        else items[0]
    )


def masked_terms(terms: Parts, wanted: Value | None, identity: Parts) -> Parts:
    """The terms, with the identity in the lanes that are not wanted."""
    if wanted is None:
        return terms
    return [select(wanted, *pair) for pair in zip(terms, identity, strict=True)]


def multiply_add(total: Parts, a: Parts, b: Parts) -> Parts:
    """`total + a * b`, for real, complex or integer elements."""
    if len(total) == 2:
        re = fma(-a[1], b[1], fma(a[0], b[0], total[0]))
        return [re, fma(a[1], b[0], fma(a[0], b[1], total[1]))]
    return [total[0] + a[0] * b[0] if a[0].dtype.is_integer else fma(a[0], b[0], total[0])]


class Accumulator:
    """The reductions that one pass over the terms computes, as one flat list of values.

    Its state is that list of running values. If the pass is `long`, the total of each float sum
    follows them.
    """

    def __init__(self, reductions: Iterable[Plain], long: bool, anchors: Parts = ()) -> None:
        self._anchors, self._long = anchors, long
        self._reductions = list(dict.fromkeys(reductions))
        self.terms = [term for reduction in self._reductions for term in reduction.terms]
        self.identity = [x for reduction in self._reductions for x in reduction.identity]
        combiners = [reduction.combiner for reduction in self._reductions for _ in reduction.terms]
        self._sums = [
            index
            for index, term in enumerate(self.terms)
            if long and combiners[index] == "add" and term.dtype.kind == "float"
        ]
        self.start = [*self.identity, *(self.identity[index] for index in self._sums)]

    def grouped(self, values: Parts) -> dict[Plain, Parts]:
        """A flat list of values, cut into those of each reduction."""
        remaining = iter(values)
        return {
            reduction: [next(remaining) for _ in reduction.terms] for reduction in self._reductions
        }

    def merge(self, x: Parts, y: Parts) -> Parts:
        left, right = self.grouped(x), self.grouped(y)
        return [part for one in self._reductions for part in one.merge(left[one], right[one])]

    def masked(self, terms: Parts, wanted: Value | None) -> Parts:
        return masked_terms(terms, wanted, self.identity)

    def add(self, state: Parts, terms: Parts) -> Parts:
        return [*self.merge(state, terms), *state[len(self.terms) :]]

    def compensate(self, state: Parts) -> Parts:
        compensated = list(state)
        for total, running in enumerate(self._sums, len(self.terms)):
            compensated[total], compensated[running] = compensate(state[total], state[running])
        return compensated

    def finish(self, state: Parts) -> Parts:
        """The running values, with each float sum's total added back."""
        values = list(state[: len(self.terms)])
        for total, running in enumerate(self._sums, len(self.terms)):
            values[running] = state[total] + state[running]
        return values

    def results(
        self,
        out: Emitter,
        values: Parts,
        again: Callable[["Accumulator"], Parts],
        mask: Value | None,
    ) -> dict[Value, Value]:
        """What each `reduce` of the body stands for, once `values` cover all the terms.

        If a lane in `mask` has overflowed or underflowed, `again` is given a second accumulator,
        with which it passes over the terms once more.
        """
        found = self.grouped(values)
        checked = [one for one in self._reductions if isinstance(one, Checked)]

        def recovered() -> State:
            accumulator = Accumulator([one.second_pass for one in checked], self._long)
            second = accumulator.grouped(again(accumulator))
            return [
                x for one in checked for x in one.recovered(found[one], second[one.second_pass])
            ]

        if checked:
            usual = [x for one in checked for x in one.usual(found[one])]
            left_range = functools.reduce(
                operator.or_, (one.is_out_of_range(found[one]) for one in checked)
            )
            left_range = left_range if mask is None else left_range & mask
            lanes = out.lanes_of(left_range, *values)
            merged = iter(
                out.when(out.vote(left_range), recovered, lambda: usual, lanes, likely=False)
            )
            found |= {one: [next(merged) for _ in one.usual(found[one])] for one in checked}
        places = zip(self._anchors, map(reduction_of, self._anchors), strict=True)
        return {anchor: found[reduction][index] for anchor, (reduction, index) in places}


def passes(nest: Nest, long: bool) -> list[Accumulator]:
    """An accumulator for each pass over the terms of a `scalar` nest."""
    return [
        Accumulator([reduction_of(x)[0] for x in group], long, group) for group in by_pass(nest)
    ]


def by_pass(nest: Nest) -> list[list[Value]]:
    """The reductions of each pass: a reduction comes after those that its terms are made from."""
    level: dict[Value, int] = {}
    for value in walk([*nest.results, *nest.anchors]):
        level[value] = functools.reduce(max, (level[x] for x in value.args), 0) + (
            value.op == "reduce"
        )
    reductions = nest.find("reduce")
    numbers = sorted({level[x] for x in reductions})
    return [[x for x in reductions if level[x] == number] for number in numbers]
