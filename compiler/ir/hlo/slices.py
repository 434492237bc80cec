"""The ops whose positions and lengths are computed at run time.

A tensor always has a shape that is known when planning. Where data decides a length, the shape has
an upper bound for it, and the elements past the length are *unspecified*: they may hold anything,
and so may whatever is computed from them. Only `fill_tail` makes them definite again.

    slice(x, *starts, *lengths)            a box of x, with the steps as its attribute
    update_slice(x, y, *starts, *lengths)  x with y in that box
    trim(x, length)                        x, unspecified from the length on along one axis
    fill_tail(x, length, fill)             x, with a scalar from the length on
    nonzero(mask)                          the positions of a vector's true elements, in order
    compress(x, mask)                      a vector's elements at those positions; never in a body

Starts and lengths are int64 scalars, and whoever builds these ops must keep each box within its
tensor. A serial nest loops just to the lengths, and updates in place. For all other kernels,
`expanded` restates these ops as gathers and selects over the whole bound.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from compiler.dtypes import INT64, UINT64
from compiler.ir.hlo.movement import Coordinate, gather, index_dtype, iota, place, reverse, view
from compiler.ir.hlo.ordering import compact
from compiler.ir.hlo.tensor import count, reshape
from compiler.ir.machine import bitcast, convert, eq, select
from compiler.ir.rewrite import rewrite
from compiler.ir.sizes import surely_equal
from compiler.ir.value import Value, broadcast, node


class Stretch(NamedTuple):
    """`length` positions along one axis, `step` apart. There are at most `bound` of them."""

    start: Value
    length: Value
    step: int
    bound: int

    @classmethod
    def fixed(cls, start: int, length: int, step: int = 1) -> "Stretch":
        return cls(count(start), count(length), step, length)

    @property
    def is_full(self) -> bool:
        """Whether its length is its bound."""
        return self.length.op == "count" and surely_equal(self.length.attr, self.bound)


def take_slice(x: Value, box: Sequence[Stretch]) -> Value:
    return node("slice", x.dtype, (x, *_operands(box)), _steps(box), tuple(s.bound for s in box))


def update_slice(x: Value, part: Value, box: Sequence[Stretch]) -> Value:
    """`part` has the box's bounds as its shape."""
    if part.size == 0 or x.size == 0:
        return x
    return node("update_slice", x.dtype, (x, part, *_operands(box)), _steps(box), x.shape)


def trim(x: Value, axis: int, length: Value) -> Value:
    return node("trim", x.dtype, (x, length), axis, x.shape)


def fill_tail(x: Value, axis: int, length: Value, fill: Value) -> Value:
    return node("fill_tail", x.dtype, (x, length, fill), axis, x.shape)


def nonzero(mask: Value) -> Value:
    """The positions of a vector's true elements, in order. The rest is unspecified."""
    return node("nonzero", INT64, (mask,), None, mask.shape)


def compress(x: Value, mask: Value) -> Value:
    """A vector's elements where the mask is true, in order. The rest is unspecified."""
    return node("compress", x.dtype, (x, mask), None, x.shape)


def box_of(value: Value) -> list[Stretch]:
    """The box of a `slice` or an `update_slice`."""
    rank, bounds = len(value.attr), (value if value.op == "slice" else value.args[1]).shape
    scalars = value.args[len(value.args) - 2 * rank :]
    return [Stretch(scalars[i], scalars[rank + i], value.attr[i], bounds[i]) for i in range(rank)]


def _operands(box: Sequence[Stretch]) -> list[Value]:
    return [*(x.start for x in box), *(x.length for x in box)]


def _steps(box: Sequence[Stretch]) -> tuple[int, ...]:
    return tuple(x.step for x in box)


def expanded(outputs: Sequence[Value]) -> tuple[Value, ...]:
    """The outputs with this module's ops restated as gathers and selects."""
    return rewrite(outputs, expansion)


def expansion(value: Value) -> Value | None:
    """A rewrite rule that restates this module's ops."""
    match value:
        case Value("slice", (x, *_)):
            return _gathered(x, box_of(value))
        case Value("update_slice", (x, part, *_)):
            return _selected(x, part, box_of(value))
        case Value("trim", (x, _)):
            return x
        case Value("fill_tail", (x, length, fill)):
            positions = iota(x.shape, value.attr)
            return select(positions < convert(length, positions.dtype), x, fill)
        case Value("nonzero", (mask,)):
            return compact(convert(iota(mask.shape, 0), INT64), mask)
        case Value("compress", (x, mask)):
            return compact(x, mask)
    return None


def _gathered(x: Value, box: Sequence[Stretch]) -> Value:
    """A slice as a gather from a view of all the boxes that its starts could pick.

    The gather's position is then the same for every element, so neighbours are loaded together.
    """
    moving = [axis for axis, at in enumerate(box) if at.start.op != "count"]
    coordinates = [
        Coordinate(((moving.index(axis), 1), (len(moving) + axis, at.step)))
        if axis in moving
        else Coordinate.along(len(moving) + axis, at.start.attr, at.step)
        for axis, at in enumerate(box)
    ]
    shape = tuple(at.bound for at in box)
    overhangs = not all(at.is_full for at in box) or any(box[axis].bound != 1 for axis in moving)
    boxes = view(x, (*(x.shape[axis] for axis in moving), *shape), coordinates, overhangs)
    starts = [box[axis].start for axis in moving]
    return gather(boxes, [*starts, *range(len(box))], shape) if moving else boxes


def _selected(x: Value, part: Value, box: Sequence[Stretch]) -> Value:
    """An update as a select between the part and the tensor, at every element of the tensor."""
    if all(at.start.op == "count" and at.is_full for at in box):
        part = reverse(part, [axis for axis, at in enumerate(box) if at.step < 0])
        starts = [at.start.attr + (at.bound - 1) * min(at.step, 0) for at in box]
        return place(part, starts, [abs(at.step) for at in box], x)
    tests, positions = [], list[int | Value]()
    for axis, at in enumerate(box):
        if at == Stretch.fixed(0, x.shape[axis]):
            positions.append(axis)
            continue
        dtype = index_dtype(x.shape[axis] * abs(at.step))
        distance = iota(x.shape, axis, dtype) - convert(at.start, dtype)
        distance = bitcast(distance if at.step > 0 else -distance, dtype.unsigned)
        if abs(at.step) != 1:
            tests.append(eq(distance % abs(at.step), 0))
            distance = distance / abs(at.step)
        tests.append(distance < convert(bitcast(at.length, UINT64), dtype.unsigned))
        positions.append(distance)
    inside = broadcast(functools.reduce(operator.and_, tests), x.shape)
    if part.size == 1:
        return select(inside, reshape(part, ()), x)
    return select(inside, gather(part, positions, x.shape), x)
