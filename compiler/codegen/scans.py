"""Carrying a scan from some terms to the next, the same way on both targets.

A float sum is carried as a total and what its last addition lost (Kahan's compensation), so its
error does not grow with the length.
"""

from collections.abc import Callable, Sequence

from compiler.codegen.accumulators import compensate, masked_terms
from compiler.codegen.body import KernelBody, Out, Point
from compiler.codegen.memory import Parts
from compiler.codegen.reductions import CheckedProduct, Plain, narrowed_exponent
from compiler.ir.hlo.tensor import Combiner
from compiler.ir.loops import Nest
from compiler.ir.value import Value, const

# A lane scan takes each lane's term, and gives each lane's running result and that of all the
# lanes.
LaneScan = Callable[["Carry", Parts], tuple[Parts, Parts]]


class Carry:
    """One scan of a `scalar` nest, whose `anchors` are the nodes for the parts of its result."""

    def __init__(
        self, combiner: Combiner, is_scaled: bool, operands: Parts, anchors: Sequence[Value]
    ) -> None:
        self.anchors, half = anchors, len(operands) // 2
        start, reduction = (
            _reduction(combiner, is_scaled, x) for x in (operands[:half], operands[half:])
        )
        self.starts, self.terms, self.merge = start.terms, reduction.terms, reduction.merge
        self.is_float_sum = combiner == "add" and self.terms[0].dtype.kind == "float"
        self.losses = [const(-0.0, x.dtype) for x in self.terms if self.is_float_sum]
        self.identity = self.losses or reduction.identity

    def masked(self, terms: Parts, wanted: Value | None) -> Parts:
        return masked_terms(terms, wanted, self.identity)

    def advance(
        self, state: Parts, groups: Sequence[Parts], across: LaneScan
    ) -> tuple[list[Parts], Parts]:
        """The results for successive groups of lanes, and the state after them."""
        totals, losses = state[: len(self.terms)], state[len(self.terms) :]
        prefixes, so_far = [], None
        for terms in groups:
            prefix, whole = across(self, terms)
            prefixes.append(self.merge(so_far, prefix) if so_far else prefix)
            so_far = self.merge(so_far, whole) if so_far else whole
        assert so_far
        if not self.is_float_sum:
            return [self.merge(totals, x) for x in prefixes], self.merge(totals, so_far)
        pairs = list(map(compensate, totals, self.merge(losses, so_far)))
        results = [self.merge(totals, self.merge(losses, x)) for x in prefixes]
        return results, [pair[side] for side in (0, 1) for pair in pairs]

    def named(self, result: Parts) -> dict[Value, Value]:
        """The value of each of the scan's anchors, given the parts of one result."""
        return {
            x: narrowed_exponent(result[-1], x.dtype)
            if x.attr.of == "mul.scale"
            else result[x.attr.part]
            for x in self.anchors
        }


def _reduction(combiner: Combiner, is_scaled: bool, operands: Parts) -> Plain:
    if is_scaled:
        return CheckedProduct.of(operands[:-1], operands[-1:]).second_pass
    return Plain(combiner, tuple(operands))


def carries(nest: Nest) -> list[Carry]:
    """The scans of a nest, each after those that its terms are made from."""
    found: dict[tuple[Combiner, bool, Parts], list[Value]] = {}
    for anchor in nest.find("scan"):
        combiner, _, result = anchor.attr.of.partition(".")
        found.setdefault((combiner, bool(result), anchor.args), []).append(anchor)
    return [Carry(*key, anchors) for key, anchors in found.items()]


def first_state(body: KernelBody[Out], scans: Sequence[Carry], point: Point) -> list[Value]:
    """The states of all the scans, one after another, at the first place of a range."""
    return [x for one in scans for x in (*body.instantiate(one.starts, point), *one.losses)]


def states_of(scans: Sequence[Carry], state: Parts) -> list[Parts]:
    """A flat state, cut into that of each scan."""
    rest = iter(state)
    return [[next(rest) for _ in (*one.terms, *one.losses)] for one in scans]
