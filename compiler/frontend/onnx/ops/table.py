"""The table of the ONNX ops that we map ourselves."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from compiler.frontend.onnx.graph import Node
from compiler.ir.value import Value

# The opsets whose specifications the ops were written from.
FIRST_OPSET, LAST_OPSET = 7, 29


class TensorSequence(tuple[Value, ...]):
    """An ONNX sequence, whose length is known when planning."""


Definition = TypeVar("Definition", bound=Callable[..., Value | Sequence[Value]])
# An attribute that is a graph reaches an op as a function, which traces it on the given inputs.
Subgraph = Callable[..., list[Value]]
# An op's function may take these facts about its node by keyword, beside the attributes.
NODE_PARAMETERS = ("version", "outputs")


class OnnxOp(NamedTuple):
    define: Callable[..., Any]
    parameters: frozenset[str]
    # An extension also has the attributes of this ONNX op or function.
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
        return [results] if isinstance(results, Value | TensorSequence) else list(results)

    def unsupported(self, inputs: Sequence[object], attrs: Mapping[str, Any]) -> list[str]:
        """The names of a node's inputs and attributes whose values `supports_only` rules out."""
        if not (allowed := getattr(self.define, "supports_only", None)):
            return []
        given = {
            **dict(zip(inspect.signature(self.define).parameters, inputs, strict=False)),
            **attrs,
        }
        return [name for name, value in allowed.items() if given.get(name, value) != value]


ONNX_OPS: dict[str, OnnxOp] = {}
# These are ONNX Runtime's own ops and those that the importer adds, by domain and name.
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
    """Add an op from outside the ONNX standard. Its function's signature is its schema.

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


def supports_only(**allowed: object) -> Callable[[Definition], Definition]:
    """States the one value that an op supports for some attributes, or None for some inputs.

    The importer lists every node that asks for more, beside all else that the file needs.
    """

    def declare(define: Definition) -> Definition:
        define.supports_only = allowed  # type: ignore[attr-defined]
        return define

    return declare
