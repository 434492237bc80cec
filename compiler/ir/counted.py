"""Counted loops over tensors. A loop's body is a closed program, with inputs of its own."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.dtypes import BOOLEAN
from compiler.errors import ProgramError
from compiler.ir.rewrite import substitute, walk
from compiler.ir.value import Value, node

_labels = itertools.count()


class CountedLoop(NamedTuple):
    """The attribute of a `for` node, whose operands are the first state and then the invariants.

    The body's inputs are numbered as those operands are, and `following` is the next state.
    """

    trips: int
    following: tuple[Value, ...]


def parameter(position: int, like: Value) -> Value:
    return node("input", like.dtype, (), position, like.shape)


def results_of(group: Value, like: Sequence[Value]) -> tuple[Value, ...]:
    """The results of a node that has several, which are typed as `like` is."""
    return tuple(node("result", x.dtype, (group,), at, x.shape) for at, x in enumerate(like))


def counted_loop(
    trips: int, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> tuple[Value, ...]:
    """`state = step(*state)`, `trips` times. `step` is traced once, and may use outer values."""
    if trips <= 0:
        return tuple(initial)
    label = next(_labels)
    state = [node("state", x.dtype, (), (label, at), x.shape) for at, x in enumerate(initial)]
    following = tuple(step(*state))
    for before, after in zip(initial, following, strict=True):
        if (before.dtype, before.shape) != (after.dtype, after.shape):
            raise ProgramError(
                f"a loop's state must keep its type, but {before.dtype} {list(before.shape)} "
                f"becomes {after.dtype} {list(after.shape)}"
            )
    operands = dict(zip(state, initial, strict=True))
    operands |= {value: value for value in _invariants(following, state)}
    inputs = {value: parameter(position, value) for position, value in enumerate(operands)}
    body = CountedLoop(trips, tuple(substitute(following, inputs)))
    return results_of(node("for", BOOLEAN, tuple(operands.values()), body), initial)


def _invariants(following: Sequence[Value], state: Sequence[Value]) -> list[Value]:
    """What the body reads from outside it. Values that need no input are made afresh inside."""
    varying, needs_input, read = set(state), set[Value](), list(following)
    for value in walk(following):
        if not varying.isdisjoint(value.args):
            varying.add(value)
            read += value.args
        elif value.op in ("input", "state", "number") or not needs_input.isdisjoint(value.args):
            needs_input.add(value)
    return [value for value in read if value in needs_input and value not in varying]
