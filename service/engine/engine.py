"""The engine, which routes, workers, the command line and the benchmarks all go through."""

import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from compiler import pipeline
from compiler.errors import LimitError, ProgramError, quoted
from compiler.plan import ALIGNMENT, Plan
from compiler.request import HOST, Limits, NumberKind, Operand, Program, Request, Shape
from compiler.targets import parse_target
from kernel_cache.cache import KernelCache
from kernel_cache.entry import Entry
from kernel_cache.lru import Lru
from kernelmill.arrays import Array, Number, as_attribute, as_operand
from service.devices.base import Device
from service.devices.buffers import NUMPY_DTYPES
from service.devices.cpu import CpuDevice
from service.engine.numbers import kind_of, stored
from service.errors import UnavailableError
from service.system.deadline import Deadline

DEFAULT_TARGET = "sm_80"
DEFAULT_OUTPUT_BYTES = 4 * 2**30

Result = TypeVar("Result")

_PLAN_CACHE_BYTES = 32 * 2**20
_NO_DEADLINE = Deadline()

# What a plan depends on in one operand: its name, and its dtype and shape or its kind of number.
_Signature = tuple[str | None, np.dtype[Any] | NumberKind, Shape]


class Compiler(Protocol):
    """Where code is generated: in this process, or in a pool of others."""

    def call(self, step: Callable[[Plan], Result], plan: Plan, deadline: Deadline) -> Result:
        """The result of `pipeline.build` or `pipeline.explain`."""


class InProcessCompiler:
    def call(self, step: Callable[[Plan], Result], plan: Plan, deadline: Deadline) -> Result:
        deadline.check()
        return step(plan)


class Compiled(NamedTuple):
    plan: Plan
    entry: Entry
    cached: bool
    timings_ms: dict[str, float]


class Execution(NamedTuple):
    outputs: list[Array]
    device: str
    kernel: str | None  # The id, where it can be fetched: host code cannot.
    cached: bool
    timings_ms: dict[str, float]
    worker: str = "local"


class Engine:
    """Thread-safe. By default it compiles in this process, caches in memory and has no GPU."""

    def __init__(
        self,
        *,
        gpu: Device | None = None,
        cpu: Device | None = None,
        cache: KernelCache | None = None,
        compiler: Compiler | None = None,
        limits: Limits = Limits(),  # noqa: B008 (a tuple)
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> None:
        self.gpu = gpu
        self.cpu = cpu or CpuDevice()
        self.cache = cache or KernelCache()
        self.compiler = compiler or InProcessCompiler()
        self.limits = limits
        self.max_output_bytes = max_output_bytes
        self._plans = Lru[tuple[Request, str, Limits], Plan](_PLAN_CACHE_BYTES, _plan_bytes)
        # A quicker way to the same plans, for as long as `_plans` keeps them.
        self._by_signature = weakref.WeakValueDictionary[tuple[object, ...], Plan]()

    def evaluate(self, expr: str, inputs: Mapping[str, object], device: str = "auto") -> Any:
        """An expression's value on named arrays and numbers: an array, or a tuple of them."""
        return self._call(Program(None, expr), list(inputs), list(inputs.values()), device)

    def run(self, op: str, /, *arrays: object, device: str = "auto", **attrs: object) -> Any:
        """One op's value on arrays and numbers, with its attributes as keywords."""
        program = Program.of(op, attrs={name: as_attribute(v) for name, v in attrs.items()})
        return self._call(program, [None] * len(arrays), list(arrays), device)

    def plan(self, request: Request, target: str) -> Plan:
        """The kernel's id and launches, for "host" or a canonical GPU target. Compiles nothing."""
        key = request, target, self.limits
        return self._plans.get(key) or self._plans.put(key, pipeline.plan(*key))

    def plan_execution(self, request: Request, target: str) -> Plan:
        """As `plan`, but refuses what could not be run within the limits."""
        plan = self.plan(request, target)
        if plan.launches is None:
            raise ProgramError("give each input a shape, or its data")
        needed = output_bytes(plan)
        if needed > self.max_output_bytes:
            raise LimitError(
                f"the outputs and scratch space would take {needed:,} bytes, and the limit is "
                f"{self.max_output_bytes:,}; check the shapes for a broadcast you did not intend"
            )
        for tensor in (*plan.inputs, *plan.outputs):
            # NumPy refuses such a shape even when another size is 0.
            if math.prod(filter(None, tensor.shape or ())) * tensor.dtype.itemsize >= 2**63:
                raise LimitError(f"the shape {list(tensor.shape or ())} is too large to address")
        return plan

    def compile(self, request: Request, target: str | None = None) -> Compiled:
        """The GPU kernel for a request. The target may have any spelling, or be left out."""
        return self.compile_plan(self.plan(request, self._gpu_target(target)))

    def explain(
        self, request: Request, target: str | None = None, deadline: Deadline = _NO_DEADLINE
    ) -> dict[str, str]:
        """Each stage of the lowering, as text."""
        plan = self.plan(request, self._gpu_target(target))
        return self.compiler.call(pipeline.explain, plan, deadline)

    def compile_plan(self, plan: Plan, deadline: Deadline = _NO_DEADLINE) -> Compiled:
        timings_ms: dict[str, float] = {}

        def build() -> Entry:
            code = self.compiler.call(pipeline.build, plan, deadline)
            timings_ms.update(code.timings_ms)
            return Entry(plan.id, code.binary, code.ptx or "", _metadata(plan))

        # Host code runs inside this process, so it is never taken from outside it.
        entry, cached = self.cache.get_or_build(plan.id, build, share=plan.target != HOST)
        return Compiled(plan, entry, cached, timings_ms)

    def execute(
        self,
        request: Request,
        inputs: Sequence[Array | Number],
        device: str = "auto",
        deadline: Deadline = _NO_DEADLINE,
    ) -> Execution:
        """Run a request on dense, native-order arrays of its dtypes and shapes, or numbers."""
        chosen = self.device(device)
        plan = self.plan_execution(request, chosen.target)
        compiled: list[Compiled] = []
        compile_ms = 0.0

        def fetch_binary(plan: Plan) -> bytes:
            nonlocal compile_ms
            asked = time.perf_counter()
            compiled.append(self.compile_plan(plan, deadline))
            compile_ms += (time.perf_counter() - asked) * 1e3
            return compiled[-1].entry.binary

        deadline.check()
        started = time.perf_counter()
        outputs = chosen.run(plan, as_planned(plan, inputs), fetch_binary, deadline)
        timings_ms = {"run": (time.perf_counter() - started) * 1e3 - compile_ms}
        return Execution(
            outputs,
            device="gpu" if chosen is self.gpu else "cpu",
            kernel=plan.id if chosen is self.gpu and plan.launches else None,
            cached=all(one.cached for one in compiled),
            timings_ms={"compile": compile_ms, **timings_ms} if compiled else timings_ms,
        )

    def device(self, kind: str) -> Device:
        if kind == "auto":
            return self.gpu or self.cpu
        if kind == "cpu":
            return self.cpu
        if kind != "gpu":
            raise ProgramError(f'the device must be "auto", "cpu" or "gpu", not {quoted(kind)}')
        if self.gpu is None:
            raise UnavailableError('there is no GPU to run on; ask for the device "auto" or "cpu"')
        return self.gpu

    def _gpu_target(self, spelling: str | None) -> str:
        if spelling is not None:
            return parse_target(spelling)
        return self.gpu.target if self.gpu else DEFAULT_TARGET

    def _call(
        self, program: Program, names: Sequence[str | None], values: list[Any], device: str
    ) -> Any:
        """The warm path is a few microseconds: one look-up, then the device."""
        signatures: list[_Signature] = []
        has_numbers = False
        for position, value in enumerate(values):
            if not (
                type(value) is np.ndarray and value.flags.c_contiguous and value.dtype.isnative
            ):
                value = values[position] = as_operand(value)
            if type(value) is np.ndarray:
                signatures.append((names[position], value.dtype, value.shape))
            else:
                signatures.append((names[position], kind_of(value), ()))
                has_numbers = True
        chosen = self.device(device)
        key = program, chosen.target, *signatures
        if (plan := self._by_signature.get(key)) is None:
            plan = self._plan_signatures(program, chosen.target, *signatures)
            self._by_signature[key] = plan
        inputs = as_planned(plan, values) if has_numbers else values
        outputs = chosen.run(plan, inputs, self._fetch_binary, _NO_DEADLINE)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _plan_signatures(self, program: Program, target: str, *signatures: _Signature) -> Plan:
        operands = tuple(
            Operand(name, None, (), kind)
            if isinstance(kind, str)
            else Operand(name, kind.name, shape)
            for name, kind, shape in signatures
        )
        plan = self.plan_execution(Request(program, operands), target)
        _check_count(plan, signatures)
        return plan

    def _fetch_binary(self, plan: Plan) -> bytes:
        return self.compile_plan(plan).entry.binary


def output_bytes(plan: Plan) -> int:
    """What running a plan allocates: its outputs and its scratch space."""
    return sum(output.nbytes for output in plan.outputs) + sum(plan.scratch_bytes)


def as_planned(plan: Plan, inputs: Sequence[Array | Number]) -> list[Array]:
    """The inputs as the plan's buffers. Kernels trust their sizes, so each is checked."""
    _check_count(plan, inputs)
    arrays = []
    for position, (value, tensor) in enumerate(zip(inputs, plan.inputs, strict=True)):
        array = value if isinstance(value, np.ndarray) else stored(value, tensor, position)
        expected = NUMPY_DTYPES[tensor.dtype], tensor.shape
        if (array.dtype, array.shape) != expected or not array.flags.c_contiguous:
            raise ProgramError(
                f"input {quoted(tensor.name or position)} must be a dense {tensor.dtype} array of "
                f"shape {list(tensor.shape or ())}, not {array.dtype} {list(array.shape)}"
            )
        arrays.append(array)
    return arrays


def _check_count(plan: Plan, inputs: Sequence[object]) -> None:
    if len(inputs) != len(plan.inputs):
        raise ProgramError(f"the program takes {len(plan.inputs)} inputs, and got {len(inputs)}")


def _plan_bytes(plan: Plan) -> int:
    """About what a plan takes in memory, with its request and a device's preparation of it."""
    launches = sum(1024 + 256 * len(launch.args) for launch in plan.launches or ())
    tensors = 512 * (len(plan.inputs) + len(plan.outputs))
    return 4096 + launches + tensors + 4 * len(plan.request.program.expr or "")


def _metadata(plan: Plan) -> dict[str, Any]:
    """What holds for every request that shares the kernel: no shapes, names or launches."""
    return {"target": plan.target, "entries": list(plan.entries), "alignment": ALIGNMENT}
