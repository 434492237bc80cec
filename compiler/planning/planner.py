"""Makes a request's plan: traces the program, lowers it, and gathers its kernels and launches.

Sizes may be `Symbolic`, and the plan's numbers are then formulas in them.
"""

import contextlib
import dataclasses
import gc
import os
import threading
from collections.abc import Iterator
from typing import Any

from compiler.backends import backend_for
from compiler.codegen.kernel import FlatSchedule
from compiler.digests import digest_of
from compiler.errors import LimitError
from compiler.frontend.graph import Graph, build_graph
from compiler.frontend.parts import in_parts
from compiler.ir.equalities import Equalities
from compiler.ir.hlo.rows import batch_of
from compiler.ir.rewrite import walk
from compiler.ir.sizes import Symbolic
from compiler.ir.value import Value, node
from compiler.ops.table import OPS
from compiler.passes.fusion.fuse import MOST_INSTRUCTIONS
from compiler.passes.scalar.cost import instructions
from compiler.passes.setups import Constants
from compiler.plan import Abi, Plan
from compiler.planning.growth import Growing
from compiler.planning.lowering import to_hlo
from compiler.planning.scheduler import Scheduler
from compiler.request import HOST, Limits, Request
from compiler.steps import Steps, launch_count

_pausing_threads: set[int] = set()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Graphs have no cycles, and collecting garbage as they grow takes more than linear time."""
    if not gc.isenabled():
        yield
        return
    _pausing_threads.add(threading.get_ident())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pausing_threads.discard(threading.get_ident())


def _after_fork() -> None:
    """A thread that was planning does not exist in the child, and so would never end its pause."""
    if _pausing_threads:
        gc.enable()
        _pausing_threads.clear()


os.register_at_fork(after_in_child=_after_fork)


@_collector_paused()
def make_plan(request: Request, target: str, limits: Limits) -> Plan:
    """The plan of a whole program. One that must read sizes from its data is planned in parts."""
    graph = _graph(request, limits)
    if not (graph.readings or graph.refusal):
        return _plan(request, target, limits, graph, is_part=False)
    *earlier, last = (_plan(request, target, limits, x, is_part=True) for x in in_parts(graph))
    return dataclasses.replace(last, earlier=tuple(earlier), refusal=graph.refusal)


def _plan(request: Request, target: str, limits: Limits, graph: Graph, is_part: bool) -> Plan:
    backend, growing = backend_for(target), Growing(graph, request, is_part)
    graph = growing.graph
    constants = Constants({at for at, operand in enumerate(request.operands) if operand.constant})
    hlo, hoisted = to_hlo(graph, growing, request.precision, constants, backend)

    # The unranked kernel takes every input, used or not.
    inputs = None if graph.ranked else input_values(graph)
    name = _name(graph)
    scheduler = Scheduler(target, None if graph.ranked else name, batch_of(request))
    scratch_bytes, steps, status = scheduler.launches(hlo, inputs)
    orders = () if request.room else scheduler.orders()
    setups = tuple(map(scheduler.setup, hoisted))
    replaced = {position for setup in setups for position in setup.sources}
    replaced |= set(range(len(graph.inputs) if is_part else 0))
    replaced -= {x.attr for x in walk(hlo) if x.op == "input"} if replaced else set()
    _check_size(scheduler, steps, limits, graph.ranked)
    kernels, abi = tuple(scheduler.kernels.values()), None
    if not graph.ranked and target != HOST:
        (definition,) = scheduler.kernels
        assert isinstance(definition.schedule, FlatSchedule), "an unranked kernel is elementwise"
        abi = Abi(name, (definition.block, 1, 1), definition.schedule.elements_per_block)
    digest = digest_of(target, *(kernel.id for kernel in kernels))
    return Plan(
        request=request,
        target=target,
        limits=limits,
        id=f"{name.replace('_', '-')}-{target}-{digest}",
        kernels=kernels,
        inputs=graph.inputs,
        outputs=graph.results,
        scratch_bytes=scratch_bytes,
        steps=steps if graph.ranked else None,
        abi=abi,
        status=status,
        setups=setups,
        replaced=tuple(sorted(replaced)),
        faults=tuple(scheduler.faults),
        growth=growing.growth,
        orders=orders,
    )


def _graph(request: Request, limits: Limits) -> Graph:
    """The traced program. It is traced again if that shows some symbolic sizes to be equal."""
    graph = build_graph(request, limits)
    sizes: list[Any] = [*(x.shape or () for x in request.operands), *request.readings]
    sizes += [x.values for x in request.operands if x.values]
    symbols = [n for numbers in sizes for n in numbers if isinstance(n, Symbolic)]
    if not symbols or not (equalities := Equalities(symbols[0].trace)).formulas:
        return graph

    def rewritten(numbers: Any) -> Any:
        return numbers and tuple(map(equalities.rewritten, numbers))

    operands = [
        x._replace(shape=rewritten(x.shape), values=rewritten(x.values)) for x in request.operands
    ]
    readings = tuple(map(rewritten, request.readings))
    return build_graph(request._replace(operands=tuple(operands), readings=readings), limits)


def _check_size(scheduler: Scheduler, steps: Steps, limits: Limits, ranked: bool) -> None:
    """Refuse what would expand past a limit, without expanding it."""
    nests = [member.nest for kernel in scheduler.kernels for member in set(kernel.members)]
    size = sum([instructions(x) for nest in nests for x in walk(nest.results)])
    most, kinds = limits.scalar_instructions, {x.nest.kind for x in scheduler.kernels}
    if not ranked and (launch_count(steps) != 1 or kinds != {"map"}):
        raise LimitError(
            f"without shapes a program must be one kernel, of at most {MOST_INSTRUCTIONS} scalar "
            "instructions and with no loop over tensors: give shapes"
        )
    if size > most:
        raise LimitError(
            f"the program expands to {size} scalar instructions, over the limit of {most}: "
            "send it in parts"
        )


def input_values(graph: Graph) -> list[Value]:
    return [
        node("input", tensor.dtype, (), position, graph.shape_of(tensor))
        for position, tensor in enumerate(graph.inputs)
    ]


def _name(graph: Graph) -> str:
    """A name such as maximum_uint32. It holds only our own words, never the user's."""
    first = graph.outputs[0]
    is_one_op = first.op in OPS and all(x.op in ("input", "implicit_cast") for x in first.args)
    if len(graph.outputs) == 1 and is_one_op:
        return f"{first.op.lower()}_{(first.args or [first])[-1].dtype}"
    return f"expr_{first.dtype}"
