"""The last launch of a scatter on the GPU, whose updates have been sorted by row.

Each thread has one element of the result, and applies that element's updates in their order.
In place, each thread has a column instead, and applies every update to it.
"""

from typing import NamedTuple

from compiler.backends.nvptx.threads import (
    BLOCK,
    PtxBody,
    Vectors,
    index_type,
    inner_extents,
    sizes,
)
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import read, write
from compiler.codegen.updates import ScatterOperands, updated
from compiler.ir.loops import Fusion
from compiler.ir.machine import convert
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const


def schedule(fusion: Fusion) -> LaunchConfig:
    dtype = index_type(fusion.size, fusion.reach)
    scalars = sizes(dtype, {"elements": fusion.size}) | inner_extents(fusion, dtype)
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


def schedule_in_place(fusion: Fusion) -> LaunchConfig:
    dtype, columns = index_type(fusion.size, fusion.reach), fusion.extent(reduced=False)
    scalars = sizes(dtype, {"updates": fusion.extent(reduced=True), "columns": columns})
    scalars |= inner_extents(fusion, dtype)
    return LaunchConfig(InPlace(), scalars, (ceil_div(columns, BLOCK), 1, 1), BLOCK)


class InPlace(NamedTuple):
    def emit(self, body: PtxBody) -> None:
        out, dtype, nest = body.out, body["columns"].dtype, body.nest
        column = out.special("ctaid.x", dtype) * BLOCK + out.special("tid.x", dtype)
        operands, rule = ScatterOperands.of(nest), nest.find("scatter")[0].attr.of
        result = body.pointers[nest.stores[0].access.slot]

        def one_update(number: Value) -> None:
            at = body.coordinates(number, nest.loops(reduced=True))
            at |= body.coordinates(column, nest.loops(reduced=False))
            wanted = [operands.position, *operands.update]
            row, *update = out.compute(body.instantiate(wanted, Vectors(body, [at], 1, dtype)))
            index = convert(row, dtype) * body["columns"] + column

            def apply() -> None:
                after = updated(out, rule.update, read(out, result, index), update)
                write(out, result, index, after)

            out.when(row < convert(body[operands.rows.attr], row.dtype), apply)

        out.when(
            column < body["columns"],
            lambda: out.loop(const(0, dtype), body["updates"], 1, one_update),
        )
