"""Finds softmax(f(q @ k.T)) @ v, for any elementwise f, and makes it one `attention` node.

The scores are then never stored, so memory is linear in the length. The pattern is left alone if
anything else reads the scores or the weights.

    s = q @ k.T * scale + mask
    e = exp(s - max(s))            ->    attention(q, k, v, mask), with f(p, m) = p * scale + m
    (e / sum(e)) @ v
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from compiler.ir.hlo.attention import WIDEST_HEAD, Attention, KeyRange, Scoring
from compiler.ir.hlo.movement import is_swapped, swapped
from compiler.ir.hlo.tensor import DEEPEST_TILED, before_reshape, matrices, reshape
from compiler.ir.kinds import is_formula
from compiler.ir.rewrite import users_of, walk
from compiler.ir.sizes import surely_at_most, surely_equal
from compiler.ir.value import Value, broadcast, node
from compiler.passes.attention.decoding import with_groups_as_queries
from compiler.passes.attention.masks import with_key_range
from compiler.passes.attention.scales import is_uniform, widened_half, with_scales_moved

# The backend's form of an attention, or None if it has no kernel for it.
AttentionRule = Callable[[Attention], Value | None]

# A longer formula is better left to the fuser, which has budgets.
_LONGEST_FORMULA = 48
# One query with no more keys or depth than this would leave most lanes idle, unlike reductions.
_SHORTEST = 8


class _Match(NamedTuple):
    attention: Attention
    # The values that the node makes unnecessary, apart from the last product.
    replaced: Collection[Value]
    is_transposed: bool


def fuse_attention(outputs: Sequence[Value], accept: AttentionRule) -> Sequence[Value]:
    order = walk(outputs)
    if all(value.op != "dot" for value in order):
        return outputs
    users = users_of(order, outputs)
    new: dict[Value, Value] = {}
    for value in order:
        new[value] = value.with_args(tuple([new[x] for x in value.args]))
        if value.op != "dot" or (found := _match(value)) is None:
            continue
        inside = {value, *found.replaced}
        if any(user not in inside for x in found.replaced for user in users[x]):
            continue  # The scores or the weights are wanted for themselves.
        given = found.attention
        if value.attr.precision == "highest":  # Both products must allow less.
            given = given._replace(scoring=given.scoring._replace(precision="highest"))
        for x in walk([*given[:3], *given.extras], new):
            new[x] = x.with_args(tuple([new[arg] for arg in x.args]))
        q, k, v, *extras = (new[x] for x in (*given[:3], *given.extras))
        attention = with_scales_moved(given._replace(q=q, k=k, v=v, extras=tuple(extras)))
        if (fused := accept(with_key_range(with_groups_as_queries(attention)))) is not None:
            fused = reshape(fused, given.node.shape)
            new[value] = reshape(swapped(fused) if found.is_transposed else fused, value.shape)
    return [new[output] for output in outputs]


def _match(product: Value) -> _Match | None:
    left, right = product.args
    if found := _attention(left, right):
        return _Match(*found, is_transposed=False)
    # v.T @ weights.T, as JAX may write it.
    transpose = before_reshape(right)
    is_transposed = is_swapped(transpose) and transpose.shape[-2:] == right.shape[-2:]
    if is_transposed and (found := _attention(swapped(transpose), swapped(left))):
        attention, replaced = found
        if surely_equal(attention.q.shape[-2], right.shape[-1]):
            return _Match(attention, {*replaced, right, transpose}, is_transposed=True)
    return None


def _attention(weights: Value, v: Value) -> tuple[Attention, Collection[Value]] | None:
    if (softmax := _softmax(weights, v)) is None:
        return None
    scores, zeroes_nan = softmax
    keys, columns = v.shape[-2:]
    steps = _steps_from_product(scores, keys)
    if not steps or not surely_equal(scores.shape[-1], keys):
        return None
    (q, k), shape = steps[0].args, steps[0].shape
    # A product with one shared matrix has its batches among its rows.
    if len(shape) == 2:
        shape = weights.shape
    elif len(v.shape) > 2 and not surely_equal(weights.shape[-2], shape[-2]):
        return None
    batch, depth = shape[:-2], q.shape[-1]
    if 1 in (keys, depth, columns) or keys > DEEPEST_TILED:
        return None
    if not (surely_at_most(depth, WIDEST_HEAD) and surely_at_most(columns, WIDEST_HEAD)):
        return None
    if shape[-2] == 1 and any(surely_at_most(x, _SHORTEST) for x in (keys, depth)):
        return None
    k = swapped(matrices(k)) if is_swapped(matrices(k)) else swapped(k)
    k = broadcast(k, (*steps[0].shape[:-2], keys, depth))
    k, v = ((broadcast if len(x.shape) == 2 else reshape)(x, batch + x.shape[-2:]) for x in (k, v))
    formula, extras = _formula(steps)
    fused = Attention(
        reshape(q, (*shape[:-1], depth)),
        k,
        v,
        KeyRange.whole(shape),
        tuple(reshape(x, shape) for x in extras),
        Scoring(formula, formula, zeroes_nan, steps[0].attr.precision),
    )
    softmax_steps = [
        x for x in walk([weights], {scores, before_reshape(scores)}) if not is_uniform(x)
    ]
    return fused, {*steps, *softmax_steps}


def _softmax(weights: Value, v: Value) -> tuple[Value, bool] | None:
    """The scores that `weights` are the softmax of, and whether its NaNs become 0."""
    weights, zeroes_nan = before_reshape(weights), False
    # A product of halves rounds its operands, but the fused kernel need not round the weights.
    if (half := widened_half(weights)) is not None and half.op == "cast":
        while v.op in ("reshape", "broadcast", "view"):
            v = v.args[0]
        if (other := widened_half(v)) is not None and other.dtype is half.dtype:
            weights = before_reshape(half.args[0])
    match weights:
        case Value("select", (Value("ne", (x, y)), zero, z)) if x is y is z and _is(zero, 0):
            weights, zeroes_nan = x, True
    match weights:
        case Value("div", (Value("exp", (Value("sub", (scores, peak)),)) as powers, total)):
            if _is_row_result(total, "add", powers) and _is_row_result(peak, "max", scores):
                return scores, zeroes_nan
    return None


def _is_row_result(x: Value, combiner: str, terms: Value) -> bool:
    """Whether `x` repeats, along each row of `terms`, the row's own reduction."""
    if x.op != "broadcast" or x.args[0].shape != (*terms.shape[:-1], 1):
        return False
    x = before_reshape(x.args[0])
    if combiner == "max" == x.op and any(_is(arg, -math.inf) for arg in x.args):
        x = before_reshape(x.args[_is(x.args[0], -math.inf)])
    if x.op != "reduce" or before_reshape(x.args[0]) is not before_reshape(terms):
        return False
    shape = x.args[0].shape
    return x.attr == (combiner, (len(shape) - 1,)) and surely_equal(shape[-1], terms.shape[-1])


def _steps_from_product(scores: Value, keys: int) -> list[Value]:
    """A product, and then the elementwise steps that lead from it to the scores."""

    def operands(x: Value) -> Sequence[Value]:
        passes = x.op == "reshape" or is_formula(x.op)
        budget[0] -= passes
        return x.args if passes and budget[0] > 0 else ()

    budget = [_LONGEST_FORMULA]
    order = walk([scores], children=operands)
    products = [x for x in order if x.op == "dot" and x.dtype is scores.dtype]
    steps = dict.fromkeys([x for x in products if surely_equal(x.shape[-1], keys)][:1])
    for x in order:
        if x.op != "dot" and any(arg in steps for arg in x.args):
            if not operands(x):
                return []
            steps[x] = None
    return list(steps)


def _formula(steps: Sequence[Value]) -> tuple[Value, list[Value]]:
    """The last step as a shapeless function of input 0, the product, and of the tensors given."""
    scalars, extras = {steps[0]: node("input", steps[0].dtype, (), 0)}, list[Value]()
    for step in steps[1:]:
        for arg in step.args:
            if arg.op == "const":
                scalars[arg] = node("const", arg.dtype, (), arg.attr)
            elif arg not in scalars:
                extras.append(arg)
                scalars[arg] = node("input", arg.dtype, (), len(extras))
        args = tuple(scalars[arg] for arg in step.args)
        scalars[step] = (
            args[0] if step.op == "reshape" else node(step.op, step.dtype, args, step.attr)
        )
    return scalars[steps[-1]], extras


def _is(x: Value, number: float) -> bool:
    return x.op == "const" and x.number == number
