"""Inlining a model's own functions, and those of ONNX's that we do not map ourselves."""

import collections
import copy
import graphlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
import onnx.inliner

from compiler.errors import LimitError, ProgramError, quoted
from compiler.frontend.onnx.ops import ONNX_OPS
from compiler.frontend.onnx.reading.protobuf import Initializer

# The bodies of ONNX's functions call other functions, but never this deep.
_MOST_ROUNDS = 4
_MOST_SHAPE_BYTES = 1024


def nodes_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from nodes_in(attribute.g.node)


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def full_name(node: onnx.NodeProto) -> str:
    return f"{domain_of(node)!s}.{node.op_type!s}".lstrip(".")[:100]


def is_mapped(node: onnx.NodeProto) -> bool:
    return not domain_of(node) and (node.op_type in ONNX_OPS or node.op_type == "Constant")


def has_body(name: str, domain: str) -> bool:
    # Protobuf gives bytes for a name that is not UTF-8, and ONNX would raise TypeError for them.
    if not onnx.defs.has(str(name), str(domain)):
        return False
    schema: Any = onnx.defs.get_schema(name, domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def inline(
    model: onnx.ModelProto, tensors: Sequence[Initializer], most: int
) -> tuple[onnx.ModelProto, ProgramError | None]:
    """Inlines every function that has a body in the model's opset, up to `most` nodes in all.

    If a function cannot be expanded, the model comes back as far as it got, with that error.
    """
    try:
        _check_size(model, most)
        if model.functions:
            _bind_defaults(model)
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        for round in range(_MOST_ROUNDS):
            others = {(x.domain, x.op_type) for x in nodes_in(model.graph.node) if not is_mapped(x)}
            wanted = [(domain, name) for domain, name in others if has_body(name, domain)]
            if not wanted:
                break
            if round == 0:
                _declare(model.graph, tensors)
            # A body may depend on the types of the function's inputs.
            model = onnx.shape_inference.infer_shapes(model)
            model = onnx.inliner.inline_selected_functions(model, wanted, False, True)
            _check_size(model, most)
    except ProgramError:
        raise
    except (
        RuntimeError,
        TypeError,
        ValueError,
        IndexError,
        onnx.checker.ValidationError,
        onnx.defs.SchemaError,
        onnx.shape_inference.InferenceError,
    ) as error:
        return model, ProgramError(f"a function cannot be expanded: {quoted(str(error), 300)}")
    return model, None


def _bind_defaults(model: onnx.ModelProto) -> None:
    """Give each call a copy of its function, with defaults for the attributes that it leaves out.

    ONNX's inliner ignores defaults. It takes copies because a function may pass on an attribute
    that it was not given, and the function that it calls then has a default of its own.
    """
    originals = {(x.domain, x.name, x.overload): x for x in model.functions}
    copies: dict[tuple[object, ...], onnx.FunctionProto] = {}
    bodies = [model.graph.node]
    while bodies:
        for call in nodes_in(bodies.pop()):
            if (called := (call.domain, call.op_type, call.overload)) not in originals:
                continue
            given = frozenset(x.name for x in call.attribute)
            if (key := (*called, given)) not in copies:
                copies[key] = _with_defaults(originals[called], given)
                copies[key].overload = str(len(copies))
                bodies.append(copies[key].node)
            call.overload = copies[key].overload
    del model.functions[:]
    model.functions.extend(copies.values())


def _with_defaults(function: onnx.FunctionProto, given: frozenset[str]) -> onnx.FunctionProto:
    bound, defaults = copy.deepcopy(function), {x.name: x for x in function.attribute_proto}
    for node in list(nodes_in(bound.node)):
        for attribute in list(node.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if not source or source in given:
                continue
            if source in defaults:
                attribute.CopyFrom(defaults[source])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return bound


def _declare(graph: onnx.GraphProto, tensors: Sequence[Initializer]) -> None:
    """Tell the inliner each weight's type, and shape inference the values that may be a shape."""
    inputs = {x.name for x in graph.input}
    for tensor, raw in tensors:
        size = tensor.ByteSize() if raw is None else len(raw)
        is_small = size <= _MOST_SHAPE_BYTES and not tensor.external_data
        if is_small:
            graph.initializer.append(tensor)
            if raw is not None:
                graph.initializer[-1].raw_data = bytes(raw)
        if tensor.name not in inputs:
            typed = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            (graph.value_info if is_small else graph.input).append(typed)


def _check_size(model: onnx.ModelProto, most: int) -> None:
    """Counts nodes before inlining, as a few functions that call each other can make billions."""

    def calls(nodes: Iterable[onnx.NodeProto]) -> collections.Counter[tuple[str, str, str]]:
        return collections.Counter((x.domain, x.op_type, x.overload) for x in nodes_in(nodes))

    def size(called: collections.Counter[tuple[str, str, str]]) -> int:
        return min(most + 1, sum(times * sizes.get(key, 1) for key, times in called.items()))

    bodies = {(x.domain, x.name, x.overload): calls(x.node) for x in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            sizes[key] = max(1, size(bodies[key])) if key in bodies else int(key[1] != "Constant")
    except graphlib.CycleError as error:
        raise ProgramError(f"the function {quoted(error.args[1][0][1])} calls itself") from None
    sizes["", "Constant", ""] = 0
    if size(calls(model.graph.node)) > most:
        raise LimitError(f"the model is over the limit of {most:,} ops")
