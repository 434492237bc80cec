"""A loop that changes a few rows of its state on each trip writes only those rows.

Otherwise a loop that fills a tensor row by row, as a scan does, would take quadratic time.
"""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.ir.movement import stored
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import surely_at_most
from compiler.ir.tensor import cast, reshape
from compiler.ir.value import Value, broadcast, const, node

# On a GPU, each column's thread applies all of a trip's updates in turn.
MOST_UPDATES = 64


class Body(NamedTuple):
    state: list[Value]
    following: list[Value]


def with_updates_in_place(body: Body) -> Body:
    """Such state takes its scatter's shape and dtype, and its scatter no longer reads it."""
    for position in range(len(body.state)):
        body = _in_place(body, position) or body
    return body


def is_in_place(value: Value) -> bool:
    """For a value before or after it is scheduled."""
    return value.op == "scatter" and getattr(value.attr, "rule", value.attr).state is not None


def like(x: Value, other: Value) -> Value:
    return reshape(cast(x, other.dtype), other.shape)


def _in_place(body: Body, position: int) -> Body | None:
    before, sources = body.state[position], list(map(_source, body.following))
    scatter = sources[position]
    if scatter.op != "scatter" or is_in_place(scatter) or sources.count(scatter) > 1:
        return None
    tensor, *operands = scatter.args
    is_few = surely_at_most(operands[0].size, MOST_UPDATES)
    if _source(tensor) is not before or not is_few or not _are_casts_to(scatter, body, position):
        return None
    # Updates that come from the state are complete before any of it changes.
    kept = [stored(x) if before in walk([x]) else x for x in operands]
    unread = broadcast(cast(const(0, scatter.dtype.carrier), scatter.dtype), tensor.shape)
    attr = scatter.attr._replace(state=position)
    new = node("scatter", scatter.dtype, (unread, *kept), attr, scatter.shape)
    following = substitute(body.following, {scatter: new})
    following[position] = new
    if before in walk(following, {new}):
        return None
    state = list(body.state)
    state[position] = node("input", new.dtype, (), before.attr, new.shape)
    return Body(state, substitute(following, {before: like(state[position], before)}))


def _are_casts_to(scatter: Value, body: Body, position: int) -> bool:
    """Whether the state only ever goes between the scatter's dtype and that dtype's carrier."""
    steps = [*_steps(body.following[position]), *_steps(scatter.args[0])]
    return all(x.dtype in (scatter.dtype, scatter.dtype.carrier) for x in steps)


def _steps(value: Value) -> Sequence[Value]:
    """The reshapes and casts that end in the value, from the value that they start with."""
    return walk([value], children=lambda x: x.args if x.op in ("reshape", "cast") else ())


def _source(value: Value) -> Value:
    return _steps(value)[0]
