"""A body without its rare paths, and the test for when that is not the whole answer."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from compiler.ir.control import Branch, eager_operands
from compiler.ir.rewrite import walk
from compiler.ir.value import Value


class FastPath(NamedTuple):
    """Straight-line `values`, which are right wherever none of `rare_if` is true."""

    values: list[Value]
    rare_if: list[Value]
    size: int


def fast_path(values: Sequence[Value]) -> FastPath | None:
    """The values without their rare paths, or None for a body that loops whatever its inputs."""
    new: dict[Value, Value] = {}
    conditions: dict[Value, None] = {}
    for value in walk(values, children=eager_operands):
        if value.op == "loop":
            return None
        if value.op == "cond":
            conditions[new[Branch.of(value).condition]] = None
        elif value.op == "result":
            new[value] = new[Branch.of(value.args[0]).usual[value.attr]]
        else:
            new[value] = value.with_args(tuple([new[arg] for arg in value.args]))
    rare_if = [functools.reduce(operator.or_, conditions)] if conditions else []
    return FastPath([new[x] for x in values], rare_if, sum(1 for value in new if value.args))
