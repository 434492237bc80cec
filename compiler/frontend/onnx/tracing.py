"""Tracing an imported ONNX graph: each node becomes our ops, for the shapes of one plan."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

from compiler.errors import LimitError, Place, ProgramError, ValuesNeeded
from compiler.frontend.arrays.tracing import Tracing, current
from compiler.frontend.extents import SizeNeeded, is_bounded
from compiler.frontend.inputs import Input
from compiler.frontend.known import FEW_ELEMENTS, Unknown
from compiler.frontend.onnx.ops import ONNX_OPS
from compiler.frontend.onnx.ops.common import constant, literal, numbers_of
from compiler.frontend.onnx.ops.table import OnnxOp
from compiler.frontend.onnx.program import Constant, Graph, Node, from_text
from compiler.ir.value import Value
from compiler.request import Limits

# Constants count here too, and a loop's body is traced once, or else once more for each trip.
_STEPS_PER_OP = 3
# These take a tensor whose length data decides.
_ON_ANY_LENGTH = ("Identity", "Cast", "ReduceSum", "ReduceMean")


class _LengthNeeded(Exception):
    """Something needs the length of a Loop's scan output when planning."""


def trace(source: str, inputs: Sequence[Input], limits: Limits) -> Sequence[Value]:
    def traced(ops: Mapping[str, OnnxOp]) -> Sequence[Value]:
        tracing = Tracing(limits, inputs, None)
        builder = tracing.builder
        values = [builder.input(x.position, x.dtype, x.shape or ()) for x in inputs if x.dtype]
        with tracing.active():
            return _Tracer(limits, ops).run(from_text(source), *values)

    try:
        return traced(ONNX_OPS)
    except _LengthNeeded:
        loop = ONNX_OPS["Loop"]
        planned = loop._replace(define=functools.partial(loop.define, may_vary=False))
        return traced(ONNX_OPS | {"Loop": planned})


class _Tracer:
    def __init__(self, limits: Limits, ops: Mapping[str, OnnxOp]) -> None:
        self._ops = ops
        self._values: dict[int | None, Value] = {}
        self._most_ops = limits.expression_ops
        self._steps_left = _STEPS_PER_OP * limits.expression_ops
        # Whole numbers that come only from constants and shapes.
        self._shape_values: set[Value] = set()

    def run(self, graph: Graph, *inputs: Value) -> list[Value]:
        if len(inputs) != len(graph.inputs):
            raise ProgramError(f"a graph of {len(graph.inputs)} inputs was given {len(inputs)}")
        self._values.update(zip(graph.inputs, inputs, strict=True))
        self._steps_left -= 1 + len(graph.nodes)
        if self._steps_left < 0:
            raise LimitError(
                f"with its loops written out, the model is over the limit of {self._most_ops:,} ops"
            )
        for node in graph.nodes:
            results = self._node(node)
            if any(number is not None for number in node.outputs[len(results) :]):
                raise ProgramError(f"{node.label} gives only {len(results)} outputs")
            pairs = zip(node.outputs, results, strict=False)
            self._values.update(pair for pair in pairs if pair[0] is not None)
        return [self._values[number] for number in graph.outputs]

    def _subgraph(self, graph: Graph, *inputs: Value) -> list[Value]:
        results = self.run(graph, *inputs)
        if any(map(is_bounded, results)):
            raise _LengthNeeded
        return results

    def _node(self, node: Node) -> Sequence[Value]:
        if node.op == "Constant":
            value = literal(Constant(*node.attrs["value"]))
            if value.dtype.is_integer:
                self._shape_values.add(value)
            return [value]
        operands = list(map(self._values.get, node.inputs))
        if node.op not in _ON_ANY_LENGTH and any(map(is_bounded, operands)):
            raise _LengthNeeded
        graphs = {name: functools.partial(self._subgraph, x) for name, x in node.graphs.items()}
        try:
            with current().at(Place(node=node.label)):
                results = self._ops[node.op].apply(node, operands, graphs)
        except ValuesNeeded:
            raise
        except SizeNeeded:
            raise _LengthNeeded from None
        except ProgramError as error:
            raise type(error)(f"{node.label}: {error.cause}") from None
        except (ArithmeticError, LookupError, ValueError) as error:
            # The schemas say nothing of ranks, or of how long an attribute's list must be.
            types = ", ".join(f"{x.dtype} {list(x.shape)}" for x in operands if x is not None)
            raise ProgramError(
                f"{node.label}: its inputs ({types[:300]}) and attributes do not fit each other"
            ) from error
        from_shapes = not graphs and all(x is None or x in self._shape_values for x in operands)
        if from_shapes or node.op in ("Shape", "Size"):
            return [self._folded(x) for x in results]
        return results

    def _folded(self, x: Value) -> Value:
        """Sizes that are picked from a shape reach kernels as arguments, and not as a gather."""
        if x.dtype.is_integer and all(type(n) is int for n in x.shape) and x.size <= FEW_ELEMENTS:
            with contextlib.suppress(Unknown):
                x = constant(numbers_of(x, ""), x.dtype, x.shape)
                self._shape_values.add(x)
        return x
