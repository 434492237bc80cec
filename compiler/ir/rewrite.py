"""Walking and rewriting graphs without recursion, which a 1,000-term sum would overflow."""

import collections
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from compiler.ir.value import Value, node, observer
from compiler.stopping import checkpoint

Node = TypeVar("Node", bound=Hashable)
Values = TypeVar("Values", bound=Sequence[Value])


def walk(
    roots: Iterable[Node],
    known: Container[Node] = (),
    children: Callable[[Node], Sequence[Node]] = operator.attrgetter("args"),
) -> list[Node]:
    """Each value that the roots need, operands first, stopping short of the `known` ones."""
    checkpoint.get()()
    order: list[Node] = []
    seen: set[Node] = set()
    # The values that are open, each with the siblings that remain after it.
    path: list[tuple[Node, Iterator[Node]]] = []
    remaining = iter(roots)
    while True:
        for value in remaining:
            if value not in seen and value not in known:
                seen.add(value)
                path.append((value, remaining))
                remaining = iter(children(value))
                break
        else:
            if not path:
                return order
            value, remaining = path.pop()
            order.append(value)


def dependents(sources: Iterable[Value], order: Iterable[Value]) -> set[Value]:
    """The sources, and the values that are computed from any. `order` has operands first."""
    found = set(sources)
    for value in order:
        if not found.isdisjoint(value.args):
            found.add(value)
    return found


def users_of(order: Iterable[Value], outputs: Iterable[Value]) -> dict[Value, list[Value | None]]:
    """Those of `order` that read each value. None stands for whoever reads the outputs."""
    users: dict[Value, list[Value | None]] = collections.defaultdict(list)
    for value in order:
        for operand in value.args:
            users[operand].append(value)
    for value in outputs:
        users[value].append(None)
    return users


def rewrite(roots: Sequence[Value], rule: Callable[[Value], Value | None]) -> tuple[Value, ...]:
    """Apply `rule` from the leaves up, and again to what it returns, until it gives None."""
    final: dict[Value, Value] = {}
    replacements: dict[Value, Value] = {}
    stack = list(roots)
    while stack:
        value = stack[-1]
        if value in final:
            stack.pop()
        elif value in replacements:
            final[value] = final[replacements[value]]
        elif pending := [arg for arg in value.args if arg not in final]:
            stack += pending
        else:
            rebuilt = value.with_args(tuple([final[arg] for arg in value.args]))
            replacement = final[rebuilt] if rebuilt in final else rule(rebuilt)
            if replacement is None or replacement is rebuilt:
                final[value] = final[rebuilt] = rebuilt
            else:
                replacements[value] = replacement
                stack.append(replacement)
                in_place_of([rebuilt], [replacement])
    return tuple(final[root] for root in roots)


def in_place_of(old: Iterable[Value], new: Values) -> Values:
    """Gives `new`, having told any observer that its values replace the old ones.

    A pass needs this only for a graph's roots. Other replacements show when a reader is rebuilt.
    """
    if watching := observer.get():
        for pair in zip(old, new, strict=False):
            watching.replaced(*pair)
    return new


def substitute(
    roots: Sequence[Value], replacements: dict[Value, Value], fixed: Container[Value] = ()
) -> list[Value]:
    """The roots with some values replaced, looking no deeper than those and the `fixed` ones."""
    new = dict(replacements)
    for value in walk(roots, replacements, lambda x: () if x in fixed else x.args):
        new[value] = (
            value if value in fixed else value.with_args(tuple([new[x] for x in value.args]))
        )
    return [new[root] for root in roots]


def to_table(roots: Sequence[Value]) -> tuple[list[Any], dict[Value, int]]:
    """Shapeless values as rows to pickle, since a long chain of them would overflow the stack."""
    numbers = {value: number for number, value in enumerate(walk(roots))}
    return [(x.op, x.dtype, [numbers[arg] for arg in x.args], x.attr) for x in numbers], numbers


def from_table(table: list[Any]) -> list[Value]:
    values: list[Value] = []
    for op, dtype, args, attr in table:
        values.append(node(op, dtype, tuple([values[number] for number in args]), attr))
    return values


def chain_end(value: Value, passes: Callable[[Value], bool]) -> Value:
    """The first value that does not pass, going from each value to its first operand."""
    while passes(value):
        value = value.args[0]
    return value
