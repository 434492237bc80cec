"""From a request to its plan: the stages that depend on shapes, down to `lhlo`.

Sizes may be `Symbolic`, and the plan's numbers are then formulas in them.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import hashlib
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compiler.backends import Backend, backend_for
from compiler.codegen.kernel import Definition, LaunchConfig
from compiler.dtypes import INT64, UINT32
from compiler.errors import Fault, LimitError
from compiler.frontend.graph import Graph, build_graph
from compiler.frontend.parts import in_parts
from compiler.growth import Growing
from compiler.ir.equalities import Equalities
from compiler.ir.hlo.rows import Batch, batch_of
from compiler.ir.hlo.slices import expanded
from compiler.ir.kinds import Stage
from compiler.ir.loops import Fusion
from compiler.ir.printing.stages import print_nest
from compiler.ir.provenance import current_provenance
from compiler.ir.rewrite import in_place_of, rewrite, walk
from compiler.ir.serial import SerialFusion, SerialNest
from compiler.ir.sizes import Symbolic, largest
from compiler.ir.value import Value, node
from compiler.ir.verify import verify
from compiler.ops.table import OPS
from compiler.passes.attention.matching import fuse_attention
from compiler.passes.flow.lowering import lower_flow
from compiler.passes.flow.simplify import simplify_flow
from compiler.passes.flow.weights import pack_outside_bodies
from compiler.passes.fusion.bufferise import STATUS, Target, bufferise
from compiler.passes.fusion.fuse import MOST_INSTRUCTIONS
from compiler.passes.legalise import legalise
from compiler.passes.ordering import lower_ordering
from compiler.passes.products.layout import channels_last
from compiler.passes.products.lowering import lower_products
from compiler.passes.products.precision import Permission
from compiler.passes.products.requantise import quantise_before_moves
from compiler.passes.products.tabulate import tabulate
from compiler.passes.scalar.scalarise import instructions
from compiler.passes.setups import Constants, Hoisted, hoist
from compiler.passes.split import split
from compiler.plan import Abi, Kernel, Plan, Setup, Tensor
from compiler.request import HOST, Limits, Request
from compiler.steps import Buffer, Launch, Scalar, Steps, launch_count, renamed
from compiler.targets import STATIC_SHARED_BYTES

AnyFusion = Fusion | SerialFusion


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Graphs have no cycles, and collecting as they grow would take more than linear time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_collector_paused()
def make_plan(request: Request, target: str, limits: Limits) -> Plan:
    graph = _graph(request, limits)
    if not (graph.readings or graph.refusal):
        return _plan(request, target, limits, graph, is_part=False)
    *earlier, last = (_plan(request, target, limits, x, is_part=True) for x in in_parts(graph))
    return dataclasses.replace(last, earlier=tuple(earlier), refusal=graph.refusal)


def _plan(request: Request, target: str, limits: Limits, graph: Graph, is_part: bool) -> Plan:
    backend, growing = backend_for(target), Growing(graph, request, is_part)
    graph = growing.graph
    constants = Constants({at for at, operand in enumerate(request.operands) if operand.constant})
    convolution = functools.partial(backend.inexact_convolution, request.precision, constants)
    permission = Permission(request.precision, convolution)
    own = backend.definitions(constants)
    hlo: Sequence[Value] = in_place_of(graph.outputs, channels_last(graph.outputs))
    hlo = legalise(hlo, permission, own)
    hlo = roots = expanded(simplify_flow(growing.in_place(hlo)))
    verify(hlo, Stage.HLO)

    with_products = functools.partial(_with_products, backend)
    hlo = with_products(pack_outside_bodies(hlo, constants, with_products), constants)
    hlo = quantise_before_moves(hlo) if constants.positions else hlo
    hlo = tabulate(hlo, constants) if backend.looks_up_bytes else hlo
    hlo, hoisted = hoist(in_place_of(roots, hlo), constants, len(graph.inputs))
    # The unranked kernel takes every input, used or not.
    inputs = None if graph.ranked else input_values(graph)
    name = _name(graph)
    scheduler = _Scheduler(target, None if graph.ranked else name, batch_of(request))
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
        per_block = definition.schedule.elements_per_block  # type: ignore[attr-defined]
        abi = Abi(name, (definition.block, 1, 1), per_block)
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


def _with_products(
    backend: Backend, outputs: Sequence[Value], constants: Constants
) -> Sequence[Value]:
    outputs = fuse_attention(outputs, backend.attention)
    return lower_products(outputs, backend.product, constants)


def _prepared(outputs: Sequence[Value], backend: Backend, batch: Batch | None) -> Sequence[Value]:
    """The passes that are left before fusion. A body goes through them all."""

    def prepare_body(body: Sequence[Value]) -> Sequence[Value]:
        return _prepared(_with_products(backend, body, Constants(())), backend, batch)

    def splits_for(results: int, terms: int, along_rows: bool, work: int) -> int:
        in_row = batch.for_one(results) if batch and backend.splits_by_row else None
        return backend.splits_for(results if in_row is None else in_row, terms, along_rows, work)

    outputs = lower_flow(outputs, backend.serial, prepare_body)
    outputs = lower_ordering(outputs, backend.ordering)
    return split(rewrite(outputs, backend.rewrite), splits_for)


class _Launches(NamedTuple):
    scratch_bytes: tuple[int, ...]
    steps: Steps
    status: int | None


def _graph(request: Request, limits: Limits) -> Graph:
    """Built again if the program turns out to tie some of its symbolic sizes together."""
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


class _Scheduler:
    """Turns calls into launches. Those of one nest under one schedule share a kernel."""

    def __init__(self, target: str, entry: str | None, batch: Batch | None) -> None:
        self.target, self.entry, self._batch = target, entry, batch
        self._uses = collections.Counter[tuple[AnyFusion, ...]]()
        self.kernels: dict[Definition, Kernel] = {}
        # What each fault writes to the status word.
        self.faults: dict[Fault, int] = {}
        self._scheduled: dict[tuple[AnyFusion, ...], Launch] = {}
        self._config = functools.cache(self._configured)
        self._setups: dict[Value, Setup] = {}

    def launches(
        self, outputs: Sequence[Value], inputs: Sequence[Value] | None = None
    ) -> _Launches:
        backend = backend_for(self.target)
        self._has_status = False
        can_share = functools.partial(backend.can_share, schedule=self._config)
        target = Target(backend.alignment, self._launch, can_share)
        steps, scratch = bufferise(_prepared(outputs, backend, self._batch), target, inputs)
        if not self._has_status:
            return _Launches(tuple(scratch), tuple(steps), None)
        status = Buffer("scratch", len(scratch))
        placed = renamed(tuple(steps), lambda buffer: status if buffer == STATUS else buffer)
        return _Launches((*scratch, backend.status_bytes), placed, status.position)

    def setup(self, hoisted: Hoisted) -> Setup:
        formula, sources = hoisted
        if formula not in self._setups:
            provenance = current_provenance()
            with provenance.in_setup() if provenance else contextlib.nullcontext():
                launches, result = self.launches([formula]), Tensor(formula.dtype, formula.shape)
            key = digest_of(self.target, repr(result), repr(launches))
            self._setups[formula] = Setup(key, (), result, *launches)
        return self._setups[formula]._replace(sources=sources)

    def orders(self) -> tuple[tuple[object, int], ...]:
        """A plan's `orders`, for the launches so far."""
        found: list[tuple[object, int]] = []
        for fusions, times in self._uses.items() if self._batch else ():
            launch = self._scheduled[fusions]
            anything = launch.entry, tuple(x.value for x in launch.args if isinstance(x, Scalar))
            for fusion in fusions:
                if isinstance(fusion, SerialFusion):
                    found += [(anything, times)] * _may_sum_floats(fusion.nest)
                elif sums := fusion.nest.rounded_sums:
                    order = backend_for(self.target).order(fusion, self._config(fusion))
                    found.append((order or anything, times * len(sums)))
        return tuple(found)

    def _configured(self, fusion: AnyFusion) -> LaunchConfig:
        if self._batch and isinstance(fusion, Fusion):
            fusion = fusion._replace(has_rows=True)
        return backend_for(self.target).schedule(fusion)

    def _launch(self, fusions: tuple[AnyFusion, ...], buffers: Sequence[Buffer]) -> Launch:
        self._uses[fusions] += 1
        if (launch := self._scheduled.get(fusions)) is None:
            launch = self._scheduled[fusions] = self._schedule(fusions)
        self._has_status |= fusions[0].nest.has_status
        return launch._replace(args=(*buffers, *launch.args))

    def _schedule(self, fusions: tuple[AnyFusion, ...]) -> Launch:
        """A launch that lacks only its buffers, and so serves every layer that is alike."""
        configs, members, args = list(map(self._config, fusions)), [], list[Scalar]()
        shared = max(config.shared_bytes for config in configs)
        shared = shared if shared > STATIC_SHARED_BYTES else 0
        for fusion, config in zip(fusions, configs, strict=True):
            scalars = self._scalars(fusion, config)
            if len(fusions) > 1:
                scalars |= {
                    f"grid_{x}": Scalar(UINT32, n) for x, n in zip("xy", config.grid, strict=False)
                }
            signature = tuple([(argument, scalar.dtype) for argument, scalar in scalars.items()])
            parts = (config.schedule, signature, config.block, shared, config.resident_blocks)
            members.append(Definition("", fusion.nest, *parts))
            args += scalars.values()
        definition, config = members[0]._replace(siblings=tuple(members[1:])), configs[0]
        if definition not in self.kernels:
            self.kernels[definition] = self._kernel(definition)
        grid, block = config.grid, (config.block, 1, 1)
        if len(fusions) > 1:
            across, down, _ = zip(*(config.grid for config in configs), strict=True)
            grid = (largest(*across), largest(*down), len(fusions))
        is_nest = isinstance(fusions[0], SerialFusion)
        entry = self.kernels[definition].entry
        return Launch(entry, grid, block, tuple(args), shared, config.task_cost, is_nest)

    def _scalars(self, fusion: AnyFusion, config: LaunchConfig) -> dict[str, Scalar]:
        sizes = {f"size{i}": Scalar(INT64, size) for i, size in enumerate(fusion.sizes)}
        codes = [self.faults.setdefault(fault, len(self.faults) + 1) for fault in fusion.faults]
        return config.scalars | sizes | {f"fault{i}": Scalar(INT64, x) for i, x in enumerate(codes)}

    def _kernel(self, definition: Definition) -> Kernel:
        """Its name comes from its own text alone, so that any program can share it."""
        nest = definition.nest
        verify([x for member in definition.members for x in member.nest.results], Stage.LHLO)
        digest = digest_of(self.target, self.entry or "", describe(definition))
        dtype = nest.buffers[nest.read_only] if nest.kind == "serial" else nest.results[0].dtype
        stem = f"{nest.kind}_{dtype}"
        entry = self.entry or f"{stem}_{digest[:12]}"
        pickled = pickle.dumps(definition._replace(name=entry))
        return Kernel(
            f"{stem.replace('_', '-')}-{self.target}-{digest}", entry, self.target, pickled
        )


def _may_sum_floats(nest: SerialNest) -> bool:
    """A serial nest's sums are plain statements, which nothing tells from other arithmetic."""
    ops = {x.op for x in walk(nest.results) if x.dtype.kind in ("float", "complex")}
    return not ops.isdisjoint({"add", "mul", "fma"})


def _check_size(scheduler: _Scheduler, steps: Steps, limits: Limits, ranked: bool) -> None:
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


def describe(kernel: Definition) -> str:
    """The kernel's `lhlo`, with all else that its code depends on."""
    scalars = ", ".join(f"{name}: {dtype}" for name, dtype in kernel.scalars)
    own = f"// {kernel.schedule}\n// scalars: {scalars}\n{print_nest(kernel.nest, kernel.name)}"
    return "\n// In the same launch:\n".join([own, *map(describe, kernel.siblings)])


def input_values(graph: Graph) -> list[Value]:
    return [
        node("input", tensor.dtype, (), position, graph.shape_of(tensor))
        for position, tensor in enumerate(graph.inputs)
    ]


def _name(graph: Graph) -> str:
    """Such as maximum_uint32. It is made of our own words only, never of the user's."""
    first = graph.outputs[0]
    is_one_op = first.op in OPS and all(x.op in ("input", "implicit_cast") for x in first.args)
    if len(graph.outputs) == 1 and is_one_op:
        return f"{first.op.lower()}_{(first.args or [first])[-1].dtype}"
    return f"expr_{first.dtype}"


def digest_of(target: str, *texts: str) -> str:
    identity = [source_digest(), target, backend_for(target).toolchain, *texts]
    return hashlib.sha256("\0".join(identity).encode()).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
