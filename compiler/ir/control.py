"""Rare paths and bounded loops in scalar code. A lane's result never depends on its neighbours."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, INT32
from compiler.ir.machine import make_complex, parts_of
from compiler.ir.value import Value, ValueLike, const, node, unify

_loop_labels = itertools.count()


class Loop(NamedTuple):
    """The parts of a `loop` node. `going` and `following` are computed from `carried`.

    The node's attribute is the most trips. If it has none, `going` is the same in every lane.
    """

    initial: tuple[Value, ...]
    carried: tuple[Value, ...]
    following: tuple[Value, ...]
    trip: Value
    going: Value

    @classmethod
    def of(cls, loop: Value) -> "Loop":
        *state, trip, going = loop.args
        count = len(state) // 3
        initial, carried, following = (tuple(state[i * count : (i + 1) * count]) for i in range(3))
        return cls(initial, carried, following, trip, going)


class Branch(NamedTuple):
    """The parts of a `cond` node."""

    condition: Value
    rare: tuple[Value, ...]
    usual: tuple[Value, ...]

    @classmethod
    def of(cls, branch: Value) -> "Branch":
        count = len(branch.args) // 2
        return cls(branch.args[0], branch.args[1 : 1 + count], branch.args[1 + count :])


def _results(group: Value, like: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(node("result", value.dtype, (group,), index) for index, value in enumerate(like))


def cond_each(
    condition: Value, rare: Sequence[ValueLike], usual: Sequence[ValueLike]
) -> tuple[Value, ...]:
    """`cond` for several real values behind one branch."""
    rares, usuals = zip(*(unify(*pair) for pair in zip(rare, usual, strict=True)), strict=True)
    return _results(node("cond", BOOLEAN, (condition, *rares, *usuals)), rares)


def cond(condition: Value, rare: ValueLike, usual: ValueLike) -> Value:
    """`select`, but what only `rare` needs is computed only when some lane takes it.

    The other lanes then compute it too, so it must be harmless on any input.
    """
    return cond_each(condition, [rare], [usual])[0]


def repeat(
    trips: int,
    initial: Sequence[Value],
    step: Callable[..., Sequence[Value]],
    going: Callable[..., Value] | None = None,
) -> tuple[Value, ...]:
    """Apply `step(trip, *state)` to real-valued state at most `trips` times; `trip` is an int32.

    A lane stops for good once `going(*state)` is false, and the loop once every lane has.
    """
    label = next(_loop_labels)
    trip = node("carried", INT32, (), (label, -1))
    carried = [node("carried", x.dtype, (), (label, index)) for index, x in enumerate(initial)]
    unfinished = going(*carried) if going else const(True, BOOLEAN)
    parts = (*initial, *carried, *step(trip, *carried), trip, unfinished)
    return _results(node("loop", BOOLEAN, parts, trips), initial)


def counted_repeat(
    trips: Value, initial: Sequence[Value], step: Callable[..., Sequence[Value]], label: int
) -> tuple[Value, ...]:
    """Apply `step(*state)` as often as an int32 says, which is the same in all lanes.

    `label` is unique in its kernel.
    """
    trip, flat = node("carried", INT32, (), (f"loop{label}", -1)), _real_parts(initial)
    carried = [node("carried", x.dtype, (), (f"loop{label}", i)) for i, x in enumerate(flat)]
    following = _real_parts(step(*_typed_like(initial, carried)))
    group = node("loop", BOOLEAN, (*flat, *carried, *following, trip, trip < trips))
    return _typed_like(initial, _results(group, flat))


def _real_parts(values: Sequence[Value]) -> list[Value]:
    return [part for value in values for part in parts_of(value)]


def _typed_like(like: Sequence[Value], parts: Sequence[Value]) -> tuple[Value, ...]:
    rest = iter(parts)
    return tuple(
        make_complex(next(rest), next(rest)) if x.dtype.kind == "complex" else next(rest)
        for x in like
    )


def eager_operands(value: Value) -> Sequence[Value]:
    """The operands that a value always needs, leaving out a rare path and a loop's body."""
    if value.op == "cond":
        branch = Branch.of(value)
        return (branch.condition, *branch.usual)
    return Loop.of(value).initial if value.op == "loop" else value.args
