"""Each loop and branch runs in one of three ways, and this pass chooses which.

An elementwise loop goes inside an elementwise kernel. One whose work is too small to pay for
launches becomes a serial nest. The others stay, to be steps of the plan, and their bodies are
lowered as programs of their own, with updates in place.
"""

from collections.abc import Callable, Sequence

from compiler.ir.hlo.flow import TensorLoop, placeholder, replace_flow, results_of, with_bodies
from compiler.ir.hlo.ordering import Scatter
from compiler.ir.hlo.slices import expanded
from compiler.ir.kinds import MOVEMENTS, SLICING, SOURCES, is_elementwise
from compiler.ir.rewrite import users_of, walk
from compiler.ir.serial import SerialFusion
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value
from compiler.passes.flow.elementwise import as_elementwise, with_counter
from compiler.passes.overwrites import is_in_memory, underlying
from compiler.passes.serial.calls import serial_flow, serial_update
from compiler.passes.serial.in_place import scatter_without_casts
from compiler.passes.serial.rules import SerialRules

# Applies the other passes before fusion to a body, and this one too.
Prepare = Callable[[Sequence[Value]], Sequence[Value]]

# An update is small, and so worth a launch of its own, if its tensor is this many times as large.
_SMALL_SHARE = 4


def lower_flow(outputs: Sequence[Value], rules: SerialRules, prepare: Prepare) -> Sequence[Value]:
    def replace(flow: Value, wanted: list[int]) -> Sequence[Value]:
        # A count that is computed takes launches of its own in an elementwise loop.
        is_planned = flow.op == "for" and flow.attr.trips is not None
        results = (
            (as_elementwise(flow) if is_planned else None)
            or serial_flow(flow, rules)
            or (None if is_planned else as_elementwise(flow))
            or launched(flow)
        )
        return [results[at] for at in wanted]

    def launched(flow: Value) -> Sequence[Value]:
        results = _as_step(flow)
        step = with_bodies(results[0].args[0], lambda x: prepare(_updated_in_place(x, rules)))
        return [x.with_args((step,)) for x in results]

    lowered = replace_flow(outputs, replace)
    return lowered if lowered is outputs else expanded(lowered)


def _as_step(flow: Value) -> Sequence[Value]:
    """The results of a form that a plan's steps have: a fixed count, or a flag that is read."""
    if flow.op == "if":
        return results_of(flow, flow.attr.then)
    loop, outside, count = TensorLoop.of(flow), set(flow.args), len(flow.attr.following)
    if not isinstance(loop.count, Value):
        return with_counter(loop, outside).closed(outside)[:count]
    going = loop.count > 0
    loop = loop._replace(
        count=None,
        state=(placeholder(going), *loop.state),
        initial=(going, *loop.initial),
        following=(loop.trip + 1 < loop.count, *loop.following),
    )
    return with_counter(loop, outside).closed(outside)[1 : 1 + count]


def _updated_in_place(outputs: Sequence[Value], rules: SerialRules) -> Sequence[Value]:
    """A body in which an update costs what it writes, and not what its tensor holds."""
    outputs = scatter_without_casts(outputs)
    order = walk(outputs)
    users = users_of(order, outputs)
    new: dict[Value, Value] = {}
    for value in order:
        new[value] = value.with_args(tuple([new[x] for x in value.args]))
        is_update = value.op == "update_slice" or isinstance(value.attr, Scatter)
        if is_update and is_in_memory(underlying(value.args[0])):
            leaves = _leaves(value, users)
            result = serial_update(value, {x: new[x] for x in leaves}, rules)
            if _is_better_in_place(value, result.args[0].attr.fusion, rules):
                new[value] = result
    return expanded([new[x] for x in outputs])


def _leaves(update: Value, users: dict[Value, list[Value | None]]) -> list[Value]:
    """The values that an update's kernel loads. It computes for itself what nothing else needs."""

    def may_fuse(x: Value) -> bool:
        is_simple = is_elementwise(x.op) or x.op in MOVEMENTS | SOURCES | SLICING
        return is_simple and x.op not in ("copy", "update_slice", "nonzero")

    inside: set[Value | None] = {update}
    for value in reversed(walk(update.args, children=lambda x: x.args if may_fuse(x) else ())):
        is_cheap = not is_elementwise(value.op) or value.size == 1
        is_private = inside.issuperset(users[value])
        if may_fuse(value) and (is_cheap or is_private) and not inside.isdisjoint(users[value]):
            inside.add(value)
    order = walk([update], children=lambda x: x.args if x in inside else ())
    return [x for x in order if x not in inside]


def _is_better_in_place(update: Value, nest: SerialFusion, rules: SerialRules) -> bool:
    base, part = underlying(update.args[0]), update.args[1 if update.op == "update_slice" else 2]
    is_small = surely_at_most(_SMALL_SHARE * part.size, base.size)
    if update.op == "scatter":
        is_one_row = surely_at_most(update.args[1].size, 1)
        return is_one_row or (is_small and surely_at_most(part.size, rules.most_scattered))
    # A large part that needs a temporary would be written twice.
    return is_small or not nest.temporary_bytes
