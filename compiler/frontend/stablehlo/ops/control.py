"""Calls, branches, loops, and the ops that only pass values along."""

import re
from collections.abc import Sequence
from typing import Any

from compiler.errors import SizesRefused, quoted
from compiler.frontend.known import if_known, known
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.regions import Region
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value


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
def if_else(pred: Value, *, regions: list[Region]) -> Sequence[Value]:
    then, otherwise = regions
    if (holds := if_known(pred)) is not None:
        return (then if holds else otherwise).run()
    return current().builder.branch(pred, then.run, otherwise.run)


@rule("case")
def case(index: Value, *, regions: list[Region]) -> Sequence[Value]:
    """An index that is out of range means the last branch."""
    last = len(regions) - 1
    if (number := if_known(index)) is not None:
        return regions[number if 0 <= number < last else last].run()
    unsigned = op("Bitcast", index, to=index.dtype.unsigned)

    def one_of(first: int, stop: int) -> Sequence[Value]:
        if stop - first == 1:
            return regions[first].run()
        middle = (first + stop) // 2
        return current().builder.branch(
            op("Less", unsigned, middle),
            lambda: one_of(first, middle),
            lambda: one_of(middle, stop),
        )

    return one_of(0, len(regions))


@rule("while")
def while_loop(*initial: Value, regions: list[Region]) -> list[Value]:
    condition, body = regions
    # A value that the body returns unchanged is kept out of the state, so a size in it stays known.
    pairs = enumerate(zip(body.block.parameters, body.block.results, strict=True))
    changing = [at for at, (before, after) in pairs if before != after]

    def whole(state: Sequence[Value]) -> list[Value]:
        return [*(dict(enumerate(initial)) | dict(zip(changing, state, strict=True))).values()]

    def tested(values: Sequence[Value]) -> list[Value]:
        return [*condition.run(*values), *(values[at] for at in changing)]

    def step(_trip: Value, _going: Value, *state: Value) -> list[Value]:
        return tested(body.run(*whole(state)))

    return whole(current().builder.while_loop(tested(initial), step)[1:])
