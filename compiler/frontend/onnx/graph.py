"""An ONNX graph as the importer leaves it: checked, sorted, and with its tensors numbered.

It is stored as JSON. Planning reads only that, so it needs neither the `onnx` package nor the
weights.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from compiler.dtypes import DType, parse_dtype
from compiler.errors import ProgramError

# ONNX's element types, by their numbers from 0.
_ELEMENT_TYPES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 "
    "uint64 complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz "
    "uint4 int4 float4e2m1 float8e8m0 uint2 int2 float6e2m3 float6e3m2"
).split()

# A `Node.name` that starts with this character describes a node that the file did not name.
DESCRIBED = "\0"


def dtype_of(number: int) -> DType:
    name = _ELEMENT_TYPES[number] if 0 <= number < len(_ELEMENT_TYPES) else f"number {number}"
    try:
        return parse_dtype(name)
    except ProgramError:
        raise ProgramError(f"the element type {name} is not supported") from None


def element_type_of(dtype: DType) -> int:
    return _ELEMENT_TYPES.index(dtype.name)


class Constant(NamedTuple):
    """A small tensor. A complex number takes two places in `numbers`."""

    dtype: str
    shape: list[int]
    numbers: list[Any]


class Node(NamedTuple):
    op: str
    # The opset in which this form of the op first appeared, or 0 if the importer added the node.
    version: int
    name: str
    # None is an optional input that is left out, or an output that is not wanted.
    inputs: list[int | None]
    outputs: list[int | None]
    # Defaults are filled in. An attribute that is a tensor holds the fields of a `Constant`.
    attrs: dict[str, Any]
    graphs: dict[str, "Graph"]

    @property
    def label(self) -> str:
        if self.name.startswith(DESCRIBED):
            return f"{self.op} node {self.name.removeprefix(DESCRIBED)}"
        return f"{self.op} node {self.name!r}" if self.name else self.op


class Graph(NamedTuple):
    """A subgraph shares its numbering with the graphs around it, and may read their tensors."""

    inputs: list[int]
    nodes: list[Node]
    outputs: list[int]


def nodes_of(graph: Graph) -> Iterator[Node]:
    """A graph's nodes, each after the nodes of its own subgraphs."""
    for node in graph.nodes:
        for inner in node.graphs.values():
            yield from nodes_of(inner)
        yield node


def to_text(graph: Graph) -> str:
    return json.dumps(graph, separators=(",", ":"))


@functools.lru_cache(maxsize=8)
def from_text(text: str) -> Graph:
    return _graph(*json.loads(text))


def _graph(inputs: list[int], nodes: list[Any], outputs: list[int]) -> Graph:
    typed = [Node._make([*x[:-1], {key: _graph(*y) for key, y in x[-1].items()}]) for x in nodes]
    return Graph(inputs, typed, outputs)
