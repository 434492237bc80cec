"""A long reduction becomes two: partial results that are computed side by side, and theirs."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.ir.rewrite import rewrite, walk
from compiler.ir.tensor import Combiner, Reduction
from compiler.ir.value import Value, broadcast, node
from compiler.passes.rescale import results_of
from compiler.passes.scalarise import work_per_term
from compiler.request import Shape

# From the number of results, the terms in each, whether terms are adjacent in memory, and the most
# instructions that a term may take.
SplitRule = Callable[[int, int, bool, int], int]

_MOST_PARTIALS = 1 << 16


class Partial(NamedTuple):
    """A reduction of each of `splits` ranges of the terms; the result's first axis counts them."""

    combiner: Combiner
    axes: Shape
    splits: int


def split(outputs: Sequence[Value], splits_for: SplitRule) -> tuple[Value, ...]:
    if all(value.op != "reduce" for value in walk(outputs)):
        return tuple(outputs)
    work = functools.cache(functools.partial(work_per_term, outputs))

    def rule(value: Value) -> Value | None:
        match value:
            case Value("reduce", (x, *_)) if x.op != "partial" or x.shape[0] > _MOST_PARTIALS:
                innermost = max(axis for axis, size in enumerate(x.shape) if size > 1)
                along_rows = innermost in value.attr.axes
                splits = splits_for(value.size, x.size // value.size, along_rows, work(x.size))
                if splits > 1:
                    return _in_two_launches(value, splits)
        return None

    return rewrite(outputs, rule)


def _in_two_launches(reduction: Value, splits: int) -> Value:
    (combiner, axes), shape = reduction.attr, (splits, *reduction.shape)
    operands = reduction.args[:-1] if combiner == "mean" else reduction.args
    divisor = [broadcast(x.args[0], shape) for x in reduction.args[len(operands) :]]
    partials = [
        node("partial", dtype, operands, Partial(name, axes, splits), shape)
        for name, dtype in results_of(combiner, operands[0]).items()
    ]
    args = (*partials, *divisor)
    return node("reduce", reduction.dtype, args, Reduction(combiner, (0,)), reduction.shape)
