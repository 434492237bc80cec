"""The way into the compiler: `plan` a request, then `build` or `explain` the plan.

Planning runs the stages that depend on shapes, down to `lhlo`, and is quick. It yields the kernel's
id, so a cache hit expands no math and never reaches LLVM.
"""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from compiler.codegen.instructions import opcode
from compiler.codegen.kernel import Kernel, LaunchConfig
from compiler.codegen.stopwatch import Stopwatch
from compiler.dtypes import UINT64, DType
from compiler.float_mode import in_default_float_mode
from compiler.frontend.graph import Graph, build_graph, script_of
from compiler.frontend.operands import bind
from compiler.ir.loops import Fusion
from compiler.ir.printing import print_nest, print_tf
from compiler.ir.stablehlo import print_stablehlo
from compiler.ir.value import Value, node
from compiler.ir.verify import verify
from compiler.ops.table import OPS
from compiler.passes.bufferise import bufferise
from compiler.passes.fuse import fuse
from compiler.passes.legalise import legalise
from compiler.passes.scalarise import check_size, scalarise
from compiler.passes.split import split
from compiler.plan import Abi, Buffer, Code, Launch, Plan, Scalar, Tensor
from compiler.request import HOST, Limits, Program, Request
from compiler.targets import parse_target

_DEFAULT_LIMITS = Limits()


class Backend(Protocol):
    toolchain: str

    def splits_for(self, results: int, terms: int, along_rows: bool, work: int) -> int: ...
    def schedule(self, fusion: Fusion) -> LaunchConfig: ...
    def emit(self, kernels: Sequence[Kernel]) -> str: ...
    def assemble(self, module: str, stopwatch: Stopwatch) -> Code: ...


@functools.cache
def backend_for(target: str) -> Backend:
    """Imported on first use, so that CPU work never loads CUDA's libraries."""
    from compiler.codegen.llvm import TOOLCHAIN_LOCK

    with TOOLCHAIN_LOCK:  # A child forked during an import would wait for ever for its end.
        if target == HOST:
            from compiler.backends.cpu.backend import CpuBackend
            from compiler.backends.cpu.processor import detect

            return CpuBackend(detect())
        from compiler.backends.nvptx.backend import PtxBackend

        return PtxBackend(target)


class _Lowered(NamedTuple):
    graph: Graph
    hlo: tuple[Value, ...]
    name: str
    # Keyed by their text: launches of one nest under one schedule share an entry point.
    kernels: dict[str, Kernel]
    launches: tuple[Launch, ...]
    scratch_bytes: tuple[int, ...]


@in_default_float_mode
def input_dtypes(request: Request, limits: Limits = _DEFAULT_LIMITS) -> tuple[DType | None, ...]:
    """Each operand's dtype, which needs no shapes; None for a bare number."""
    return tuple(x.dtype for x in bind(script_of(request.program, limits), request, limits))


@in_default_float_mode
def plan(request: Request, target: str, limits: Limits = _DEFAULT_LIMITS) -> Plan:
    target = target if target == HOST else parse_target(target)
    lowered = _lower(request, target, limits)
    graph, kernels = lowered.graph, list(lowered.kernels.values())
    check_size([kernel.nest for kernel in kernels], limits.scalar_instructions)
    entries = tuple(kernel.name for kernel in kernels)
    identity = [_source_digest(), backend_for(target).toolchain, *entries, *lowered.kernels]
    digest = hashlib.sha256("\0".join([target, *identity]).encode()).hexdigest()
    abi = None
    if not graph.ranked and target != HOST:
        per_block = kernels[0].schedule.elements_per_block  # type: ignore[attr-defined]
        abi = Abi(kernels[0].name, lowered.launches[0].block, per_block)
    return Plan(
        request=request,
        target=target,
        limits=limits,
        id=f"{lowered.name.replace('_', '-')}-{target}-{digest[:32]}",
        entries=entries,
        inputs=graph.inputs,
        outputs=tuple(Tensor(x.dtype, x.shape if graph.ranked else None) for x in graph.outputs),
        scratch_bytes=lowered.scratch_bytes,
        launches=lowered.launches if graph.ranked else None,
        abi=abi,
    )


@in_default_float_mode
def build(plan: Plan) -> Code:
    """Generate the code. A fault in LLVM aborts the process, so a server calls this in a child."""
    stopwatch, backend = Stopwatch(), backend_for(plan.target)
    module = backend.emit(_scalar_kernels(_lower(plan.request, plan.target, plan.limits)))
    stopwatch.lap("lower")
    return backend.assemble(module, stopwatch)


@in_default_float_mode
def explain(plan: Plan) -> dict[str, str]:
    """Each stage as text. The host has no `ptx`."""
    backend = backend_for(plan.target)
    lowered = _lower(plan.request, plan.target, plan.limits)
    graph, scalar = lowered.graph, _scalar_kernels(lowered)
    note = "" if graph.ranked else "// Unranked: the size shown stands for any.\n"
    stages = {
        "tf": note + print_tf(graph.outputs, [tensor.name or "" for tensor in graph.inputs]),
        "hlo": note + print_stablehlo(lowered.hlo, _input_values(graph)),
        "lhlo": "\n".join(_describe(kernel) for kernel in lowered.kernels.values()),
        "scalar": "\n".join(print_nest(kernel.nest, kernel.name, opcode) for kernel in scalar),
        "llvm": backend.emit(scalar),
    }
    if plan.target != HOST:
        stages["ptx"] = backend.ptx(stages["llvm"])  # type: ignore[attr-defined]
    return stages


def warm_up() -> None:
    """Load both toolchains and run them once, so that no request pays for it."""
    request = Request(Program.of("Exp"), dtype="float32", shape=(2,))
    for target in ("sm_80", HOST):
        build(plan(request, target))


def _lower(request: Request, target: str, limits: Limits) -> _Lowered:
    backend = backend_for(target)
    graph = build_graph(request, limits)
    hlo = legalise(graph.outputs)
    verify(hlo, "hlo")
    outputs = split(hlo, backend.splits_for)
    sketches = fuse([output for output in outputs if output.size])
    # The unranked kernel takes every input, used or not.
    fusions, scratch_bytes = bufferise(
        sketches, outputs, () if graph.ranked else _input_values(graph)
    )
    name = _name(graph)
    kernels: dict[str, Kernel] = {}
    launches = []
    for fusion in fusions:
        verify(fusion.nest.results, "lhlo")
        schedule, scalars, grid, block, task_cost = backend.schedule(fusion)
        scalars |= {f"count{i}": Scalar(UINT64, count) for i, count in enumerate(fusion.counts)}
        signature = tuple((argument, scalar.dtype) for argument, scalar in scalars.items())
        kernel = Kernel("", fusion.nest, schedule, signature, block)
        entry = f"{name}_{len(kernels)}" if len(fusions) > 1 else name
        kernel = kernels.setdefault(_describe(kernel), kernel._replace(name=entry))
        args: tuple[Buffer | Scalar, ...] = (*fusion.buffers, *scalars.values())
        launches.append(Launch(kernel.name, grid, (block, 1, 1), args, task_cost=task_cost))
    return _Lowered(graph, hlo, name, kernels, tuple(launches), scratch_bytes)


def _scalar_kernels(lowered: _Lowered) -> list[Kernel]:
    kernels = [kernel._replace(nest=scalarise(kernel.nest)) for kernel in lowered.kernels.values()]
    verify([value for kernel in kernels for value in kernel.nest.results], "scalar")
    return kernels


def _describe(kernel: Kernel) -> str:
    scalars = ", ".join(f"{name}: {dtype}" for name, dtype in kernel.scalars)
    return f"// {kernel.schedule}\n// scalars: {scalars}\n{print_nest(kernel.nest, kernel.name)}"


def _input_values(graph: Graph) -> list[Value]:
    return [
        node("input", tensor.dtype, (), position, graph.shape_of(tensor))
        for position, tensor in enumerate(graph.inputs)
    ]


def _name(graph: Graph) -> str:
    """Such as maximum_uint32. It is made of our own words only, never of the user's."""
    first = graph.outputs[0]
    operands = [x for x in first.args if x.op == "input" or x.op == "carry"]
    if len(graph.outputs) == 1 and first.op in OPS and len(operands) == len(first.args):
        return f"{first.op.lower()}_{first.args[-1].dtype}"
    return f"expr_{first.dtype}"


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
