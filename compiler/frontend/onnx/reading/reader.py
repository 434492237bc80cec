"""Checking ONNX's graphs against its schemas, and turning them into a `graph.Graph`."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from compiler.errors import ProgramError, quoted
from compiler.frontend.model import Array
from compiler.frontend.onnx.graph import Graph, Node, dtype_of
from compiler.frontend.onnx.ops import EXTENSION_OPS, FIRST_OPSET, LAST_OPSET, ONNX_OPS
from compiler.frontend.onnx.reading.extension_schemas import extension_schema
from compiler.frontend.onnx.reading.external_data import ExternalData
from compiler.frontend.onnx.reading.inlining import (
    domain_of,
    full_name,
    has_body,
    is_mapped,
    nodes_in,
)
from compiler.frontend.onnx.reading.labels import name_of
from compiler.frontend.onnx.reading.protobuf import Initializer
from compiler.frontend.onnx.reading.scales import (
    is_trivial_zero_point,
    is_usual_scale,
    scale_and_zero_names,
)
from compiler.frontend.onnx.reading.tensor_data import (
    NARROW_TYPES,
    array_of,
    as_constant,
    packed_bytes,
)
from compiler.ir.rewrite import walk

# Tensors up to these sizes may be shapes, exponents or scales, so they go into the program.
_MOST_INLINE_INDICES = 64
_MOST_INLINE_NUMBERS = 12
_MOST_LISTED = 200
_TAKE_NARROW_TYPES = ("Cast", "DequantizeLinear", "GatherBlockQuantized")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")

_Scope = collections.ChainMap[str, int]


class GraphReader:
    """Reads one model. It goes on past what is not supported, so as to list it all at the end."""

    def __init__(self, opsets: Mapping[str, int], external: ExternalData) -> None:
        self.weights: dict[str, Array] = {}
        # If so, the cause is listed already, and the functions that are left need not be.
        self.inlining_failed = False
        # This maps each output of an inlined node to the label of the call that it came from.
        self.callers: dict[str, str] = {}
        self._opsets, self._external = opsets, external
        self._numbers = itertools.count()
        self._weight_numbers: list[int] = []
        self._input_names: set[str] = set()
        self._scale_and_zero_names: set[str] = set()
        self._scalar_numbers: dict[tuple[str, tuple[int, ...], bytes], int] = {}
        self._narrow_types: dict[int | None, int] = {}
        # Whether some node draws from the request's seed, which is the input at `_seed_input`.
        self.takes_seed = False
        self._seed_input = 0
        self._draws = itertools.count()
        # These tensors are absent or known to be false.
        self._false_numbers: set[int | None] = {None}
        self._unsupported_ops: dict[str, None] = {}
        self._refusals: dict[str, None] = {}

    def read_main(
        self, graph: onnx.GraphProto, inputs: Sequence[str], initializers: Sequence[Initializer]
    ) -> Graph:
        self._input_names, self._seed_input = set(inputs), len(inputs)
        self._scale_and_zero_names = scale_and_zero_names(nodes_in(graph.node))
        main = self._graph(graph, inputs, initializers, _Scope())
        if self._unsupported_ops or self._refusals:
            ops = ", ".join(sorted(self._unsupported_ops)[:_MOST_LISTED])
            causes = [f"these ONNX ops are not supported: {ops}"] * bool(ops)
            raise ProgramError("; ".join([*causes, *list(self._refusals)[:_MOST_LISTED]]))
        seed = [next(self._numbers)] * self.takes_seed
        return main._replace(inputs=[*main.inputs, *seed, *self._weight_numbers])

    @contextlib.contextmanager
    def listing_refusals(self, prefix: str) -> Iterator[None]:
        try:
            yield
        except ProgramError as error:
            self._refusals[prefix + error.cause] = None

    def _graph(
        self,
        graph: onnx.GraphProto,
        inputs: Sequence[str],
        initializers: Sequence[Initializer],
        outer: _Scope,
    ) -> Graph:
        scope, nodes = outer.new_child(), list[Node]()
        numbers = [self._define(name, scope) for name in inputs]
        needed = _needed_nodes(graph)
        read = {*(x.name for x in graph.output), *(x for node in needed for x in _reads(node))}
        for sparse in graph.sparse_initializer:
            self._define(sparse.values.name, scope)
            self._refusals["sparse initializers are not supported"] = None
        for initializer in initializers:
            if (name := initializer.tensor.name) in read and name not in inputs:
                number = self._define(name, scope)
                with self.listing_refusals(""):
                    nodes += self._tensor(name, number, initializer, is_initializer=True)
        for node in needed:
            operands = [self._find(name, scope) if name else None for name in node.input]
            graphs = {
                x.name: self._subgraph(x.g, scope) for x in node.attribute if x.type == x.GRAPH
            }
            results = [self._define(name, scope) if name else None for name in node.output]
            with self.listing_refusals(f"{str(node.op_type)[:60]}: "):
                nodes += self._node(node, operands, results, graphs)
        outputs = [self._find(x.name, scope) for x in graph.output]
        with self.listing_refusals("an output: "):
            self._check_not_narrow(outputs)
        return Graph(numbers, nodes, outputs)

    def _subgraph(self, graph: onnx.GraphProto, scope: _Scope) -> Graph:
        initializers = list(map(Initializer, graph.initializer))
        return self._graph(graph, [x.name for x in graph.input], initializers, scope)

    def _define(self, name: str, scope: _Scope) -> int:
        if name in scope.maps[0]:
            raise ProgramError(f"the graph defines {quoted(name)} twice")
        scope[name] = next(self._numbers)
        return scope[name]

    def _find(self, name: str, scope: _Scope) -> int:
        if name not in scope:
            raise ProgramError(
                f"the graph reads {quoted(name)}, which nothing defines or which depends on itself"
            )
        return scope[name]

    def _node(
        self,
        node: onnx.NodeProto,
        inputs: list[int | None],
        outputs: list[int | None],
        graphs: dict[str, Graph],
    ) -> list[Node]:
        if (schema := self._schema(node)) is None:
            return []
        if violations := list(_schema_violations(node, schema)):
            raise ProgramError(", and ".join(violations))
        given = {x.name: x for x in node.attribute if x.type != x.GRAPH}
        if node.op_type == "Constant":
            assert outputs[0] is not None
            if [x.name for x in node.attribute] == ["value"]:
                return self._tensor(node.output[0], outputs[0], Initializer(node.attribute[0].t))
            return self._constant(node.output[0], outputs[0], self._constant_array(node))
        if node.op_type not in _TAKE_NARROW_TYPES:
            self._check_not_narrow(inputs)
        defaults = {name: x.default_value for name, x in schema.attributes.items()}
        attrs = {name: self._attribute(x) for name, x in (defaults | given).items() if x.type}
        for name in _TYPE_ATTRIBUTES:
            if attrs.get(name):
                with self.listing_refusals(f"{schema.name}: "):
                    dtype_of(attrs[name])
        _check_features(schema.name, schema.since_version, inputs, attrs)
        if "seed" in schema.attributes:
            attrs |= {"draw": next(self._draws), "seed_input": self._seed_input}
            training_mode = inputs[2] if len(inputs) > 2 else None
            never_draws = schema.name == "Dropout" and training_mode in self._false_numbers
            self.takes_seed |= "seed" not in attrs and not never_draws
        if schema.name == "Loop":
            attrs["row_types"] = _row_types(node)
        name = name_of(node, self.callers)
        return [Node(schema.name, schema.since_version, name, inputs, outputs, attrs, graphs)]

    def _schema(self, node: onnx.NodeProto) -> OpSchema | None:
        name, opset = full_name(node), self._opsets.get(domain_of(node))
        if name in EXTENSION_OPS and not (opset and onnx.defs.has(name, opset)):
            # ONNX Runtime's own domain has had only this one opset.
            if not domain_of(node) or opset in (None, 1):
                return extension_schema(name)
            name += f" of opset {opset}"
        elif is_mapped(node):
            if opset is None:
                raise ProgramError("the model names no opset")
            # A later opset may have changed any op, unless the onnx package knows that it has not.
            if opset <= onnx.defs.onnx_opset_version() and opset > 0 and onnx.defs.has(name, opset):
                schema = onnx.defs.get_schema(name, opset)
                version = onnx.defs.get_schema(name, max(opset, FIRST_OPSET)).since_version
                if version == schema.since_version <= LAST_OPSET:
                    return schema
            name += f" of opset {opset}"
        elif self.inlining_failed and has_body(node.op_type, node.domain):
            return None
        self._unsupported_ops[name] = None
        return None

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            raise ProgramError(f"attribute {attribute.name} refers to a function's, outside one")
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case attribute.STRING:
                return value.decode(errors="replace")
            case attribute.STRINGS:
                return [text.decode(errors="replace") for text in value]
            case attribute.TENSOR:
                return as_constant(array_of(Initializer(value), self._external))
        return value

    def _constant_array(self, node: onnx.NodeProto) -> Array:
        match node.attribute:
            case [x] if x.name.startswith(("value_int", "value_float")):
                return np.array(self._attribute(x), "int64" if "int" in x.name else "float32")
        raise ProgramError("it needs one dense value: strings and sparse tensors are not supported")

    def _tensor(
        self, name: str, number: int, given: Initializer, is_initializer: bool = False
    ) -> list[Node]:
        """The nodes for a stored tensor. One of under 8 bits stays packed, behind Unpack."""
        if (kind := given.tensor.data_type) not in NARROW_TYPES:
            return self._constant(name, number, array_of(given, self._external), is_initializer)
        (bits, signed), packed = NARROW_TYPES[kind], next(self._numbers)
        self._narrow_types[number] = kind
        attrs = {"bits": bits, "signed": signed, "shape": list(given.tensor.dims)}
        nodes = self._constant(name, packed, packed_bytes(given, self._external))
        return [*nodes, _added_node("kernelmill.Unpack", [packed], number, **attrs)]

    def _check_not_narrow(self, numbers: Sequence[int | None]) -> None:
        """Refuses tensors of under 8 bits, which most ops would take for bytes."""
        for number in self._narrow_types.keys() & numbers:
            dtype_of(self._narrow_types[number])

    def _constant(
        self, name: str, number: int, array: Array, is_initializer: bool = False
    ) -> list[Node]:
        """Makes a small tensor a Constant node, and any other a weight."""
        if name in self._scale_and_zero_names and array.ndim <= 1 and array.dtype.itemsize <= 4:
            return self._scale_or_zero(name, number, array)
        if array.dtype.name in ("int32", "int64", "bool"):
            is_inline = array.size <= _MOST_INLINE_INDICES
        else:
            # A quantised graph has other numbers that differ from layer to layer, such as bounds.
            # As weights, they let equal layers share kernels.
            is_per_layer = bool(self._scale_and_zero_names) and is_initializer and array.size == 1
            is_inline = array.size <= _MOST_INLINE_NUMBERS and not is_per_layer
        if is_inline:
            if not array.any():
                self._false_numbers.add(number)
            return [_added_node("Constant", [], number, value=as_constant(array))]
        self._add_weight(name, number, array)
        return []

    def _scale_or_zero(self, name: str, number: int, array: Array) -> list[Node]:
        """Makes a scale or a zero point a weight. Equal scalars share one, which plans can see."""
        own = next(self._numbers)
        if is_trivial_zero_point(array):
            shape = _added_node(
                "Constant", [], own, value=as_constant(np.array(array.shape, "int64"))
            )
            first = as_constant(array.reshape(-1)[:1])
            return [shape, _added_node("ConstantOfShape", [own], number, value=first)]
        source = own
        if array.size == 1:
            key = array.dtype.name, array.shape, array.tobytes()
            source = self._scalar_numbers.setdefault(key, own)
        if source == own:
            self._add_weight(name, own, array)
        return [_added_node("Identity", [source], number, is_usual_scale=is_usual_scale(array))]

    def _add_weight(self, name: str, number: int, array: Array) -> None:
        name = str(name)
        while name in self.weights or name in self._input_names:
            name += f"_{number}"
        self.weights[name] = array
        self._weight_numbers.append(number)


def _added_node(op: str, inputs: list[int | None], output: int, **attrs: Any) -> Node:
    return Node(op, 0, "", inputs, [output], attrs, {})


def _reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, and those that its subgraphs read from outside themselves."""
    names = list(node.input)
    for graph in (x.g for x in node.attribute if x.type == x.GRAPH):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [
            *(x.name for x in graph.output),
            *(x for inner in graph.node for x in _reads(inner)),
        ]
        names += [name for name in read if name not in own]
    return names


def _row_types(loop: onnx.NodeProto) -> list[tuple[int, list[int]]]:
    """The types that a Loop's body declares for its scan outputs. An unknown size counts as 0."""
    body = onnx.helper.get_node_attr_value(loop, "body")
    rows = [x.type.tensor_type for x in body.output[max(len(body.input) - 1, 0) :]]
    if not all(x.elem_type for x in rows):
        return []
    return [(x.elem_type, [max(size.dim_value, 0) for size in x.shape.dim]) for x in rows]


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, each after the nodes whose outputs it reads."""
    nodes = list(graph.node)
    makers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, at) != at:
                raise ProgramError(f"the graph defines {quoted(name)} twice")

    def made(names: Sequence[str]) -> list[int]:
        return [makers[name] for name in names if name in makers]

    roots = made([x.name for x in graph.output])
    return [nodes[at] for at in walk(roots, children=lambda at: made(_reads(nodes[at])))]


def _schema_violations(node: onnx.NodeProto, schema: OpSchema) -> Iterator[str]:
    for role, names, least, most in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            yield f"it cannot have {len(names)} {role} in this opset"
    parameters = itertools.chain(schema.inputs, itertools.cycle(schema.inputs[-1:]))
    for name, parameter in zip(node.input[: schema.max_input], parameters, strict=False):
        # Resize 11's roi and scales are empty when unused, and exporters leave them out.
        is_optional = parameter.option == OpSchema.FormalParameterOption.Optional
        if not (name or is_optional or (schema.name == "Resize" and parameter.name != "X")):
            yield f"it needs its input {parameter.name}"
    known: dict[str, Any] = schema.attributes
    for attribute in node.attribute[:_MOST_LISTED]:
        if attribute.name not in known or attribute.type != known[attribute.name].type.value:
            yield f"it has no attribute {quoted(attribute.name)} of that type in this opset"
    given = {x.name for x in node.attribute}
    for name in (name for name, x in known.items() if x.required and name not in given):
        yield f"it needs its attribute {name}"


def _check_features(
    name: str, version: int, inputs: Sequence[int | None], attrs: Mapping[str, Any]
) -> None:
    unsupported = (ONNX_OPS.get(name) or EXTENSION_OPS[name]).unsupported(inputs, attrs)
    if (name, version) == ("Scan", 8) and inputs[0] is not None:
        unsupported.append("sequence_lens")
    if unsupported:
        raise ProgramError(", and ".join(f"its {x} is not supported" for x in unsupported))
