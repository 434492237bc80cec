"""The way into the compiler: `plan` a request, then `build` its kernels, or `explain` it.

Planning is quick and yields each kernel's id, so a cache hit expands no math and never reaches
LLVM.
"""

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from compiler.backends import backend_for
from compiler.codegen.instructions import opcode
from compiler.codegen.kernel import Definition
from compiler.codegen.stopwatch import Stopwatch
from compiler.dtypes import DType
from compiler.errors import Place
from compiler.float_mode import in_default_float_mode
from compiler.frontend.graph import build_graph
from compiler.frontend.operands import bind
from compiler.ir.kinds import Stage
from compiler.ir.printing.stablehlo import print_stablehlo
from compiler.ir.printing.stages import print_nest, print_tf
from compiler.ir.provenance import Provenance
from compiler.ir.serial import SerialNest
from compiler.ir.verify import verify
from compiler.passes.legalise import legalise
from compiler.passes.scalar.scalarise import scalarise, scalarise_serial
from compiler.plan import Code, Kernel, Plan, PtxModule
from compiler.planning.planner import input_values
from compiler.planning.scheduler import describe
from compiler.request import HOST, Limits, Program, Request
from compiler.steps import Launch, print_steps
from compiler.targets import parse_target
from compiler.templates.families import plan_by_template, planned_again, with_definitions
from compiler.templates.shelves import Shelf

if TYPE_CHECKING:
    from compiler.backends.nvptx.backend import PtxBackend

_DEFAULT_LIMITS = Limits()


@in_default_float_mode
def input_dtypes(request: Request, limits: Limits = _DEFAULT_LIMITS) -> tuple[DType | None, ...]:
    """Each operand's dtype, which needs no shapes; None for a bare number."""
    return tuple(x.dtype for x in bind(request, limits))


@in_default_float_mode
def plan(
    request: Request, target: str, limits: Limits = _DEFAULT_LIMITS, shelf: Shelf | None = None
) -> Plan:
    """The request's plan for a target. A `shelf` shares templates with other processes."""
    return plan_by_template(
        request, target if target == HOST else parse_target(target), limits, shelf
    )


@in_default_float_mode
def buildable(plan: Plan) -> tuple[Kernel, ...]:
    """The plan's kernels with their definitions. A plan from a cache is planned again for this."""
    return with_definitions(plan)


@in_default_float_mode
def sources(plan: Plan) -> dict[str, tuple[Place, ...]]:
    """The places behind each entry point of a plan and its parts. It plans the program again."""
    if op := plan.request.program.op:
        return {x: (Place(node=op),) for part in (*plan.earlier, plan) for x in part.entries}
    assert plan.origin, "it is a plan that `plan` has given"
    provenance = Provenance()
    with provenance.recording():
        planned_again(plan, plan.origin)
    return provenance.sources()


@in_default_float_mode
def build(kernel: Kernel) -> Code:
    """An object file, or a cubin and its PTX. A fault in LLVM aborts, so servers use a child."""
    stopwatch = Stopwatch()
    return backend_for(kernel.target).assemble(_lowered(kernel, stopwatch), stopwatch)


@in_default_float_mode
def build_ptx(kernel: Kernel) -> Code:
    """As `build`, but with no cubin: for a GPU kernel that `assemble` will put with others."""
    stopwatch = Stopwatch()
    ptx = _gpu_backend(kernel.target).ptx(_lowered(kernel, stopwatch))
    stopwatch.lap("llvm")
    return Code(b"", ptx, stopwatch.laps_ms)


@in_default_float_mode
def assemble(module: PtxModule) -> Code:
    """One cubin of all the module's kernels, and their PTX as one text."""
    return _gpu_backend(module.target).assemble_ptx(module.texts, Stopwatch())


def build_module(kernels: Sequence[Kernel], target: str) -> Code:
    """One module of these GPU kernels, with no cache."""
    texts = [build_ptx(kernel).ptx or "" for kernel in kernels]
    return _gpu_backend(target).assemble_ptx(texts, Stopwatch())


@in_default_float_mode
def explain(plan: Plan) -> dict[str, str]:
    """Each stage as text. The host has no `ptx`."""
    backend, graph = backend_for(plan.target), build_graph(plan.request, plan.limits)
    definitions = list(map(definition_of, with_definitions(plan)))
    scalar = list(map(_scalarised, definitions))
    note = "" if graph.ranked else "// Unranked: the size shown stands for any.\n"
    if plan.is_probe:
        note = "// Only the first part: the rest is planned once this has given its numbers.\n"
    has_flow = not all(isinstance(step, Launch) for step in plan.steps or ())
    flow = [print_steps(plan.steps or ())] if has_flow else []
    stages = {
        "tf": note + print_tf(graph.outputs, [tensor.name or "" for tensor in graph.inputs]),
        "hlo": note + print_stablehlo(legalise(graph.outputs), input_values(graph)),
        "lhlo": "\n".join([*flow, *map(describe, definitions)]),
        "scalar": "\n".join(
            print_nest(x.nest, one.name, opcode) for one in scalar for x in one.members
        ),
        "llvm": backend.emit(scalar),
    }
    if plan.target != HOST:
        stages["ptx"] = _gpu_backend(plan.target).ptx(stages["llvm"])
    return stages


def warm_up() -> None:
    """Load both toolchains and run them once, so that no request pays for it."""
    request = Request(Program.of("Exp"), dtype="float32", shape=(2,))
    for target in ("sm_80", HOST):
        build(plan(request, target).kernels[0])


def scalarised(kernel: Kernel) -> Definition:
    """A kernel's definition at the `scalar` stage."""
    return _scalarised(definition_of(kernel))


def definition_of(kernel: Kernel) -> Definition:
    """The `lhlo` and the schedule of a kernel that `buildable` has given."""
    assert isinstance(kernel.definition, bytes), "it is one of those that `buildable` gives"
    definition: Definition = pickle.loads(kernel.definition)
    return definition


def _gpu_backend(target: str) -> "PtxBackend":
    return cast("PtxBackend", backend_for(target))


def _lowered(kernel: Kernel, stopwatch: Stopwatch) -> str:
    module = backend_for(kernel.target).emit([scalarised(kernel)])
    stopwatch.lap("lower")
    return module


def _scalarised(definition: Definition) -> Definition:
    nest = definition.nest
    nest = scalarise_serial(nest) if isinstance(nest, SerialNest) else scalarise(nest)
    verify(nest.results, Stage.SCALAR)
    return definition._replace(nest=nest, siblings=tuple(map(_scalarised, definition.siblings)))
