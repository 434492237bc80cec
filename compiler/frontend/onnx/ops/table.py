"""The table of the ONNX ops that we map ourselves."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from compiler.frontend.onnx.graph import Node
from compiler.ir.value import Value

# The opsets whose specifications the ops were written from.
FIRST_OPSET, LAST_OPSET = 7, 29


class Tensors(tuple[Value, ...]):
    """An ONNX sequence."""


Definition = TypeVar("Definition", bound=Callable[..., Value | Sequence[Value]])
# An attribute that is a graph: calling it traces the graph on the given inputs.
Subgraph = Callable[..., list[Value]]
# What an op's function may ask to be told of its node, beside the attributes.
NODE_PARAMETERS = ("version", "outputs")


class OnnxOp(NamedTuple):
    define: Callable[..., Any]
    parameters: frozenset[str]
    # For an extension, the ONNX op or the function whose attributes it has too.
    like: str | Callable[..., Any] = ""

    def apply(
        self, node: Node, operands: Sequence[Value | None], graphs: Mapping[str, Subgraph]
    ) -> Sequence[Any]:
        keywords = {**node.attrs, **graphs}
        if "version" in self.parameters:
            keywords["version"] = node.version
        if "outputs" in self.parameters:
            keywords["outputs"] = len(node.outputs)
        results = self.define(*operands, **keywords)
        return [results] if isinstance(results, Value | Tensors) else list(results)

    def lacking(self, inputs: Sequence[object], attrs: Mapping[str, Any]) -> list[str]:
        """The names of a node's inputs and attributes that ask for more than `only` allows."""
        if not (allowed := getattr(self.define, "only", None)):
            return []
        given = {
            **dict(zip(inspect.signature(self.define).parameters, inputs, strict=False)),
            **attrs,
        }
        return [name for name, value in allowed.items() if given.get(name, value) != value]


ONNX_OPS: dict[str, OnnxOp] = {}
# ONNX Runtime's own ops, by their names with the domain.
EXTENSION_OPS: dict[str, OnnxOp] = {}


def onnx_op(*names: str) -> Callable[[Definition], Definition]:
    """Add an op. Its function takes inputs by position, and attributes by name with defaults set.

    An attribute that became an input in a later opset is one parameter. The function may also
    ask for `version`, the opset of this form of the op, and `outputs`, how many the node has.
    """

    def declare(define: Definition) -> Definition:
        for name in names:
            ONNX_OPS[name] = OnnxOp(define, frozenset(inspect.signature(define).parameters))
        return define

    return declare


def extension_op(
    *names: str, domain: str = "com.microsoft", like: str | Callable[..., Any] = ""
) -> Callable[[Definition], Definition]:
    """Add one of ONNX Runtime's own ops. Its function's signature is its schema.

    Inputs go by position, and one that may be None is optional. Attributes are keyword-only, with
    their types and defaults. The op also has the attributes of what it is `like`: an ONNX op, by
    name, or a function to which it passes them on.
    """

    def declare(define: Definition) -> Definition:
        parameters = frozenset(inspect.signature(define).parameters)
        for name in names:
            EXTENSION_OPS[f"{domain}.{name}".lstrip(".")] = OnnxOp(define, parameters, like)
        return define

    return declare


def only(**allowed: object) -> Callable[[Definition], Definition]:
    """State the one value that an op supports for some attributes, or None for inputs it lacks.

    The importer lists every node that asks for more, beside all else that the file needs.
    """

    def declare(define: Definition) -> Definition:
        define.only = allowed  # type: ignore[attr-defined]
        return define

    return declare
