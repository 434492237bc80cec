"""Moves the scale of an attention's operand to where it costs no pass over memory.

A scale goes before the heads are split, where it joins the kernel that makes the operand. If that
would scale more than the attention reads, or a whole cache of keys, it goes into the scores:

    split_heads(x @ w) * s    ->    split_heads((x @ w) * s)
    q @ (cache * s).T         ->    (q @ cache.T) * s
"""

from typing import NamedTuple

from compiler.dtypes import HALF, DType
from compiler.ir.hlo.attention import Attention
from compiler.ir.hlo.movement import half_factor
from compiler.ir.hlo.tensor import CAST_FACTOR, HALF_FACTOR, reshape
from compiler.ir.rewrite import substitute
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, broadcast, combine, node
from compiler.passes.attention.decoding import are_few

# For up to this many queries, scaling their keys would take longer than attending to them.
_FEW_QUERIES = 16


def widened_half(x: Value) -> Value | None:
    return x.args[0] if x.op == "cast" and x.args[0].dtype in HALF else None


def is_uniform(x: Value) -> bool:
    return x.op == "const" or (x.op == "broadcast" and x.args[0].size == 1)


class _Scaled(NamedTuple):
    """An operand that is a tensor, moved, and multiplied or divided by a scalar."""

    source: Value
    op: str
    by: Value
    moves: list[Value]
    # What a product of halves has rounded it to.
    half: DType | None
    # Whether the program casts it to that half. Its source may then be outside the half's range.
    is_cast: bool

    @classmethod
    def of(cls, given: Value) -> "_Scaled | None":
        x, moves, scaling, half, is_cast = given, [], None, None, False
        while True:
            if x.op in ("reshape", "broadcast") or (x.op == "view" and not x.attr.padded):
                moves.append(x)
                x = x.args[0]
            elif scaling is None and x.op in ("mul", "div") and is_uniform(x.args[1]):
                scaling, x = x, x.args[0]
            elif (
                scaling is None
                and x.op == "cast"
                and x.attr in (HALF_FACTOR, CAST_FACTOR)
                and x.args[0].op == "cast"
            ):
                half, is_cast, x = x.args[0].dtype, x.attr == CAST_FACTOR, x.args[0].args[0]
            else:
                break
        if scaling is None or x.dtype is not given.dtype:
            return None
        by = scaling.args[1]
        by = reshape(by if by.op == "const" else by.args[0], ())
        return cls(x, scaling.op, by, moves, half, is_cast)

    def moved(self, x: Value) -> Value:
        """The operand, with `x` in the place of its scaled source."""
        x = x if self.half is None else half_factor(x, self.half)
        for move in reversed(self.moves):
            x = move.with_args((x,))
        return x


def with_scales_moved(attention: Attention) -> Attention:
    """The attention with the scale of each of its operands moved, where it can be."""
    *_, queries, keys = attention.scores
    operands, has_few = list(attention[:3]), are_few(queries, keys, _FEW_QUERIES)
    for at, scaled in enumerate(map(_Scaled.of, attention[:3])):
        if scaled is None:
            continue
        source, op, by = scaled[:3]
        may_scale_products = at < 2 and not scaled.is_cast
        is_cache = may_scale_products and has_few and at == 1
        if surely_at_most(source.size, operands[at].size) and not is_cache:
            operands[at] = scaled.moved(combine(op, source.dtype, (source, by)))
        elif may_scale_products:
            operands[at], attention = scaled.moved(source), _with_products_scaled(attention, op, by)
    q, k, v = operands
    return attention._replace(q=q, k=k, v=v)


def _with_products_scaled(attention: Attention, op: str, by: Value) -> Attention:
    product, extras = node("input", by.dtype, (), 0), attention.extras
    factor = by if by.op == "const" else node("input", by.dtype, (), len(extras) + 1)
    scaled = {product: combine(op, by.dtype, (product, factor))}
    (formula,) = substitute([attention.scoring.formula], scaled)
    extras += (broadcast(by, attention.scores),)
    return attention._replace(extras=extras).scored(formula, formula)
