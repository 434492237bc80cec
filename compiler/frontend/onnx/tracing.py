"""Tracing an imported ONNX graph: each node becomes our ops, for the shapes of one plan."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.errors import LimitError, Place, ProgramError, ValuesNeeded
from compiler.frontend.arrays.exact import exact, with_sizes
from compiler.frontend.extents import SizeNeeded, extents_in, is_bounded, storage
from compiler.frontend.inputs import Input
from compiler.frontend.known import Unknown
from compiler.frontend.onnx.graph import Constant, Graph, Node, from_text, nodes_of
from compiler.frontend.onnx.ops import EXTENSION_OPS, ONNX_OPS
from compiler.frontend.onnx.ops.common import literal
from compiler.frontend.onnx.ops.table import OnnxOp, Subgraph, TensorSequence
from compiler.frontend.onnx.shapes import is_shape_like, simplified
from compiler.frontend.readings import current_readings
from compiler.frontend.tracing import TracingContext, current
from compiler.ir.provenance import current_provenance
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value
from compiler.request import Limits

# The budget exceeds the limit on ops, as constants count too and a body may be traced again.
_STEPS_PER_OP = 3
# These ops take a tensor whose size data decides, stored at an upper bound. Any other op needs the
# true size, so the model's first part is run to learn it.
_TAKE_BOUNDS = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Compress Concat ConcatFromSequence Cos Cosh
    CumProd CumSum Div Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu
    Gemm Greater GreaterOrEqual HardSigmoid Identity IsNaN LeakyRelu Less LessOrEqual Log MatMul Max
    Mean Min Mod Mul Neg NonMaxSuppression NonZero Not Or PRelu Pad Pow Reciprocal ReduceL1 ReduceL2
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape RoiAlign Round
    ScatterElements ScatterND Selu SequenceAt SequenceConstruct SequenceErase SequenceInsert
    SequenceLength Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign Split Sqrt
    Squeeze Sub Sum Tan Tanh TopK Transpose Unique Unsqueeze Where Xor""".split()
)
# The ops whose first input is a sequence, and those that take one anywhere.
_READ_SEQUENCES = frozenset(
    "ConcatFromSequence SequenceAt SequenceErase SequenceInsert SequenceLength".split()
)
_PASS_SEQUENCES = frozenset({"Identity", "Loop", "OptionalGetElement", "OptionalHasElement"})
# A result whose bound is over this many elements, and far over its operands', needs its true size.
_MOST_BY_BOUNDS = 1 << 24


def trace(source: str, inputs: Sequence[Input], limits: Limits) -> Sequence[Value]:
    graph = from_text(source)

    def traced(ops: Mapping[str, OnnxOp]) -> Sequence[Value]:
        tracing = TracingContext(limits, inputs, None)
        builder = tracing.builder
        values = [builder.input(x.position, x.dtype, x.shape or ()) for x in inputs if x.dtype]
        with tracing.active():
            outputs = _GraphInterpreter(limits, {**ops, **EXTENSION_OPS}).run(graph, *values)
        if not all(isinstance(x, Value) for x in outputs):
            raise ProgramError("an output of the type sequence is not supported")
        return outputs

    try:
        return traced(ONNX_OPS)
    except Unknown as unknown:
        if all(node.op != "Loop" for node in nodes_of(graph)):
            raise
        # The unknown value may be a scan output's length. So trace again, with each Loop's trip
        # count fixed when planning.
        loop = ONNX_OPS["Loop"]
        planned = loop._replace(define=functools.partial(loop.define, may_vary=False))
        try:
            return traced(ONNX_OPS | {"Loop": planned})
        except ValuesNeeded:
            raise
        except ProgramError:
            raise unknown from None


class _GraphInterpreter:
    def __init__(self, limits: Limits, ops: Mapping[str, OnnxOp]) -> None:
        self._ops = ops
        self._values: dict[int | None, Value] = {}
        self._most_ops = limits.expression_ops
        self._steps_left = _STEPS_PER_OP * limits.expression_ops
        # These integer tensors come only from constants and shapes.
        self._shape_values: set[Value] = set()
        # This ends the label of a node in a subgraph, as names there need not be unique.
        self._within = ""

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

    def _subgraph(self, graph: Graph, within: str, *inputs: Value) -> list[Value]:
        outer, self._within = self._within, within
        try:
            return self.run(graph, *inputs)
        finally:
            self._within = outer

    def _node(self, node: Node) -> Sequence[Value]:
        if node.op == "Constant":
            value = literal(Constant(*node.attrs["value"]))
            if is_shape_like(value):
                self._shape_values.add(value)
            return [value]
        operands = list(map(self._values.get, node.inputs))
        # A node that the importer added has no place, so its work counts as that of its readers.
        place = Place(node=node.label + self._within) if node.version else Place()
        graphs = {
            name: functools.partial(self._subgraph, x, f" in the {name} of {place.node}")
            for name, x in node.graphs.items()
        }
        try:
            _check_sequences(node, operands)
            with current().at(place):
                results = self._applied(node, operands, graphs)
            if provenance := current_provenance():
                data = [x for x in _without_sequences(operands) if x not in self._shape_values]
                provenance.traced(_without_sequences(results), place, data)
        except ValuesNeeded:
            raise
        except ProgramError as error:
            raise type(error)(f"{node.label}: {error.cause}") from None
        except (ArithmeticError, LookupError, ValueError) as error:
            # The schemas say nothing of ranks, or of how long an attribute's list must be.
            types = ", ".join(f"{x.dtype} {list(x.shape)}" for x in _without_sequences(operands))
            raise ProgramError(
                f"{node.label}: its inputs ({types[:300]}) and attributes do not fit each other"
            ) from error
        from_shapes = not graphs and all(x is None or x in self._shape_values for x in operands)
        if from_shapes or node.op in ("Shape", "Size", "SequenceLength"):
            return [self._folded(x) if isinstance(x, Value) else x for x in results]
        return results

    def _applied(
        self, node: Node, operands: list[Any], graphs: Mapping[str, Subgraph]
    ) -> Sequence[Value]:
        """Applies a node to its operands' bounds if it can take those, or else to true sizes."""

        def apply(given: list[Any]) -> Sequence[Value]:
            results = self._ops[node.op].apply(node, given, graphs)
            if current().makes_extents and not graphs:
                _check_not_wasteful(results, given)
            return results

        operands = [exact(x) if _has_known_lengths(x) else x for x in operands]
        return with_sizes(apply, operands if node.op in _TAKE_BOUNDS else exact(operands))

    def _folded(self, x: Value) -> Value:
        """Simplifies a shape, so that a size picked from it is an argument and not a gather."""
        if is_shape_like(x):
            with contextlib.suppress(Unknown):
                x = simplified(x)
                self._shape_values.add(x)
        return x


def _without_sequences(operands: Sequence[Any]) -> list[Value]:
    return [x for x in operands if isinstance(x, Value)]


def _has_known_lengths(x: object) -> bool:
    """Whether a run of the model's first part has already given all of a tensor's lengths."""
    if not (isinstance(x, Value) and (readings := current_readings())):
        return False
    extents = extents_in(x.shape).values()
    return bool(extents) and all(extent.length in readings for extent in extents)


def _check_not_wasteful(results: Sequence[Value], operands: Sequence[Any]) -> None:
    for x in filter(is_bounded, results):
        size, others = storage(x).size, [storage(y).size for y in _without_sequences(operands)]
        is_large = hint_of(size) > _MOST_BY_BOUNDS and not current().builder.is_in_body
        if is_large and all(hint_of(size) > 8 * hint_of(other) for other in others):
            raise SizeNeeded(next(iter(extents_in(x.shape).values())).length)


def _check_sequences(node: Node, operands: Sequence[Any]) -> None:
    for at, x in enumerate(operands if node.op not in _PASS_SEQUENCES else ()):
        if isinstance(x, TensorSequence) != (is_wanted := at == 0 and node.op in _READ_SEQUENCES):
            raise ProgramError(f"its input {at} must be a {'sequence' if is_wanted else 'tensor'}")
