"""Whether a program treats the rows of its inputs apart, and what it computes for each.

A request may join a batch if both have a `Proof` with the same meaning. Its results also stay
the same to the bit if their plans `add_alike`.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from compiler.batching.meaning import ZERO, digest, meaning_of
from compiler.errors import ProgramError, ValuesNeeded
from compiler.float_mode import in_default_float_mode
from compiler.frontend.graph import build_graph
from compiler.ir.hlo.flow import FLOW, TRIP, bodies_of
from compiler.ir.hlo.rows import (
    BY_COUNT,
    Batch,
    Bounds,
    Layout,
    Mixed,
    Rows,
    batched_inputs,
    bounds_of,
    layout_of,
    together,
    with_rows,
)
from compiler.ir.hlo.slices import expanded
from compiler.ir.rewrite import walk
from compiler.ir.sizes import SizeTrace, is_same_formula
from compiler.ir.value import Value
from compiler.passes.legalise import legalise
from compiler.plan import Plan
from compiler.request import Limits, Operand, Request
from compiler.templates.families import sizes_of, with_symbols
from compiler.templates.formulas import Template

OTHER_MEANING = "it is not known to compute the same for a row at each size of batch"
_NO_ROWS = "no input has a named size as its first"
_RANDOM = "it draws random numbers"
_SIZED_BY_DATA = "data decides some of its sizes"
_DECIDED_BY_DATA = Mixed("the data of all rows together decides a loop or a branch")


class Proof(NamedTuple):
    """What a program computes for a row, at all the sizes that pass the guards."""

    guards: Template
    meaning: str | None
    # If there is no meaning, this says why the rows cannot be run together.
    obstacle: str | None = None
    # Whether the obstacle is that the program does not take these sizes.
    is_by_size: bool = False

    def covers(self, request: Request) -> bool:
        return self.guards(request, sizes_of(request)) is not None


class _Obstacle(Exception):
    pass


def add_alike(alone: Plan, batch: Plan) -> bool:
    """Whether each sum of one plan adds its terms in the order that the other's does."""

    def counted(plan: Plan) -> collections.Counter[object]:
        counts = collections.Counter[object]()
        for order, times in plan.orders:
            counts[order] += times
        return counts

    return counted(alone) == counted(batch)


@in_default_float_mode
def prove(request: Request, positions: Sequence[int], limits: Limits) -> Proof:
    """The proof for a request whose inputs at these positions have rows on their first axis."""
    trace, operands = SizeTrace(takes_functions=True), list(request.operands)
    for at in positions:
        names = (request.operands[positions[0]].size_names[0], *operands[at].size_names[1:])
        operands[at] = operands[at]._replace(size_names=names)
    if positions:
        operands = [_sized_like(x, operands[positions[0]]) for x in operands]
    symbolic = with_symbols(request._replace(operands=tuple(operands)), trace)
    meaning, obstacle, is_by_size = None, None, False
    try:
        meaning = _meaning(symbolic, positions, limits, trace)
    except ValuesNeeded as needed:
        if needed.position not in positions:
            raise
        obstacle = _SIZED_BY_DATA
    except (_Obstacle, ProgramError) as error:
        obstacle, is_by_size = str(error), isinstance(error, ProgramError)
    return Proof(Template.of_guards(sizes_of(symbolic), trace), meaning, obstacle, is_by_size)


def obstacle_for(request: Request, limits: Limits) -> str | None:
    """Why requests with one row, and otherwise of these sizes, could never run as one.

    It raises if the program does not take those sizes.
    """
    positions = batched_inputs(request)
    batched = prove(with_rows(request, positions, 3), positions, limits)
    if batched.obstacle is None:
        alone = prove(with_rows(request, positions, 1), positions, limits)
        return None if alone.meaning == batched.meaning else OTHER_MEANING
    if batched.is_by_size:
        raise ProgramError(batched.obstacle)
    return batched.obstacle


def _sized_like(operand: Operand, batched: Operand) -> Operand:
    """Gives the batch's size to every axis with its name, though only first axes are joined."""
    name, rows = batched.size_names[0], (batched.shape or ())[0]
    if name not in operand.size_names:
        return operand
    pairs = zip(operand.shape or (), operand.size_names, strict=True)
    return operand._replace(shape=tuple(rows if x == name else size for size, x in pairs))


def _meaning(request: Request, positions: Sequence[int], limits: Limits, trace: SizeTrace) -> str:
    if not positions or request.program.takes_seed:
        raise _Obstacle(_RANDOM if positions else _NO_ROWS)
    if any(request.operands[at].values for at in positions):
        raise _Obstacle(_SIZED_BY_DATA)
    graph = build_graph(request, limits)
    if graph.refusal or any(x.varying for x in graph.results):
        raise _Obstacle(_SIZED_BY_DATA)
    batch = Batch((request.operands[positions[0]].shape or ())[0])
    inputs = []
    for at, operand in enumerate(request.operands):
        if any(map(batch.is_in, (operand.shape or ())[at in positions :])):
            raise _Obstacle("the batch's size is also that of an axis which is not the first")
        has_rows = at in positions and batch.is_in(batch.size)
        inputs.append(_Fact(Rows(1) if has_rows else None, f"input {at}"))
    outputs = legalise(graph.outputs)
    facts = _facts(outputs, inputs, batch)
    shapes = [batch.row_shape(x.shape) for x in outputs]
    for output, shape, fact in zip(outputs, shapes, facts, strict=True):
        # An output is cut into equal blocks, so its rows must not be interleaved.
        axis = batch.axis_of(output.shape)
        layout = together([fact.layout, None if axis is None else Rows(shape[axis])])
        if isinstance(layout, Mixed):
            raise _Obstacle(layout.how)
    # Shapes are compared by their formulas, which cannot show that the batch must equal a size.
    if any(relation == "==" and batch.is_in(size) for size, relation, _ in trace.guards):
        raise ProgramError("it ties the size of the batch to another size")
    return digest(shapes, [x.dtype.name for x in outputs], [x.meaning for x in facts])


class _Fact(NamedTuple):
    """What is known of a value: where its rows lie, what it computes, and any integer bounds."""

    layout: Layout
    meaning: str
    bounds: Bounds | None = None


def _facts(outputs: Sequence[Value], inputs: Sequence[_Fact], batch: Batch) -> list[_Fact]:
    outputs = expanded(outputs)
    facts: dict[Value, _Fact] = {}
    results: dict[Value, list[_Fact]] = {}
    for value in walk(outputs):
        if value.op == "result" and value.args[0] in results:
            facts[value] = results[value.args[0]][value.attr]
        elif value.op == "input":
            facts[value] = _Fact(None, "trip") if value is TRIP else inputs[value.attr]
        elif value.op in FLOW:
            results[value] = _of_flow(value, [facts[x] for x in value.args], batch)
        else:
            facts[value] = _of_op(value, [facts[x] for x in value.args], batch)
    return [facts[x] for x in outputs]


def _of_op(value: Value, operands: Sequence[_Fact], batch: Batch) -> _Fact:
    """A comparison that is never true counts as a constant, even if it uses the batch's size."""
    if value.op == "select" and operands[0].meaning == ZERO and operands[0].bounds == (0, 0):
        return operands[2]
    bounds = [x.bounds for x in operands]
    own = bounds_of(value, bounds)
    if own and value.op in ("lt", "le"):
        return _Fact(None if batch.axis_of(value.shape) is None else Rows(None), ZERO, own)
    layout = layout_of(value, [x.layout for x in operands], [*bounds, own], batch)
    if isinstance(layout, Mixed):
        return _Fact(layout, "", own)
    return _Fact(layout, meaning_of(value, [x.meaning for x in operands], batch), own)


def _of_flow(flow: Value, operands: Sequence[_Fact], batch: Batch) -> list[_Fact]:
    bodies = bodies_of(flow)
    count = len(bodies[0])
    inputs = [_Fact(x.layout, f"input {at}") for at, x in enumerate(operands)]
    while True:
        found = [_facts(body, inputs, batch) for body in bodies]
        pairs = zip(*found, *([] if flow.op == "if" else [inputs[:count]]), strict=True)
        layouts = [
            together([x.layout, y.layout]) if x.layout or y.layout else None for x, y in pairs
        ]
        if flow.op == "if" or all(map(_is_settled, (x.layout for x in inputs), layouts)):
            break
        inputs[:count] = [x._replace(layout=y) for x, y in zip(inputs, layouts, strict=False)]
    trips = None if flow.op == "if" else flow.attr.trips
    if flow.op == "for":
        deciding = operands[-1].layout if trips is None else batch.is_in(trips) and BY_COUNT
    else:
        deciding = inputs[0].layout
    if deciding:
        layouts = [deciding if isinstance(deciding, Mixed) else _DECIDED_BY_DATA] * count
    meanings = [[x.meaning for x in facts] for facts in (operands, *found)]
    whole = digest(flow.op, trips, meanings)
    return [_Fact(layout, f"{whole} {at}") for at, layout in enumerate(layouts)]


def _is_settled(before: Layout, after: Layout) -> bool:
    """A loop's state only goes from repeating to having rows, and from there to being mixed."""
    if isinstance(before, Rows) and isinstance(after, Rows):
        return is_same_formula(before.step or 0, after.step or 0)
    return type(before) is type(after)
