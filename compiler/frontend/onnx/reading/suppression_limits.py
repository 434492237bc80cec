"""NonMaxSuppression stops early if only its first rows are used.

Exporters give it no limit, and then slice its result:

    kept = NonMaxSuppression(boxes, scores, 2^63 - 1)
    best = Slice(Squeeze(Gather(kept, 2, axis=1)), 0, 300)

Here 300 may be its limit for each class. A class that is then cut short has 300 rows itself, so the
first 300 rows are the same.
"""

import collections
import math
from typing import Any

from compiler.frontend.onnx.graph import Constant, Graph, Node, nodes_of


def limit_suppressions(main: Graph) -> None:
    """Give each NonMaxSuppression whose later rows nothing reads the attribute `rows_used`."""
    nodes = list(nodes_of(main))
    if all(node.op != "NonMaxSuppression" for node in nodes):
        return
    constants = {
        x.outputs[0]: Constant(*x.attrs["value"]).numbers for x in nodes if x.op == "Constant"
    }
    # This counts the leading rows of each tensor that are read.
    used = collections.defaultdict[int | None, float](int, dict.fromkeys(main.outputs, math.inf))
    for node in reversed(nodes):
        wanted = [used[number] for number in node.outputs]
        for graph in node.graphs.values():
            for at, number in enumerate(graph.outputs):
                is_passed_on = node.op == "If" and at < len(wanted)
                used[number] = max(used[number], wanted[at] if is_passed_on else math.inf)
        for at, number in enumerate(node.inputs):
            rows = math.inf if at else _rows_read(node, max(wanted, default=0), constants)
            used[number] = max(used[number], rows)
        if node.op == "NonMaxSuppression" and wanted[0] < math.inf:
            # A limit of 1 would give an axis the size 1, which broadcasts and can be squeezed.
            node.attrs["rows_used"] = max(wanted[0], 2)


def _rows_read(node: Node, wanted: float, constants: dict[int | None, list[Any]]) -> float:
    """How many leading rows of its first input a node reads, to give `wanted` rows of result."""

    def numbers(at: int, name: str, default: list[int] | None = None) -> list[int] | None:
        given = node.inputs[at] if at < len(node.inputs) else None
        return node.attrs.get(name, default) if given is None else constants.get(given)

    match node.op:
        case "Identity" | "Cast":
            return wanted
        case "Gather" if node.attrs["axis"] > 0:
            return wanted
        case "Squeeze" if min(numbers(1, "axes") or [0]) > 0:
            return wanted
        case "Slice" if (numbers(1, "starts"), numbers(3, "axes", [0])) == ([0], [0]):
            match numbers(2, "ends"), numbers(4, "steps", [1]):
                case [end], [1] if end >= 0:
                    return end
    return math.inf
