"""Short forms for loops over tensors, and for the slices that move with their counters."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.ir.hlo.flow import TRIP, TensorLoop, placeholder
from compiler.ir.hlo.slices import Stretch, fill_tail, take_slice, update_slice
from compiler.ir.hlo.tensor import Combiner, count, identity, reduce, reshape
from compiler.ir.rewrite import dependents, substitute, walk
from compiler.ir.value import Value, const

# A size, or an int64 scalar.
Extent = int | Value


class Between(NamedTuple):
    """As Python's slice. What is picked has the axis's whole size, with an unspecified tail."""

    start: Extent
    stop: Extent

    @property
    def length(self) -> Value:
        return (
            as_value(self.stop)
            if self.start is ZERO
            else as_value(self.stop) - as_value(self.start)
        )


ZERO = count(0)
# An index for one axis: a position, which drops the axis, a range, or None for all of it.
Subscript = Value | Between | None


def as_value(number: Extent) -> Value:
    return number if isinstance(number, Value) else count(number)


def _box(x: Value, indices: Sequence[Subscript]) -> list[Stretch]:
    box = [Stretch.fixed(0, size) for size in x.shape]
    for axis, at in enumerate(indices):
        if isinstance(at, Value):
            box[axis] = Stretch(at, count(1), 1, 1)
        elif at is not None:
            box[axis] = Stretch(as_value(at.start), at.length, 1, x.shape[axis])
    return box


def picked(x: Value, *indices: Subscript) -> Value:
    """`x[indices]`."""
    dropped = [axis for axis, at in enumerate(indices) if isinstance(at, Value)]
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in dropped)
    return reshape(take_slice(x, _box(x, indices)), shape)


def with_part(x: Value, part: Value, *indices: Subscript) -> Value:
    """`x` after `x[indices] = part`."""
    box = _box(x, indices)
    return update_slice(x, reshape(part, tuple(at.bound for at in box)), box)


def as_column(vector: Value) -> Value:
    return reshape(vector, (vector.size, 1))


def reduced_over(terms: Value, combiner: Combiner, span: Between) -> Value:
    """The reduction of a tensor whose first axis was picked by this range."""
    filled = fill_tail(terms, 0, span.length, identity(combiner, terms.dtype))
    return reduce(filled, combiner, (0,))


def for_each(
    start: Extent,
    stop: Extent,
    most: int,
    initial: Sequence[Value],
    step: Callable[..., Sequence[Value]],
) -> tuple[Value, ...]:
    """`state = step(i, *state)` for each `i` in range(start, stop), which has at most `most`."""
    trip, *state = map(placeholder, (TRIP, *initial))
    following = tuple(step(trip if start is ZERO else as_value(start) + trip, *state))
    order = walk(following)
    varying = dependents([trip, *state], order)
    trips = stop if start is ZERO else Between(start, stop).length
    loop = TensorLoop(trips, most, trip, tuple(state), tuple(initial), following)
    # An op's definition must not take its caller's values into a loop, to be computed again.
    return loop.closed({x for x in order if x not in varying and x.args})


def for_each_matrix(
    function: Callable[..., Sequence[Value]], *operands: Value
) -> tuple[Value, ...]:
    """A function of matrices, applied along leading axes that are the same in all operands."""
    batch = operands[0].shape[:-2]
    if (size := math.prod(batch)) == 1:
        results = function(*(reshape(x, x.shape[-2:]) for x in operands))
        return tuple(reshape(x, (*batch, *x.shape)) for x in results)
    at, stacks = placeholder(TRIP), [reshape(x, (size, *x.shape[-2:])) for x in operands]
    results = function(*(picked(x, at) for x in stacks))

    def step(trip: Value, *outputs: Value) -> list[Value]:
        found = substitute(results, {at: trip}, set(stacks))
        return [with_part(x, y, trip) for x, y in zip(outputs, found, strict=True)]

    empty = [const(0, x.dtype, (size, *x.shape)) for x in results]
    return tuple(
        reshape(x, (*batch, *x.shape[1:])) for x in for_each(ZERO, size, size, empty, step)
    )
