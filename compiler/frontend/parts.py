"""Cutting a graph at its readings into parts, which run one after another.

Each part but the last gives a reading, and then whatever later parts need of its costly work:

    y = a @ x                       part 0(a, x)     gives [k], y
    k = (y > 0).sum()          =>   part 1(a, x, y)  gives y.reshape(k, -1)
    y.reshape(k, -1)

So nothing costly is computed twice, and no float sum is taken in two orders that could disagree.
"""

from compiler.frontend.builder import implicit_cast
from compiler.frontend.graph import Graph
from compiler.ir.hlo.flow import FLOW
from compiler.ir.rewrite import substitute, walk
from compiler.ir.value import Value, node
from compiler.ops.table import OPS
from compiler.plan import Tensor

# The families of ops that only move or make elements. They fuse into whatever reads them.
_MOVING = ("shape", "slicing", "moving", "making")


def in_parts(graph: Graph) -> list[Graph]:
    roots = [*((vector,) for vector in graph.readings), graph.outputs]
    handed_on = _handed_on(roots)
    parts, inputs, received = [], list(graph.inputs), dict[Value, Value]()
    for own, values in zip(roots[:-1], handed_on, strict=False):
        # A half is handed on as the float32 that it is computed in.
        wide = [implicit_cast(x, x.dtype.carrier) for x in values]
        outputs = tuple(substitute([*own, *wide], received))
        results = tuple(Tensor(x.dtype, x.shape) for x in outputs)
        parts.append(Graph(tuple(inputs), outputs, results, ranked=True))
        for x, tensor in zip(values, results[1:], strict=True):
            received[x] = implicit_cast(
                node("input", tensor.dtype, (), len(inputs), x.shape), x.dtype
            )
            inputs.append(tensor)
    outputs = tuple(substitute(graph.outputs, received))
    return [*parts, graph._replace(inputs=tuple(inputs), outputs=outputs, readings=())]


def _handed_on(roots: list[tuple[Value, ...]]) -> list[dict[Value, None]]:
    """For each part, the costly values that it computes and that later parts read."""
    handed_on: list[dict[Value, None]] = [{} for _ in roots]
    # The part that first computes each value that is costly, or follows from one that is.
    homes: dict[Value, int] = {}

    def home_of(x: Value) -> int | None:
        if x.op == "result":
            return homes.get(x.args[0])
        return None if _only_moves(x) else homes.get(x)

    for part, own in enumerate(roots):
        order = walk(own, children=lambda x: x.args if home_of(x) is None else ())
        found = [(x, home_of(x)) for x in order]
        for x, home in found:
            if home is not None:
                handed_on[home][x] = None
                homes.setdefault(x, home)
            elif _is_costly(x) or any(y in homes for y in x.args):
                homes.setdefault(x, part)
    return handed_on


def _only_moves(x: Value) -> bool:
    return x.op in ("trim", "slice") or (x.op in OPS and OPS[x.op].family in _MOVING)


def _is_costly(x: Value) -> bool:
    if x.op in OPS:
        return not (OPS[x.op].elementwise or _only_moves(x))
    return x.op in FLOW or x.op in ("nonzero", "compress")
