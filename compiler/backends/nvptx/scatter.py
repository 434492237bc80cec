"""The last launch of a scatter on the GPU, whose updates have been sorted by row.

Each thread has one element of the result, and applies that element's updates in their order.
"""

from typing import NamedTuple

from compiler.backends.nvptx.threads import (
    BLOCK,
    PtxBody,
    Vectors,
    extent_scalars,
    index_type,
    size_scalars,
)
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import read
from compiler.codegen.updates import updated
from compiler.ir.loops import Fusion
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value


def schedule(fusion: Fusion) -> LaunchConfig:
    dtype = index_type(fusion.size, fusion.reach)
    scalars = size_scalars(dtype, {"elements": fusion.size}) | extent_scalars(fusion, dtype)
    return LaunchConfig(Fold(), scalars, (ceil_div(fusion.size, BLOCK), 1, 1), BLOCK)


class Fold(NamedTuple):
    def emit(self, body: PtxBody) -> None:
        out, dtype, anchors = body.out, body["elements"].dtype, body.nest.find("fold")
        index = out.special("ctaid.x", dtype) * BLOCK + out.special("tid.x", dtype)
        args, (rule, _, parts) = anchors[0].args, anchors[0].attr
        terms = body.pointers[args[0].attr.of.slot]

        def apply(place: Value, *element: Value) -> list[Value]:
            return list(updated(out, rule.update, element, read(out, terms, place)))

        def one_element() -> None:
            point = Vectors(body, [body.coordinates(index, range(body.nest.rank))], 1, dtype)
            step, first, end, *start = body.instantiate(args[parts:], point)
            result = out.loop(first, end, step, apply, start)
            results = {anchor: result[anchor.attr.part] for anchor in anchors}
            body.store(body.nest.stores, point, point.write, results)

        out.when(index < body["elements"], one_element)
