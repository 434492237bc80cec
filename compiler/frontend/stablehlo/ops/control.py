"""Calls, branches, loops, and the ops that only pass values along."""

import re
from typing import Any

from compiler.dtypes import INT32
from compiler.errors import ProgramError, SizesRefused, quoted
from compiler.frontend.arrays.tracing import current, op
from compiler.frontend.known import if_known, known
from compiler.frontend.stablehlo.regions import Region, stand_in
from compiler.frontend.stablehlo.table import rule
from compiler.frontend.stablehlo.tensors import converted
from compiler.frontend.stablehlo.trip_count import trip_count
from compiler.frontend.tensors import select_each
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import Symbolic, hint_of
from compiler.ir.value import Value

# A loop this short is written out, so that its trips fuse. JAX's random bits take 5 trips.
_MOST_UNROLLED_TRIPS = 5
_MOST_UNROLLED_OPS = 600


@rule("func.call", "composite")
def call(*arguments: Any, regions: list[Region]) -> list[Any]:
    return regions[-1].run(*arguments)


@rule("optimization_barrier", "sdy.sharding_constraint", "@Sharding", "@LayoutConstraint")
def unchanged(*operands: Value) -> list[Value]:
    return list(operands)


@rule("tuple")
def make_tuple(*members: Any) -> list[Any]:
    return [members]


@rule("get_tuple_element")
def get_tuple_element(members: tuple[Any, ...], *, index: int) -> list[Any]:
    return [members[index]]


@rule("@shape_assertion")
def shape_assertion(holds: Value, *sizes: Value, error_message: str = "") -> list[Value]:
    if not known(holds, "an assertion on shapes"):
        found = {str(at): str(hint_of(known(size, "a size"))) for at, size in enumerate(sizes)}
        message = re.sub(r"\{(\d+)\}", lambda match: found.get(match[1], "?"), error_message)
        raise SizesRefused(quoted(message.partition(" Please see")[0], 600))
    return []


@rule("if")
def if_else(pred: Value, *, regions: list[Region]) -> list[Value]:
    return case(converted(pred, INT32), regions=regions[::-1])


@rule("case")
def case(index: Value, *, regions: list[Region]) -> list[Value]:
    """If the index is data, every branch is computed. Out of range, it means the last."""
    if (number := if_known(index)) is not None:
        return regions[number if 0 <= number < len(regions) else -1].run()
    results = regions[-1].run()
    for number, branch in enumerate(regions[:-1]):
        others = branch.run()
        if [x.shape for x in others] != [x.shape for x in results]:
            raise ProgramError("the branches of a stablehlo.case or if give different shapes")
        results = select_each(op("Equal", index, number), others, results)
    return results


@rule("while")
def while_loop(*initial: Value, regions: list[Region]) -> list[Value]:
    """A loop that may stop early on its data runs to its bound, and holds its state once done."""
    condition, body = regions
    # What the body hands straight on stays as it is, so that a size there is still known.
    handed_on = map(int.__eq__, body.block.parameters, body.block.results)
    state = [
        x if is_fixed else stand_in(x.dtype, x.shape)
        for x, is_fixed in zip(initial, handed_on, strict=True)
    ]
    traced = [*condition.run(*state), *body.run(*state)]
    fixed = {x: first for x, first, y in zip(state, initial, traced[1:], strict=True) if x is y}
    goes_on, *following = substitute(traced, fixed)
    if [x.shape for x in following] != [x.shape for x in state]:
        raise ProgramError("the state of a stablehlo.while must keep its shapes from trip to trip")
    first = {x: start for x, start in zip(state, initial, strict=True) if x not in fixed}
    steps = {x: y for x, y in zip(state, following, strict=True) if x not in fixed}
    trips, may_stop = trip_count(goes_on, first, steps)
    following = select_each(goes_on, [*steps.values()], [*steps]) if may_stop else [*steps.values()]

    def step(*values: Value) -> list[Value]:
        return substitute(following, dict(zip(steps, values, strict=True)))

    last = [*first.values()]
    if _is_short(trips, following, [*steps]):
        for _ in range(trips):
            last = step(*last)
    else:
        last = [*current().builder.loop(trips, last, lambda _, *values: step(*values))]
    results = fixed | dict(zip(steps, last, strict=True))
    return [results[x] for x in state]


def _is_short(trips: int, following: list[Value], state: list[Value]) -> bool:
    if isinstance(trips, Symbolic) or trips > _MOST_UNROLLED_TRIPS:
        return False
    varying = set(state)
    for value in walk(following):
        if not varying.isdisjoint(value.args):
            varying.add(value)
    return trips * len(varying) <= _MOST_UNROLLED_OPS
