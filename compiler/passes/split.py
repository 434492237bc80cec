"""Ops that take two launches become two ops."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.dtypes import INT32, INT64
from compiler.ir.rewrite import rewrite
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
    work = functools.cache(functools.partial(work_per_term, outputs))

    def rule(value: Value) -> Value | None:
        match value:
            case Value("reduce", (x, *_)) if x.op != "partial" or x.shape[0] > _MOST_PARTIALS:
                innermost = max(axis for axis, size in enumerate(x.shape) if size > 1)
                along_rows = innermost in value.attr.axes
                splits = splits_for(value.size, x.size // value.size, along_rows, work(x.size))
                if splits > 1:
                    return _in_two_launches(value, splits)
            case Value("max_pool_grad", (x, grad)):
                # Each input gathers from the windows that chose it, so nothing needs an atomic.
                plane = math.prod(axis.size for axis in value.attr[:2])
                place = INT32 if plane <= INT32.max else INT64
                choice = node("window_choice", place, (x,), value.attr, grad.shape)
                return node("window_gather", x.dtype, (choice, grad), value.attr, x.shape)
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
