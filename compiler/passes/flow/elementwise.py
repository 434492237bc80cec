"""A loop in which no element's state depends on another's runs inside an elementwise kernel.

    for i < n: x = x * x + c     ->     for each element: (for i < n: x = x * x + c)

The state then stays in registers for all the trips.
"""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, INT32, INT64
from compiler.errors import ProgramError
from compiler.ir.hlo.flow import (
    LoopBody,
    TensorLoop,
    placeholder,
    replace_flow,
    results_of,
    with_bodies,
)
from compiler.ir.hlo.movement import Span, take_spans
from compiler.ir.hlo.tensor import reshape
from compiler.ir.kinds import is_elementwise
from compiler.ir.machine import convert, minimum
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import surely_equal
from compiler.ir.value import Value, broadcast, common_shape, const, node, padded
from compiler.passes.flow.simplify import as_selects
from compiler.passes.scalar.cost import instructions
from compiler.request import Shape

# A kernel cannot be stopped within one element, so this bounds the instructions that one runs.
_MOST_WORK = 1 << 27
# A loop that has more is cut into launches of this much. A GPU can stop only between those.
_WORK_IN_A_LAUNCH = 1 << 18
# The most trips in a launch, if the count is computed. Its tasks are sized as if it made them all.
_MOST_IN_A_ROUND = 256


class _NotElementwise(Exception):
    pass


def as_elementwise(loop: Value) -> Sequence[Value] | None:
    """The loop's results, if it is elementwise and has more than one element."""
    try:
        body = _ScalarBody.of(loop)
    except _NotElementwise:
        return None
    if surely_equal(body.first[0].size, 1):
        return None
    state, trips = body.first, loop.attr.trips
    if trips is None:
        return body.finished(_in_rounds(body, loop.args[-1]))
    if trips > _MOST_WORK // body.work:
        # Each launch makes as many trips as it may, and a last one makes the rest.
        most = max(1, _WORK_IN_A_LAUNCH // body.work)
        trip, *inside = map(placeholder, (const(0, INT64), *state))
        following = body.run(most, inside)
        launches = TensorLoop(trips // most, None, trip, tuple(inside), state, following)
        state, trips = launches.closed(set(body.invariants)), trips % most
    return body.finished(body.run(trips, state))


def _in_rounds(body: "_ScalarBody", trips: Value) -> Sequence[Value]:
    """The last state, for a count that is computed at run time. Each launch makes a round."""
    most = max(1, min(_MOST_IN_A_ROUND, _WORK_IN_A_LAUNCH // body.work))
    initial = (trips > 0, trips, *body.first)
    trip, going, left, *inside = map(placeholder, (trips, *initial))
    made = body.run(most, inside, convert(minimum(left, most), INT32))
    following = (left > most, left - most, *made)
    rounds = TensorLoop(None, None, trip, (going, left, *inside), initial, following)
    return rounds.closed(set(body.invariants))[2:]


def with_counter(loop: TensorLoop, outside: set[Value]) -> TensorLoop:
    """The same loop, counting its trips in a last piece of state if its body uses their number."""
    if loop.trip not in walk(loop.following, outside):
        return loop
    counter = placeholder(loop.trip)
    following = (*substitute(loop.following, {loop.trip: counter}, outside), counter + 1)
    initial = (*loop.initial, const(0, INT64))
    return loop._replace(state=(*loop.state, counter), initial=initial, following=following)


class _ScalarBody(NamedTuple):
    """A loop's body for one element. Its operands are spread over the shape of the whole."""

    following: tuple[Value, ...]
    first: tuple[Value, ...]
    invariants: tuple[Value, ...]
    # The loop's own results have the types of these.
    results: Sequence[Value]
    is_flat: bool
    # The instructions of a trip.
    work: int

    @classmethod
    def of(cls, flow: Value) -> "_ScalarBody":
        if flow.op != "for":
            raise _NotElementwise
        outside = set(flow.args)
        opened = TensorLoop.of(with_bodies(flow, lambda body: replace_flow(body, _inner)))
        loop = with_counter(opened, outside)
        varying = dict.fromkeys(loop.state)
        for value in walk(loop.following, outside):
            if any(arg in varying for arg in value.args):
                if not _stays_in_place(value):
                    raise _NotElementwise
                varying[value] = None
        shape, is_flat = _shape_of(list(varying), loop.state)
        work = _work([x for x in varying if x not in loop.state])
        if work > _MOST_WORK:
            raise _NotElementwise
        used = [*loop.following, *(arg for x in varying for arg in x.args)]
        invariants = list(dict.fromkeys(x for x in used if x not in varying and x.op != "const"))
        operands = [*loop.state, *invariants]
        scalars = {x: node("input", x.dtype, (), at) for at, x in enumerate(operands)}
        for x in walk(loop.following, scalars):
            args = tuple(scalars[arg] for arg in x.args)
            is_move = x.op in ("broadcast", "reshape")
            scalars[x] = args[0] if is_move else node(x.op, x.dtype, args, x.attr)

        def spread(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(broadcast(reshape(x, (x.size,)) if is_flat else x, shape) for x in values)

        following = tuple(scalars[x] for x in loop.following)
        return cls(following, spread(loop.initial), spread(invariants), opened.state, is_flat, work)

    def run(
        self, trips: int, state: Sequence[Value], count: Value | None = None
    ) -> tuple[Value, ...]:
        """The state after some trips. With a `count`, an int32 scalar, `trips` is only a bound."""
        shape = state[0].shape
        operands = (*state, *self.invariants, *([] if count is None else [broadcast(count, shape)]))
        attr = LoopBody(self.following, trips if count is None else None, trips)
        return results_of(node("elementwise_for", BOOLEAN, operands, attr, shape), state)

    def finished(self, state: Sequence[Value]) -> list[Value]:
        """The loop's results. State that was broadcast to the common shape is cut back."""
        results = []
        for x, like in zip(state, self.results, strict=False):
            sizes = (like.size,) if self.is_flat else padded(like.shape, len(x.shape))
            results.append(reshape(take_spans(x, [Span(0, size) for size in sizes]), like.shape))
        return results


def _inner(flow: Value, wanted: list[int]) -> Sequence[Value]:
    """Replaces a loop or a branch inside an elementwise loop by its own elementwise form."""
    if flow.op == "if":
        results = as_selects(with_bodies(flow, lambda arm: replace_flow(arm, _inner)))
    elif flow.attr.trips is None:
        results = None
    else:
        body = _ScalarBody.of(flow)
        results = body.finished(body.run(flow.attr.trips, body.first))
    if results is None:
        raise _NotElementwise
    return [results[at] for at in wanted]


def _stays_in_place(value: Value) -> bool:
    if is_elementwise(value.op):
        return value.op not in ("check", "copy")
    return value.op in ("broadcast", "reshape") or "elementwise_for" in (value.op, value.args[0].op)


def _shape_of(varying: Sequence[Value], state: Sequence[Value]) -> tuple[Shape, bool]:
    """The shape that all the values broadcast to, and whether they must first be flattened."""
    if is_flat := any(x.op == "reshape" and x.size != 1 for x in varying):
        shapes: list[Shape] = [(x.size,) for x in varying]
    else:
        shapes = [x.shape for x in varying]
    try:
        shape = common_shape(shapes)
    except ProgramError:
        raise _NotElementwise from None
    if 0 in shape or all(x != shape for x in shapes[: len(state)]):
        raise _NotElementwise
    return shape, is_flat


def _work(values: Sequence[Value]) -> int:
    return 1 + sum(
        x.attr.trips * _work(walk(x.attr.following))
        if x.op == "elementwise_for"
        else instructions(x, running=True)
        for x in values
    )
