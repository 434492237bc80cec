"""A program for a serial nest, in which every body leaves its tensors where it found them.

    for: x = a @ x      ->      for: x = overwrite(x, sum(a * x, axis=1))

A loop then has one buffer for each tensor of its state, and both arms of a branch write to the same
ones. Products become sums, as a nest has no tiles.
"""

import itertools
from collections.abc import Mapping, Sequence

from compiler.dtypes import BOOLEAN
from compiler.ir.hlo.flow import (
    FLOW,
    Arms,
    bodies_of,
    parameter,
    replace_flow,
    results_of,
    with_bodies,
)
from compiler.ir.hlo.ordering import Scatter
from compiler.ir.hlo.tensor import cast, reshape
from compiler.ir.kinds import ANCHORS, MOVEMENTS
from compiler.ir.rewrite import dependents, rewrite, substitute, walk
from compiler.ir.value import Value, node
from compiler.passes.overwrites import STEPS, buffer_owner, is_in_memory, underlying
from compiler.passes.products.lowering import as_reduction

_labels = itertools.count()


def is_supported(outputs: Sequence[Value]) -> bool:
    """Whether a nest has statements for all that these need."""

    def has_statement(x: Value) -> bool:
        if x.op in FLOW:
            return all(map(is_supported, bodies_of(x)))
        if x.op == "scan":
            return x.dtype.kind != "complex"
        return x.op in ("reduce", "dot", "scatter") or x.op not in ANCHORS | STEPS

    return all(map(has_statement, walk(outputs)))


def in_place(outputs: Sequence[Value]) -> Sequence[Value]:
    def replace(flow: Value, wanted: list[int]) -> Sequence[Value]:
        flow = with_bodies(flow, in_place)
        if flow.op == "if":
            results = results_of(_in_one_place(flow), flow.attr.then)
        else:
            places = {at: parameter(at, x) for at, x in enumerate(flow.attr.following)}
            loop = with_bodies(flow, lambda body: written_to(places, body))
            results = results_of(loop, flow.attr.following)
        return [results[at] for at in wanted]

    def without_products(x: Value) -> Value | None:
        return as_reduction(x) if x.op == "dot" else None

    return replace_flow(rewrite(scatter_without_casts(outputs), without_products), replace)


def written_to(places: Mapping[int, Value], outputs: Sequence[Value]) -> list[Value]:
    """The outputs, with those that are tensors in the inputs that are their places."""
    outputs = list(outputs)
    for position, place in places.items():
        value = outputs[position]
        if value.size == 1 or buffer_owner(value) is place:
            continue
        written = node("overwrite", value.dtype, (place, value), None, value.shape)
        others = substitute(outputs, {value: written})
        is_computed = not is_in_memory(underlying(value)) and underlying(value).op not in MOVEMENTS
        if is_computed and not _needs_both(others, written, place):
            outputs = others  # They read it from its place, and so it is computed once.
        outputs[position] = written
    return outputs


def _needs_both(outputs: Sequence[Value], new: Value, old: Value) -> bool:
    """Whether something is computed from both a tensor and what overwrites it."""
    order = walk(outputs, {new})
    return not dependents([new], order).isdisjoint(dependents([old], order))


def _in_one_place(branch: Value) -> Value:
    """Each tensor that a branch gives goes where one of its arms left it, or in a new operand."""
    operands, places = list(branch.args), dict[int, Value]()
    for position, results in enumerate(zip(*branch.attr, strict=True)):
        like = results[0]
        free = [
            x for x in map(buffer_owner, results) if x.op == "input" and x not in places.values()
        ]
        if like.size == 1:
            continue
        if not free:
            operands.append(node("empty", like.dtype, (), next(_labels), like.shape))
        places[position] = free[0] if free else parameter(len(operands) - 1, like)
    arms = Arms(*(tuple(written_to(places, arm)) for arm in branch.attr))
    return node("if", BOOLEAN, tuple(operands), arms)


def scatter_without_casts(outputs: Sequence[Value]) -> Sequence[Value]:
    """Bools and halves are replaced in their own buffers, and not in converted copies of those."""

    def rule(value: Value) -> Value | None:
        match value:
            case Value("cast", (Value("scatter", (rows, positions, updates)) as scatter,)):
                tensor = underlying(rows)
                is_converted = tensor.op == "cast" and tensor.args[0].dtype is value.dtype
                if is_converted and scatter.attr == Scatter("replace"):
                    rows, updates = reshape(tensor.args[0], rows.shape), cast(updates, value.dtype)
                    operands = (rows, positions, updates)
                    return node("scatter", value.dtype, operands, scatter.attr, value.shape)
        return None

    return rewrite(outputs, rule)
