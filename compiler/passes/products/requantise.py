"""Sums are quantised before they are shuffled, so that their product's kernel stores bytes.

A transposed convolution is a product whose results are then interleaved:

    y = quantise(interleave(sums) * scale + bias)
    y = interleave(quantise(sums * scale + bias))

That holds for any moves that leave the last axis whole, if the other operands vary only along it.
"""

from collections.abc import Sequence

from compiler.dtypes import INT8, INT32, UINT8
from compiler.ir.hlo.movement import Coordinate, stored
from compiler.ir.hlo.tensor import before_reshape, reshape
from compiler.ir.kinds import is_formula
from compiler.ir.rewrite import walk
from compiler.ir.sizes import surely_equal, surely_multiple, surely_same
from compiler.ir.value import Value, broadcast, node
from compiler.passes.products.tabulate import applied_to


def quantise_before_moves(outputs: Sequence[Value]) -> Sequence[Value]:
    order = walk(outputs)
    if not any(x.op in ("dot", "packed_dot") and x.dtype is INT32 for x in order):
        return outputs
    # For each value that is a formula of shuffled sums, those sums.
    shuffled: dict[Value, Value] = {}
    new: dict[Value, Value] = {}
    for value in order:
        new[value] = x = value.with_args(tuple([new[arg] for arg in value.args]))
        sources = {shuffled[arg] for arg in x.args if arg in shuffled}
        if x.dtype is INT32 and any(move.op == "view" for move in _moves(x)):
            shuffled[x] = x
            continue
        others = (_per_channel(arg) for arg in x.args if arg not in shuffled)
        if len(sources) != 1 or not is_formula(x.op) or None in others:
            continue
        if x.dtype in (INT8, UINT8):
            new[value] = _moved_last(x, *sources)
        else:
            (shuffled[x],) = sources
    return [new[output] for output in outputs]


def _moves(x: Value) -> list[Value]:
    """The moves that made `x` and leave its last axis whole, from the last one back."""
    moves: list[Value] = []
    while x.op in ("reshape", "view") and _keeps_channels(x):
        moves.append(x)
        x = x.args[0]
    return moves


def _keeps_channels(move: Value) -> bool:
    (x,), last = move.args, len(move.shape) - 1
    if not (x.shape and move.shape and surely_equal(x.shape[-1], move.shape[-1])):
        return False
    if move.op == "reshape":
        return True
    *others, own = move.attr.coordinates
    is_alone = all(axis != last for at in others for axis, _ in at.steps)
    return is_alone and not move.attr.padded and surely_same(own, Coordinate.along(last))


def _per_channel(x: Value) -> Value | None:
    """The scalar or the vector that it repeats along all its other axes, if it does."""
    if x.op == "const":
        return reshape(x, ())
    if x.op != "broadcast" or not all(surely_equal(size, 1) for size in x.args[0].shape[:-1]):
        return None
    return reshape(x.args[0], x.args[0].shape[-1:])


def _moved_last(result: Value, sums: Value) -> Value:
    """`result`, a formula of the moved `sums`, with the formula first and the moves last."""
    moves = _moves(sums)
    unmoved = moves[-1].args[0]
    channels, whole = unmoved.shape[-1], before_reshape(unmoved)
    whole = whole if whole.shape and surely_multiple(whole.shape[-1], channels) else unmoved

    def per_column(x: Value) -> Value | None:
        """A vector repeated for all the product's columns, so that one loop goes over them."""
        if (vector := _per_channel(x)) is None or surely_equal(vector.size, 1):
            return vector
        repeats = whole.shape[-1] // channels
        return stored(reshape(broadcast(vector, (repeats, channels)), whole.shape[-1:]))

    y = reshape(applied_to(result, sums, whole, per_column), unmoved.shape)
    for move in reversed(moves):
        y = node(move.op, y.dtype, (y,), move.attr, move.shape)
    return y
