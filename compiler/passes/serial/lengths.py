"""How far along each axis a tensor's elements matter, so that a nest's loops can end there.

A slice such as `a[:i]` has its bound as its shape. Its true length is followed through the ops that
use it, so that `sum(a[:i] * b[:i])` makes `i` trips and not as many as the bound.
"""

from collections.abc import Mapping
from typing import NamedTuple

from compiler.ir.hlo.movement import Coordinate
from compiler.ir.hlo.slices import box_of
from compiler.ir.kinds import is_elementwise
from compiler.ir.sizes import surely_at_most, surely_equal
from compiler.ir.value import Value, const
from compiler.passes.serial.survey import axis_groups


class Tail(NamedTuple):
    """The elements from `length` on, which are all `fill` or, with none, unspecified."""

    length: Value
    fill: Value | None = None


Tails = Mapping[int, Tail]


def tails_of(value: Value, known: Mapping[Value, Tails], scalars: Mapping[Value, Value]) -> Tails:
    """A value's tails. `known` has its operands', and `scalars` each scalar's expression."""
    first = known.get(value.args[0], {}) if value.args else {}
    match value.op:
        case "trim":
            return _unspecified(first) | {value.attr: Tail(scalars[value.args[1]])}
        case "fill_tail":
            _, length, fill = value.args
            others = {at: x for at, x in first.items() if x.fill in (None, scalars[fill])}
            return others | {value.attr: Tail(scalars[length], scalars[fill])}
        case "slice":
            box = enumerate(box_of(value))
            return {axis: Tail(scalars[at.length]) for axis, at in box if not at.is_full}
        case "copy" | "scan" | "update_slice":
            return _unspecified(first)
        case "overwrite":
            return _unspecified(known.get(value.args[1], {}))
        case "reduce":
            kept = [x for x in range(len(value.args[0].shape)) if x not in value.attr.axes]
            return {kept.index(at): x for at, x in _unspecified(first).items() if at in kept}
        case "broadcast" | "reshape" | "view" | "gather":
            axes = _same_axes(value) if first else {}
            moved = {axes[at]: x for at, x in first.items() if at in axes}
            indices = [_unspecified(known.get(x, {})) for x in value.args[1:]]
            return {at: x for tails in (moved, *indices) for at, x in tails.items()}
    return _of_elementwise(value, [known.get(x, {}) for x in value.args])


def _of_elementwise(value: Value, operands: list[Tails]) -> Tails:
    if not is_elementwise(value.op):
        return {}
    tails = {at: x for one in reversed(operands) for at, x in _unspecified(one).items()}
    if value.op in ("cast", "convert", "mul"):
        zero = const(0, value.dtype.carrier)
        for axis, tail in operands[0].items():
            fills = [one[axis].fill if axis in one else None for one in operands]
            are_zeros = all(x is not None and x is const(0, x.dtype.carrier) for x in fills)
            if are_zeros and all(one[axis].length is tail.length for one in operands):
                tails[axis] = Tail(tail.length, zero)
    return tails


def _unspecified(tails: Tails) -> dict[int, Tail]:
    return {axis: tail for axis, tail in tails.items() if tail.fill is None}


def _same_axes(value: Value) -> dict[int, int]:
    """For each axis of a movement's operand that it leaves as it is, that axis of the result."""
    source = value.args[0].shape
    if value.op == "broadcast":
        extra = len(value.shape) - len(source)
        return {axis: axis + extra for axis, size in enumerate(source) if size != 1}
    if value.op == "reshape":
        groups = enumerate(axis_groups(value.shape, source) or ())
        return {axis: group[0] for axis, group in groups if len(group) == 1}
    if value.op == "gather":
        return {axis: at for axis, at in enumerate(value.attr) if at is not None}
    return {
        axis: at.steps[0][0]
        for axis, at in enumerate(value.attr.coordinates)
        if at.steps and at.steps[0][1] == 1 and at == Coordinate.along(at.steps[0][0])
        if surely_equal(at.start, 0) and surely_at_most(value.shape[at.steps[0][0]], source[axis])
    }
