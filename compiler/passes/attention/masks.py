"""Finds, for each query, the range of keys that its mask leaves, so that kernels skip the others.

    where(key <= query, s, -inf)    ->    s, for the keys from 0 to query

A comparison of the key's own position gives the range as a formula. Any other mask, however it was
made, is surveyed when the program runs, by one reduction that all the heads and layers with that
mask share. A key is hidden if the most that it could score is so far below the least that the
row's best key could score that its weight is exactly 0. So a row that is wholly masked by a finite
number hides nothing, and gives what the formula gives.

The survey also finds where the mask changes no score, and there kernels do not read it.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compiler.dtypes import FLOAT16, INT32
from compiler.ir.hlo.attention import Attention, KeyRange
from compiler.ir.hlo.movement import iota
from compiler.ir.hlo.tensor import Combiner, cast, count, reduce, reshape
from compiler.ir.index import Affine, Digits
from compiler.ir.machine import eq, maximum, minimum, select
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import surely_at_most, surely_equal, surely_same
from compiler.ir.value import Value, broadcast, combine, const
from compiler.passes.attention.dependence import (
    Dependence,
    digits_in,
    is_fusable,
    is_moved,
    without_repeats,
)
from compiler.passes.fusion.fuse import source_of

# A score this far below its row's largest has a weight of exactly 0, even in float64.
_UNDERFLOW = 800
# With up to this many scores in a head, a survey costs more than it could save.
_FEW_SCORES = 64 * 64
# A mask that is the same for every query is cheap to read, and hides little of this many keys.
_FEW_KEYS = 512
# How deep a condition is searched for comparisons.
_MOST_MOVES = 12
# The survey takes products to be within this, which is a quarter of float16's range.
_LARGEST_FLOAT16_PRODUCT = 2.0**14
# Each of these rises or falls steadily with one operand while the others stay as they are.
_MONOTONIC = frozenset("add sub mul div neg max min cast tanh select".split())


class _Step(NamedTuple):
    """An op of a score's formula, and which of its operands comes from the product."""

    value: Value
    position: int

    @property
    def score(self) -> Value:
        return self.value.args[self.position]

    @property
    def is_addition(self) -> bool:
        return self.value.op == "add" or (self.value.op == "sub" and self.position == 0)

    @property
    def other(self) -> Value:
        """What an addition adds, or what a `select` puts in the score's place."""
        return self.value.args[(3 if self.value.op == "select" else 1) - self.position]


def _steps(formula: Value) -> list[_Step] | None:
    """From the score back to the product, if the score is monotonic in that."""
    steps, x = [], formula
    while x.op != "input":
        places = [at for at, arg in enumerate(x.args) if arg.args or _is_product(arg)]
        if x.op not in _MONOTONIC or len(places) != 1 or x.dtype.kind != "float":
            return None
        if (x.op, places[0]) in (("div", 1), ("select", 0)):
            return None
        steps.append(_Step(x, places[0]))
        x = steps[-1].score
    return steps


def _is_product(x: Value) -> bool:
    return x.op == "input" and x.attr == 0


def _without(formula: Value, steps: Sequence[_Step]) -> Value:
    """The formula with some steps left out. They must be given from the last to the first."""
    for step in steps:
        (formula,) = substitute([formula], {step.value: step.score})
    return formula


def with_key_range(attention: Attention) -> Attention:
    attention = _with_comparisons(attention)
    return _surveyed(attention) if _is_worth_a_survey(attention) else attention


def _with_comparisons(attention: Attention) -> Attention:
    """Takes the bounds on the key's position out of each `select` that leaves -inf as the score."""
    formula, (start, stop, _), spent = attention.scoring.formula, attention.keys, []
    for step in _steps(formula) or ():
        if step.is_addition or step.value.op == "cast":
            continue
        if step.value.op != "select" or step.other is not const(-math.inf, step.value.dtype):
            break
        condition = step.value.args[0]
        if condition.op != "input":
            break
        terms = _conjuncts(attention.extras[condition.attr - 1], step.position == 1)
        bounds = [_bound(*term) for term in terms]
        for is_stop, position in filter(None, bounds):
            start = start if is_stop else maximum(start, position)
            stop = minimum(stop, position) if is_stop else stop
        spent += [step] if all(bounds) else []
    formula = _without(formula, spent)
    return attention._replace(keys=KeyRange(start, stop, stop)).scored(formula, formula)


def _conjuncts(
    x: Value, truth: bool, moves: Sequence[Value] = ()
) -> Iterator[tuple[Value, bool, Sequence[Value]]]:
    """Splits the condition `x == truth` into parts that must all hold.

    Each comes with the truth that it must have, and the reshapes and broadcasts that follow it.
    """
    if x.op in ("reshape", "broadcast") and len(moves) < _MOST_MOVES:
        yield from _conjuncts(x.args[0], truth, (x, *moves))
    elif x.op in ("not", "and" if truth else "or") and len(moves) < _MOST_MOVES:
        for arg in x.args:
            yield from _conjuncts(arg, truth != (x.op == "not"), (x, *moves))
    else:
        yield x, truth, [move for move in moves if move.op in ("reshape", "broadcast")]


def _bound(test: Value, truth: bool, moves: Sequence[Value]) -> tuple[bool, Value] | None:
    """For a comparison of the key's position: whether it gives a stop, and each row's limit."""
    if test.op not in ("lt", "le") or test.args[0].dtype.kind != "signed":
        return None
    sides = test.args if truth else test.args[::-1]
    for move in moves:
        shaped = reshape if move.op == "reshape" else broadcast
        sides = tuple(shaped(x, move.shape) for x in sides)
    is_strict, keys = (test.op == "lt") == truth, sides[0].shape[-1]
    for is_stop, (key, other) in ((True, sides), (False, sides[::-1])):
        if _is_key_position(key) and not Dependence.of([other], is_fusable).along_columns:
            row = without_repeats(other, [(other.size // keys, True), (keys, False)])
            row = minimum(maximum(reshape(row, other.shape[:-1]), -1), count(keys, row.dtype))
            return is_stop, cast(row, INT32) + int(is_stop != is_strict)
    return None


def _is_key_position(x: Value) -> bool:
    def keeps_positions(y: Value) -> bool:
        return is_moved(y) and y.dtype.kind == "signed" and y.dtype.bits >= INT32.bits

    match Dependence.of([x], keeps_positions).sources:
        case [(Value("iota"), index)] if x.dtype.bits >= INT32.bits:
            return surely_same(index.flat, Affine(0, ((Digits(1, x.shape[-1]), 1),)))
    return False


def _is_worth_a_survey(attention: Attention) -> bool:
    steps, (*batch, queries, keys) = _steps(attention.scoring.formula), attention.scores
    if not (steps and attention.extras) or surely_at_most(queries * keys, _FEW_SCORES):
        return False
    found = Dependence.of(attention.extras, is_fusable)
    # A stored bias for each head is rarely a mask, and reading it twice would cost the most.
    read = [math.prod(x.extent for x in digits_in(at)) for _, at in found.sources]
    if math.prod(batch) != 1 and any(surely_equal(x, attention.extras[0].size) for x in read):
        return False
    return found.along_columns and (found.along_rows or not surely_at_most(keys, _FEW_KEYS))


def _surveyed(attention: Attention) -> Attention:
    """The attention with a range of keys that is found at run time, by reducing over its mask."""
    formula, (*_, queries, keys) = attention.scoring.formula, attention.scores
    bounds = [broadcast(reshape(x, (*x.shape, 1)), attention.scores) for x in attention.keys[:2]]
    found = Dependence.of([*attention.extras, *bounds], is_fusable)
    axes = [*found.batches(bounds[0].size), (queries, found.along_rows), (keys, True)]
    *extras, start, stop = (without_repeats(x, axes) for x in (*attention.extras, *bounds))
    shape, key = start.shape, iota(start.shape, len(axes) - 1, INT32)

    def at(x: Value, product: float = 0) -> Value:
        return _applied(x, [const(product, attention.q.dtype, shape), *extras])

    def each_row(x: Value, combiner: Combiner) -> Value:
        return reshape(reduce(broadcast(x, shape), combiner, (len(shape) - 1,)), (*shape[:-1], 1))

    is_inside, largest = (start <= key) & (key < stop), _largest_product(attention)
    ends = [select(is_inside, at(formula, x), -math.inf) for x in (-largest, largest)]
    most, least_peak = maximum(*ends), each_row(minimum(*ends), "max")
    is_seen = ~(eq(most, -math.inf) | (most - least_peak < -_UNDERFLOW))
    masking = [x for x in _steps(formula) or () if _is_masking(x)]
    is_open = functools.reduce(operator.and_, (at(_changes_nothing(x)) for x in masking), is_seen)
    start = each_row(select(is_seen, key, count(keys, INT32)), "min")
    stop = each_row(select(is_seen, key + 1, 0), "max")
    is_all_open = eq(each_row(cast(is_open, INT32), "add"), stop - start)
    rows = (*(size for size, _ in axes[:-1]), 1)
    found_range = KeyRange._make(
        reshape(broadcast(x, rows), attention.scores[:-1])
        for x in (start, stop, select(is_all_open, stop, 0))
    )
    return attention._replace(keys=found_range).scored(formula, _without(formula, masking))


def _largest_product(attention: Attention) -> float:
    """The bound that the survey assumes of q @ k.T. A larger one has no fraction bits left."""
    is_float16 = source_of(attention.q).dtype is FLOAT16
    return _LARGEST_FLOAT16_PRODUCT if is_float16 else 2 / attention.q.dtype.epsilon


def _is_masking(step: _Step) -> bool:
    return step.value.op == "select" or (step.is_addition and step.other.op != "const")


def _changes_nothing(step: _Step) -> Value:
    if step.is_addition:
        return eq(step.other, 0)
    return step.value.args[0] if step.position == 1 else ~step.value.args[0]


def _applied(formula: Value, inputs: Sequence[Value]) -> Value:
    built: dict[Value, Value] = {}
    for x in walk([formula]):
        if x.op == "input":
            built[x] = inputs[x.attr]
        else:
            args = tuple(built[arg] for arg in x.args)
            built[x] = combine(x.op, x.dtype, args, x.attr) if args else x
    return built[formula]
