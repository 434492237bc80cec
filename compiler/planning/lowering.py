"""The order of the passes, from `tf` to the `hlo` that is ready for fusion."""

import functools
from collections.abc import Sequence

from compiler.backends import Backend
from compiler.frontend.graph import Graph
from compiler.ir.hlo.rows import Batch
from compiler.ir.hlo.slices import expanded
from compiler.ir.kinds import Stage
from compiler.ir.rewrite import in_place_of, rewrite
from compiler.ir.value import Value
from compiler.ir.verify import verify
from compiler.passes.attention.matching import fuse_attention
from compiler.passes.flow.lowering import lower_flow
from compiler.passes.flow.simplify import simplify_flow
from compiler.passes.flow.weights import pack_outside_bodies
from compiler.passes.legalise import legalise
from compiler.passes.ordering import lower_ordering
from compiler.passes.products.layout import channels_last
from compiler.passes.products.lowering import lower_products
from compiler.passes.products.precision import Permission
from compiler.passes.products.requantise import quantise_before_moves
from compiler.passes.products.tabulate import tabulate
from compiler.passes.setups import Constants, Hoisted, hoist
from compiler.passes.split import split
from compiler.planning.growth import Growing
from compiler.request import Precision


def to_hlo(
    graph: Graph, growing: Growing, precision: Precision, constants: Constants, backend: Backend
) -> tuple[Sequence[Value], list[Hoisted]]:
    """The passes that see the whole program. Gives its outputs, and the set-ups that they read."""
    convolution = functools.partial(backend.inexact_convolution, precision, constants)
    with_products = functools.partial(_with_products, backend)
    hlo: Sequence[Value] = in_place_of(graph.outputs, channels_last(graph.outputs))
    hlo = legalise(hlo, Permission(precision, convolution), backend.definitions(constants))
    hlo = roots = expanded(simplify_flow(growing.in_place(hlo)))
    verify(hlo, Stage.HLO)
    hlo = with_products(pack_outside_bodies(hlo, constants, with_products), constants)
    hlo = quantise_before_moves(hlo) if constants.positions else hlo
    hlo = tabulate(hlo, constants) if backend.looks_up_bytes else hlo
    return hoist(in_place_of(roots, hlo), constants, len(graph.inputs))


def ready_to_fuse(
    outputs: Sequence[Value], backend: Backend, batch: Batch | None
) -> Sequence[Value]:
    """The last passes before fusion. They also run on each set-up and on each launched body."""

    def prepare_body(body: Sequence[Value]) -> Sequence[Value]:
        return ready_to_fuse(_with_products(backend, body, Constants(())), backend, batch)

    def splits_for(results: int, terms: int, along_rows: bool, work: int) -> int:
        in_row = batch.for_one(results) if batch and backend.splits_by_row else None
        return backend.splits_for(results if in_row is None else in_row, terms, along_rows, work)

    outputs = lower_flow(outputs, backend.serial, prepare_body)
    outputs = lower_ordering(outputs, backend.ordering)
    return split(rewrite(outputs, backend.rewrite), splits_for)


def _with_products(
    backend: Backend, outputs: Sequence[Value], constants: Constants
) -> Sequence[Value]:
    outputs = fuse_attention(outputs, backend.attention)
    return lower_products(outputs, backend.product, constants)
