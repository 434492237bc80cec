"""Reductions whose last axis is tiny, transposed so that the lanes go along the axis before it.

Such are the mean of many points, and the sums of an image's 2 by 2 blocks. Lanes along the last
axis would mostly be empty. Nothing is copied: the terms are read with a short stride.
"""

from compiler.ir.hlo.movement import permute
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, broadcast, node

_WIDEST_TINY, _LEAST_LANES = 4, 16


def with_lanes_outside(reduction: Value) -> Value | None:
    """A rewrite rule for `hlo`, which moves a reduction's tiny last axis out of the lanes' way."""
    if reduction.op not in ("reduce", "partial"):
        return None
    shape, axes = reduction.args[0].shape, reduction.attr.axes
    *outer, last = (axis for axis, size in enumerate(shape) if size != 1)
    if not outer or (last in axes) == (outer[-1] in axes) or set(outer).isdisjoint(axes):
        return None  # Short rows alone have a schedule of their own.
    if not surely_at_most(shape[last], _WIDEST_TINY):
        return None
    if surely_at_most(shape[outer[-1]], _LEAST_LANES - 1):
        return None
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order = [*axes, *kept] if last in axes else [*kept, *axes]
    operands = [permute(x, order) for x in reduction.args]
    if reduction.attr.combiner == "mean":
        operands[-1] = broadcast(reduction.args[-1].args[0], operands[0].shape)
    attr = reduction.attr._replace(axes=tuple(map(order.index, axes)))
    return node(reduction.op, reduction.dtype, tuple(operands), attr, reduction.shape)
