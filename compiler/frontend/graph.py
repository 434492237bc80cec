"""The `tf` stage: a request's program, checked against its operands, as a typed graph of ops."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from compiler.dtypes import COMPLEX128, FLOAT64, INT64, UINT64, DType, parse_dtype
from compiler.errors import Fault, ProgramError, TooManyTrips
from compiler.frontend.arrays.cells import in_cell
from compiler.frontend.arrays.untyped import WIDEST, Untyped, settled
from compiler.frontend.builder import implicit_cast
from compiler.frontend.expression.interpreter import Interpreter
from compiler.frontend.expression.source import Source, parse
from compiler.frontend.extents import SizeNeeded, bounds_of, extents_in, with_lengths
from compiler.frontend.functions.table import FUNCTIONS
from compiler.frontend.functions.tensorflow import apply_op
from compiler.frontend.imported import trace_imported
from compiler.frontend.inputs import Input
from compiler.frontend.known import Unknown
from compiler.frontend.names import find_op
from compiler.frontend.operands import bind
from compiler.frontend.readings import ReadingNeeded, Readings
from compiler.frontend.tracing import TracingContext, current
from compiler.ir.rewrite import substitute, walk
from compiler.ir.value import Value, node
from compiler.plan import Tensor
from compiler.request import Limits, NumberKind, Request, Shape

# An unranked kernel is lowered for this shape, and its code holds no trace of it.
STAND_IN_SHAPE = (1024,)


class Graph(NamedTuple):
    inputs: tuple[Tensor, ...]
    # The outputs are what the plan writes: each result's storage, and then the lengths of any
    # extents. The results are the types that the caller sees.
    outputs: tuple[Value, ...]
    results: tuple[Tensor, ...]
    ranked: bool
    # The vector behind each of the request's readings that the program has used.
    readings: tuple[Value, ...] = ()
    # A probe's one output is the vector for the next reading. This is the error to give a caller
    # who wants a plan and cannot run the probe.
    refusal: Fault | None = None

    def shape_of(self, tensor: Tensor) -> Shape:
        return STAND_IN_SHAPE if tensor.shape is None else tensor.shape


def build_graph(request: Request, limits: Limits) -> Graph:
    """Traces the program whole or, if data decides a size or a branch, up to its next reading."""
    expr = request.program.expr
    source = None if expr is None else parse(expr, limits)
    inputs = bind(request, limits)
    ranked = all(operand.shape is not None for operand in inputs)
    if not ranked and any(operand.shape for operand in inputs):
        missing = next(operand.name for operand in inputs if operand.shape is None)
        raise ProgramError(
            f"operand {missing} has no shape: give every operand one, "
            "or none for the unranked kernel"
        )
    trace = functools.partial(_outputs, request, source, inputs, limits, ranked)
    if not request.readings:
        try:
            return _store_numbers(inputs, trace(), ranked)
        except (Unknown, SizeNeeded, TooManyTrips):
            if not ranked:
                raise
    readings, refusal = Readings(request.readings), None
    try:
        with readings.active():
            outputs = trace()
    except ReadingNeeded as needed:
        outputs, refusal = [needed.vector], needed.refusal
    is_cut = bool(request.readings or refusal)
    graph = _store_numbers(inputs, outputs, ranked, readings.vectors if is_cut else None)
    return graph._replace(refusal=refusal)


def _outputs(
    request: Request, source: Source | None, inputs: list[Input], limits: Limits, ranked: bool
) -> list[Value]:
    if request.program.format:
        return [*trace_imported(request.program, inputs, limits)]
    tracing = TracingContext(
        limits, inputs, None if request.dtype is None else parse_dtype(request.dtype), ranked
    )
    with tracing.active():
        if source is None:
            outputs = _op_results(request, inputs)
        else:
            outputs = Interpreter(
                source, tracing, {x.name: in_cell(input_value(x)) for x in inputs}
            ).outputs()
    if not ranked and any(output.shape == () for output in outputs):
        raise ProgramError("each output of an unranked kernel must depend on a tensor: give shapes")
    return outputs


def input_value(operand: Input) -> Value | Untyped:
    """What the traced program sees for an input: a tensor, or a number with no dtype."""
    if operand.dtype is None:
        return Untyped.bare(operand.position, operand.number or "float")
    shape = STAND_IN_SHAPE if operand.shape is None else operand.shape
    value = node("input", operand.dtype, (), operand.position, shape)
    current().python_bools.update([value] * (operand.number == "bool"))
    return value


def _op_results(request: Request, inputs: list[Input]) -> list[Value]:
    spelling = request.program.op or ""
    op = find_op(spelling, FUNCTIONS)
    given = {name: value for name, value, _ in request.program.attrs}
    # An op that makes a tensor from nothing has the request's dtype, unless it is told another.
    makes = len(op.inputs) == len(op.indices) and any(x.name == "to" for x in op.attrs)
    if makes and request.dtype and {"to", "dtype", "type"}.isdisjoint(map(str.lower, given)):
        given["to"] = request.dtype
    results = apply_op(
        op, spelling, [*map(input_value, inputs)], op.parse_attrs(given), in_expression=False
    )
    return [settled(x) for x in results]


def _store_numbers(
    inputs: list[Input], outputs: list[Value], ranked: bool, readings: Sequence[Value] | None = None
) -> Graph:
    """The graph, with a dtype chosen for each bare number now that its uses are known.

    In a program that is cut at readings some uses are not known yet, so each number gets the widest
    dtype of its kind.
    """
    results = tuple(
        Tensor(x.dtype, bounds_of(x.shape) if ranked else None, varying=tuple(extents_in(x.shape)))
        for x in outputs
    )
    outputs = [*(readings or ()), *with_lengths(outputs)]
    has_numbers = any(operand.dtype is None for operand in inputs)
    uses = [value for value in walk(outputs) if value.op == "number"] if has_numbers else []
    used_as: dict[int, dict[DType, None]] = {}
    for use in uses:
        used_as.setdefault(use.attr, {})[use.dtype.carrier] = None
    tensors = []
    for operand in inputs:
        dtypes = tuple(used_as.get(operand.position, ()))
        dtype = operand.dtype or _storage(dtypes, operand.number or "float")
        if operand.dtype is None and readings is not None:
            dtype = WIDEST[operand.number or "float"]
            dtypes = (*dtypes, dtype)
        tensors.append(Tensor(dtype, operand.shape, operand.name, dtypes))
    reads = {
        x: implicit_cast(node("input", tensors[x.attr].dtype, (), x.attr), x.dtype) for x in uses
    }
    values = substitute(outputs, reads) if uses else outputs
    count = len(readings or ())
    return Graph(tuple(tensors), tuple(values[count:]), results, ranked, tuple(values[:count]))


def _storage(used_as: tuple[DType, ...], kind: NumberKind) -> DType:
    if len(used_as) <= 1:
        return used_as[0] if used_as else WIDEST[kind]
    if any(dtype.is_integer for dtype in used_as):
        return UINT64 if UINT64 in used_as else INT64
    return COMPLEX128 if kind == "complex" else FLOAT64
