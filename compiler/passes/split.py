"""A long reduction becomes two: partial results that are computed side by side, and theirs.

That gives work to every core when there are few results. The target chooses the number of splits.

    sum(x)    ->    partials = the sum of each range of x
                    sum(partials)
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.ir.hlo.tensor import Combiner, Reduction, before_reshape, is_partial, reduce
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.value import Value, broadcast, node, padded
from compiler.math.exp import exp
from compiler.passes.scalar.cost import work_per_term
from compiler.passes.scalar.rescale import scaled_reductions
from compiler.request import Shape

# Gives the number of splits, from the number of results, the terms in each, whether terms are
# adjacent in memory, and the most instructions that a term may take.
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
    work = work_per_term(outputs)

    def rule(value: Value) -> Value | None:
        match value:
            case Value("reduce", (x, *_)) if not is_partial(x) or x.shape[0] > _MOST_PARTIALS:
                if (splits := _splits(value, splits_for, work(x.size))) > 1:
                    return _in_two_launches(value, splits)
        return None

    return rewrite(outputs, rule)


def _splits(reduction: Value, splits_for: SplitRule, work: int) -> int:
    x = reduction.args[0]
    innermost = max(axis for axis, size in enumerate(x.shape) if size > 1)
    along_rows = innermost in reduction.attr.axes
    return splits_for(reduction.size, x.size // reduction.size, along_rows, work)


def split_softmax(total: Value, splits_for: SplitRule) -> Value | None:
    """A long sum of exp(x - max(x)) need not wait for the maximum, which saves two launches.

    Each split subtracts its own maximum, and its sum is scaled to the common one afterwards.
    """
    match total:
        case Value("reduce", (Value("exp", (Value("sub", (x, Value("broadcast", (kept,)))),)),)):
            axes, peak = total.attr.axes, before_reshape(kept)
        case _:
            return None
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if total.attr.combiner != "add" or x.dtype.kind != "float" or peak.op != "reduce":
        return None
    if (peak.args, peak.attr, padded(kept.shape, len(shape))) != ((x,), ("max", axes), shape):
        return None
    if (splits := _splits(total, splits_for, 1)) == 1:
        return None
    peak = _in_two_launches(peak, splits)
    (peaks,) = peak.args
    totals = node("partial", x.dtype, (x,), Partial("add.exp", axes, splits), peaks.shape)
    return reduce(totals * exp(peaks - peak), "add", (0,))


def split_product(product: Value, splits: int) -> Value:
    """The product over each of `splits` ranges of the depth, and then the sum of those."""
    attr = product.attr._replace(splits=splits)
    partials = node("dot", product.dtype, product.args, attr, (splits, *product.shape))
    return reduce(partials, "add", (0,))


def _in_two_launches(reduction: Value, splits: int) -> Value:
    (combiner, axes), shape = reduction.attr, (splits, *reduction.shape)
    operands = reduction.args[:-1] if combiner == "mean" else reduction.args
    divisor = [broadcast(x.args[0], shape) for x in reduction.args[len(operands) :]]
    partials = [
        node("partial", dtype, operands, Partial(name, axes, splits), shape)
        for name, dtype in scaled_reductions(combiner, operands[0]).items()
    ]
    args = (*partials, *divisor)
    return node("reduce", reduction.dtype, args, Reduction(combiner, (0,)), reduction.shape)
