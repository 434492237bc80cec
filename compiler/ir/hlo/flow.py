"""Loops and branches over tensors: the nodes `for`, `while` and `if`.

Each has closed bodies, which are programs whose inputs are numbered as the node's operands are. So
nothing in a body is computed unless that body runs.

    for(*initial, *captured[, count])     the state after `count` trips
    while(going, *initial, *captured)     the state once its first value, a bool, is false
    if(condition, *captured)              the results of the arm that the condition picks

To build or change one, work on a `TensorLoop` or a `TensorBranch`, whose bodies are open: they
use outer values directly. `closed` then makes the node.
"""

import itertools
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import ProgramError
from compiler.ir.rewrite import in_place_of, substitute, walk
from compiler.ir.value import Value, node

LOOPS = frozenset({"for", "while"})
FLOW = LOOPS | {"if"}

# The input of a loop's body that counts its trips from 0.
TRIP = node("input", INT64, (), -2)

_labels = itertools.count()


class LoopBody(NamedTuple):
    """The attribute of a loop."""

    # The state after a trip.
    following: tuple[Value, ...]
    # The number of trips, if that is known when planning. If not, a `for` has it as an operand.
    trips: int | None
    # The most trips that there can be, if any bound is known.
    most: int | None


class Arms(NamedTuple):
    """The attribute of an `if`."""

    then: tuple[Value, ...]
    otherwise: tuple[Value, ...]


def parameter(position: int, like: Value) -> Value:
    """A closed body's input at this position, with the type and shape of `like`."""
    return node("input", like.dtype, (), position, like.shape)


def results_of(group: Value, like: Sequence[Value]) -> tuple[Value, ...]:
    """The results of a node that has several, which are typed as `like` is."""
    return tuple(node("result", x.dtype, (group,), at, x.shape) for at, x in enumerate(like))


def placeholder(like: Value) -> Value:
    """Stands in an open body for a value that changes from trip to trip."""
    return node("state", like.dtype, (), next(_labels), like.shape)


def bodies_of(flow: Value) -> tuple[tuple[Value, ...], ...]:
    return tuple(flow.attr) if flow.op == "if" else (flow.attr.following,)


def with_bodies(flow: Value, change: Callable[[Sequence[Value]], Sequence[Value]]) -> Value:
    bodies = [in_place_of(body, tuple(change(body))) for body in bodies_of(flow)]
    attr = Arms(*bodies) if flow.op == "if" else flow.attr._replace(following=bodies[0])
    return node(flow.op, BOOLEAN, flow.args, attr)


class TensorLoop(NamedTuple):
    """A loop whose `following` state is computed from the placeholders `trip` and `state`."""

    # A size, an int64 scalar, or None to go on while the first value of the state is true.
    count: int | Value | None  # type: ignore[assignment]
    most: int | None
    trip: Value
    state: tuple[Value, ...]
    initial: tuple[Value, ...]
    following: tuple[Value, ...]

    @classmethod
    def of(cls, loop: Value) -> "TensorLoop":
        following, trips, most = loop.attr
        initial = loop.args[: len(following)]
        trip, *state = map(placeholder, (TRIP, *initial))
        opened = applied(following, (*state, *loop.args[len(state) :]), trip)
        count = loop.args[-1] if loop.op == "for" and trips is None else trips
        return cls(count, most, trip, tuple(state), initial, opened)

    def closed(self, outside: Container[Value]) -> tuple[Value, ...]:
        """Makes the node, and gives its final state.

        The values in `outside` become operands, and so are not computed again in each trip.
        """
        for before, after in zip(self.initial, self.following, strict=True):
            if (before.dtype, before.shape) != (after.dtype, after.shape):
                raise ProgramError(
                    f"a loop's state must keep its type, but {before.dtype} {list(before.shape)} "
                    f"becomes {after.dtype} {list(after.shape)}"
                )
        captured = _captured(self.following, {self.trip, *self.state}, outside)
        inputs = {x: parameter(at, x) for at, x in enumerate([*self.state, *captured])}
        following = tuple(substitute(self.following, inputs | {self.trip: TRIP}))
        operands = (*self.initial, *captured)
        if isinstance(self.count, Value):
            operands, attr = (*operands, self.count), LoopBody(following, None, self.most)
        else:
            attr = LoopBody(following, self.count, self.most if self.count is None else self.count)
        op = "while" if self.count is None else "for"
        return results_of(node(op, BOOLEAN, operands, attr), self.initial)


class TensorBranch(NamedTuple):
    """An `if` whose arms use outer values directly."""

    condition: Value
    then: tuple[Value, ...]
    otherwise: tuple[Value, ...]

    @classmethod
    def of(cls, branch: Value) -> "TensorBranch":
        return cls(branch.args[0], *(applied(arm, branch.args) for arm in branch.attr))

    def closed(self, outside: Container[Value]) -> tuple[Value, ...]:
        """Makes the node, and gives its results.

        The values in `outside` become operands. Any other is computed only if its arm is taken.
        """
        for x, y in zip(self.then, self.otherwise, strict=True):
            if (x.dtype, x.shape) != (y.dtype, y.shape):
                raise ProgramError(
                    f"a branch must give one type, but gives {x.dtype} {list(x.shape)} on one "
                    f"side and {y.dtype} {list(y.shape)} on the other"
                )
        pairs = list(zip(self.then, self.otherwise, strict=True))
        captured = _captured([*self.then, *self.otherwise], (), outside)
        inputs = {x: parameter(at, x) for at, x in enumerate(captured, 1)}
        arms = Arms(*(tuple(substitute(arm, inputs)) for arm in (self.then, self.otherwise)))
        results = results_of(node("if", BOOLEAN, (self.condition, *captured), arms), self.then)
        # Results that are the same on both sides are one, so that what follows is shared too.
        firsts: dict[tuple[Value, Value], Value] = {}
        return tuple(map(firsts.setdefault, pairs, results))


def applied(
    body: Sequence[Value], operands: Sequence[Value], trip: Value = TRIP
) -> tuple[Value, ...]:
    """A closed body's results for these operands."""
    inputs = {parameter(at, x): x for at, x in enumerate(operands)}
    return tuple(substitute(body, inputs | {TRIP: trip}))


def _captured(
    results: Sequence[Value], own: Container[Value], outside: Container[Value]
) -> list[Value]:
    """The outer values that an open body reads, which its node must take as operands."""

    def is_captured(x: Value) -> bool:
        return x not in own and (x.op in ("input", "number", "state") or x in outside)

    order = walk(results, children=lambda x: () if is_captured(x) else x.args)
    return [x for x in order if is_captured(x)]


def replace_flow(
    outputs: Sequence[Value],
    replace: Callable[[Value, list[int]], Sequence[Value]],
    live: Container[Value] | None = None,
) -> Sequence[Value]:
    """The outputs with each loop and branch replaced, from the first on.

    `replace` is given the node and the positions of the results that are used, and gives those.
    If it is known which values are `live`, only those count as used.
    """
    order, wanted = walk(outputs), dict[Value, list[int]]()
    for value in order:
        if value.op == "result" and value.args[0].op in FLOW and (live is None or value in live):
            wanted.setdefault(value.args[0], []).append(value.attr)
    if not wanted:
        return outputs
    new: dict[Value, Value] = {}
    results: dict[Value, dict[int, Value]] = {}
    for value in order:
        if value.op == "result" and value.attr in wanted.get(value.args[0], ()):
            new[value] = results[value.args[0]][value.attr]
            continue
        new[value] = value.with_args(tuple([new[x] for x in value.args]))
        if value in wanted:
            positions = sorted(wanted[value])
            found = in_place_of(itertools.repeat(value), replace(new[value], positions))
            results[value] = dict(zip(positions, found, strict=True))
    return [new[output] for output in outputs]
