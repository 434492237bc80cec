"""The engine, which routes, workers, the command line and the benchmarks all go through."""

import collections
import functools
import io
import time
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np

from compiler import pipeline
from compiler.caching import HashedKey, cached_property
from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, ValuesNeeded, quoted
from compiler.plan import Plan
from compiler.request import (
    Limits,
    NumberKind,
    Operand,
    Program,
    Reading,
    Request,
    Shape,
    parse_precision,
)
from compiler.targets import parse_target
from compiler.templates.families import plan_if_traced
from kernel_cache.cache import KernelCache
from kernel_cache.folder_store import FolderStore
from kernel_cache.lru import Lru
from kernelmill import bodies
from kernelmill.arrays import Array, as_array, as_attribute, as_operand
from kernelmill.mill import Jitting
from kernelmill.model_files import DeclaredInputs, Examples, Weights, model_files
from kernelmill.models import Model
from kernelmill.profiles import Profile, collecting_in, current_profile
from kernelmill.tensors import Keep
from service.devices.base import Device, DeviceBuffer, Executable
from service.devices.cpu import CpuDevice
from service.devices.cpu.native import keep_functions_in
from service.devices.cuda.device import CudaDevice, current_gpu
from service.devices.cuda.job import GpuBuffer
from service.errors import UnavailableError
from service.executor.borrowing import borrow
from service.executor.checks import (
    ALL,
    as_planned,
    check_count,
    check_runnable,
    kept_of,
    output_bytes,
)
from service.executor.compilation import (
    Compilation,
    Compiled,
    Compiler,
    InProcessCompiler,
    cache_for,
)
from service.executor.deciding import Undecided, decided, is_quick_to_read
from service.executor.default_cache import default_cache
from service.executor.growth import Appends, GrowingStep, LastStep, Ready
from service.executor.packed_weights import PackedWeights
from service.executor.parts import run_in_parts
from service.executor.profiling import Profiler
from service.executor.rerun import Rerun
from service.executor.setups import binding_for, bound_operands, operands_for
from service.executor.tensors import DeviceTensor, Weight, WeightCache, copy_of
from service.executor.trimming import Trimming
from service.numbers import dtype_name, kind_of, stored
from service.system.deadline import NO_DEADLINE, Deadline
from service.system.planning import planning

if TYPE_CHECKING:
    from service.models.loaded import MemoryModels

DEFAULT_TARGET = "sm_80"
DEFAULT_OUTPUT_BYTES = 4 * 2**30

_PLAN_CACHE_BYTES = 64 * 2**20
_GROWING_MODELS = 64
_STEPS = 8
_NO_INPUTS: Mapping[int, object] = {}

# What a plan depends on in one operand: its name, and its dtype and shape or its kind of number.
_Signature = tuple[str | None, np.dtype[Any] | NumberKind, Shape]


class Execution(NamedTuple):
    outputs: list[Any]  # Arrays, and tensors where they were kept.
    device: str
    kernel: str | None  # The id, where it can be fetched: host code cannot.
    cached: bool
    timings_ms: dict[str, float]
    worker: str = "local"
    profile: Profile | None = None
    # How many requests ran together. The timings are those of them all.
    batch_size: int = 1


class _Planned:
    """A plan, with what its first run has established."""

    def __init__(self, plan: Plan, has_parts: bool = True) -> None:
        self.plan = plan
        self.is_runnable = False
        self.executable: Executable | None = None
        # If the program is cut: its parts, and for its first probe the readings of the last call.
        is_cut = has_parts and (plan.request.readings or plan.is_probe)
        self.parts = {x: _Planned(x, False) for x in (*plan.earlier, plan)} if is_cut else {}
        self.readings: tuple[Reading, ...] = ()


class Engine(Jitting):
    """A `kernelmill.Mill` in this process. Thread-safe.

    By default it compiles in this process, caches in the folder that a service does, and has no
    GPU. With `gpu="auto"` it opens one if there is one.
    """

    def __init__(
        self,
        *,
        gpu: Device | Literal["auto"] | None = None,
        cpu: Device | None = None,
        cache: KernelCache | None = None,
        compiler: Compiler | None = None,
        limits: Limits = Limits(),  # noqa: B008 (a tuple)
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
        max_kept_bytes: int | None = None,
    ) -> None:
        if isinstance(gpu, str):
            if gpu != "auto":
                raise ValueError(f'gpu must be "auto", a device or None, not {quoted(gpu)}')
            gpu = current_gpu()
        self.gpu = gpu
        self.cpu = cpu or CpuDevice()
        self.cache = cache or default_cache()
        keep_functions_in(self.cache.private)
        self.compiler = compiler or InProcessCompiler()
        self.limits = limits
        self._model_limits = limits.for_models()
        self.max_output_bytes = max_output_bytes
        store = self.cache.private.store
        packed = PackedWeights(store) if isinstance(store, FolderStore) else None
        self.weights = {self.cpu.kind: WeightCache(self.cpu, max_kept_bytes, packed)}
        self.weights |= {gpu.kind: WeightCache(gpu, max_kept_bytes)} if gpu else {}
        self._plans = Lru[HashedKey, _Planned | Undecided](_PLAN_CACHE_BYTES, _plan_bytes)
        # Each step of a decoder has a plan of its own, and they would push all others out of that
        # cache. A device prepares only a plan's form, so it is quick to make one again.
        self._steps = Lru[HashedKey, _Planned | Undecided](_STEPS)
        # For each model, the outputs that its plans have shown to grow from its inputs.
        self._appends = Lru[Program, Appends](_GROWING_MODELS)
        # A quicker way to the same plans, for as long as `_plans` keeps them.
        self._by_signature = weakref.WeakValueDictionary[tuple[object, ...], _Planned]()

    def evaluate(
        self,
        expr: str,
        inputs: Mapping[str, object],
        device: str = "auto",
        keep: Keep = False,
        *,
        precision: str | None = None,
    ) -> Any:
        """An expression's value on named inputs: an array or a kept tensor, or a tuple of them."""
        return self._call(
            Program(None, expr), list(inputs), list(inputs.values()), device, keep, precision
        )

    def run(
        self,
        op: str,
        /,
        *arrays: object,
        device: str = "auto",
        keep: Keep = False,
        precision: str | None = None,
        **attrs: object,
    ) -> Any:
        """One op's value on arrays, kept tensors and numbers, with its attributes as keywords."""
        program = Program.of(op, attrs={name: as_attribute(v) for name, v in attrs.items()})
        return self._call(program, [None] * len(arrays), list(arrays), device, keep, precision)

    def put(self, array: object, device: str = "auto") -> DeviceTensor:
        """A copy of an array that stays on the device."""
        chosen = self.device(device)
        if (tensor := self.borrowed(array)) is not None:
            if isinstance(chosen, CudaDevice):
                return DeviceTensor(
                    chosen, chosen.copy(cast(GpuBuffer, tensor.buffer)), chosen.generation
                )
            array = tensor
        dense = as_array(array)
        parse_dtype(dense.dtype.name)
        return self.adopt([copy_of(dense) if chosen is self.cpu else dense], device)[0]

    def borrowed(self, array: object) -> DeviceTensor | None:
        """Another library's array on this engine's GPU, as an input of one call. Otherwise None."""
        if type(array) is DeviceTensor or not isinstance(self.gpu, CudaDevice):
            return None
        return borrow(array, self.gpu, self._own)

    def _own(self, *arguments: Any) -> Any:
        """As `evaluate`, for an expression whose lines would mean nothing in a user's profile."""
        with collecting_in(None):
            return self.evaluate(*arguments)

    def adopt(
        self, arrays: Sequence[Any], device: str, deadline: Deadline = NO_DEADLINE
    ) -> list[DeviceTensor]:
        """As `put`, for dense arrays that nothing will change, and which so need no copy."""
        chosen = self.device(device)
        buffers = chosen.upload(arrays, deadline)
        return [DeviceTensor(chosen, buffer, chosen.generation) for buffer in buffers]

    def load(
        self,
        program: object,
        *,
        name: str | None = None,
        weights: Weights | None = None,
        inputs: DeclaredInputs | None = None,
        precision: str | None = None,
        warm: Examples | None = None,
        batching: bool | None = None,
    ) -> Model:
        """Read a model's files into this engine's memory, as the next version of `name`."""
        with model_files(program, name, weights, inputs, precision, warm, batching) as files:
            return self.loaded_models.load(files)

    def model(self, name: str) -> Model:
        """A model that this engine has loaded: its latest version, or "name:version"."""
        return self.loaded_models.model(name)

    @cached_property
    def loaded_models(self) -> "MemoryModels":
        from service.models.loaded import MemoryModels  # Slow to import, and often not needed.

        # Threads that race here must all get the same one.
        return cast(MemoryModels, vars(self).setdefault("loaded_models", MemoryModels(self)))

    def plan(self, request: Request, target: str, limits: Limits | None = None) -> Plan:
        """The kernel's id and launches, for "host" or a canonical GPU target. Compiles nothing."""
        return self._planned(request, target, limits).plan

    def plan_execution(
        self, request: Request, target: str, inputs: Mapping[int, object] = _NO_INPUTS
    ) -> Plan:
        """As `plan`, but refuses what could not be run within the limits.

        The plan's request gains the values of those `inputs`, by position, that decide it.
        """
        return self._runnable(request, target, inputs=inputs).plan

    def compile(self, request: Request, target: str | None = None) -> Compiled:
        """The GPU kernel for a request. The target may have any spelling, or be left out."""
        return self.compile_plan(self.plan(request, self._gpu_target(target)))

    def compile_plan(self, plan: Plan, deadline: Deadline = NO_DEADLINE) -> Compiled:
        plan.check_whole()
        return Compilation(plan, self.cache, self.compiler, deadline).whole()

    def explain(
        self, request: Request, target: str | None = None, deadline: Deadline = NO_DEADLINE
    ) -> dict[str, str]:
        """Each stage of the lowering, as text."""
        plan = self.plan(request, self._gpu_target(target))
        return self.compiler.call(pipeline.explain, plan, deadline)

    def export(self, program: bodies.Program, inputs: bodies.Inputs = (), **options: Any) -> bytes:
        """As `Client.export`: a C library's folder, as a zip."""
        from service.models.exporting import write_export

        body, file = bodies.export_body(program, inputs, **options), io.BytesIO()
        model = self.loaded_models.find(body["model"]) if "model" in body else None
        write_export(body, model, file, self.compiler, self.limits, NO_DEADLINE)
        return file.getvalue()

    def cached_plan(self, request: Request, target: str) -> Plan | None:
        """What `plan` would give, if finding it is quick enough for an event loop."""
        planned = self._cached(request, target) or self._from_template(request, target)
        return planned.plan if planned else None

    def planned_already(
        self, request: Request, target: str, inputs: Mapping[int, object] = _NO_INPUTS
    ) -> Plan | None:
        """What `plan_execution` has given for these very arguments, if it is still cached."""
        planned = self._cached(request, target, inputs)
        return planned.plan if planned and planned.is_runnable else None

    def is_loaded(self, request: Request, device: str) -> bool:
        """Whether `execute` would go straight to the device."""
        planned = self._cached(request, self.device(device).target)
        return planned is not None and planned.executable is not None

    def prepare(
        self,
        request: Request,
        device: str,
        deadline: Deadline = NO_DEADLINE,
        limits: Limits | None = None,
    ) -> dict[str, float]:
        """Do what a first `execute` would do before it runs. Gives the compiler's stages' times."""
        chosen = self.device(device)
        with planning(deadline):
            planned = self._runnable(request, chosen.target, limits)
        # The later parts of a program that is cut can be compiled only as it runs.
        return {} if planned.parts else self._load(planned, chosen, deadline)[1]

    def execute(
        self,
        request: Request,
        inputs: Sequence[Any],
        device: str = "auto",
        deadline: Deadline = NO_DEADLINE,
        keep: Collection[int] = (),
        limits: Limits | None = None,
        profile: bool = False,
    ) -> Execution:
        """Run a request on inputs of its dtypes and shapes, keeping the outputs at some positions.

        An input is a dense array in native byte order, a number, a kept tensor or a weight.
        """
        chosen = self._device_for(inputs, device)
        profile = profile or current_profile() is not None
        appends = self._appends.get(request.program) if keep and request.program.is_model else None
        if appends and appends.can_grow(request, inputs, keep, chosen):
            grown = self._execute_growing(
                appends, request, inputs, chosen, deadline, keep, limits, profile
            )
            if grown is not None:
                return grown
        planned = self._runnable(request, chosen.target, limits, dict(enumerate(inputs)))
        if keep and not appends and (growth := planned.plan.growth):
            self._appends.put(request.program, Appends(growth.appends))
            return self.execute(request, inputs, device, deadline, keep, limits, profile)
        return self._execute(planned, inputs, chosen, deadline, keep, profile)

    def rerun(self, request: Request, inputs: Sequence[Any], device: str) -> Rerun | None:
        """A quicker way to repeat a call that has just run, unless its data decides its sizes."""
        chosen = self.device(device)
        planned = self._cached(request, chosen.target, dict(enumerate(inputs)))
        if planned is None or planned.parts or planned.executable is None:
            return None
        cache = self.weights[chosen.kind]
        binding = binding_for(planned.plan, inputs, cache)
        operands = enumerate(planned.plan.request.operands)
        deciding = [
            (at, inputs[at].tobytes())
            for at, x in operands
            if x.values is not None and type(inputs[at]) is np.ndarray
        ]
        form, executable = planned.plan.form, planned.executable
        if not any(x.constant for x in request.operands):
            return Rerun(form, executable, cache, None, deciding)
        return binding and Rerun(form, executable, cache, binding.digests, deciding)

    def _execute_growing(
        self,
        appends: Appends,
        request: Request,
        inputs: Sequence[Any],
        chosen: Device,
        deadline: Deadline,
        keep: Collection[int],
        limits: Limits | None,
        profile: bool,
    ) -> Execution | None:
        """None if these sizes or this data make no such appends, or if anything is wrong."""

        def evaluate(expr: str, x: DeviceBuffer, size: Array) -> DeviceBuffer:
            kept = DeviceTensor(chosen, x, chosen.generation)
            result: DeviceTensor = self._own(expr, {"x": kept, "size": size}, chosen.kind, True)
            return result.held

        step, by_position = GrowingStep(appends, inputs), dict(enumerate(inputs))
        room, length = 0, step.past_length + 1
        try:
            while room <= length:
                room = step.room_for(length)
                roomy = request._replace(room=room)
                planned = self._runnable(roomy, chosen.target, limits, by_position)
                if (growth := planned.plan.growth) is None or growth.appends != appends.all:
                    return None
                length = growth.length
            if not step.claim(length):
                step.copy(length, room, evaluate)
            last = LastStep.of(planned.plan, appends, inputs, keep, chosen)
            execution = self._execute(
                planned, step.inputs(), chosen, deadline, last.own_keep, profile
            )
        except ProgramError:
            return None
        step.finish(execution.outputs, last)
        return execution

    def continued(
        self,
        program: Program,
        inputs: list[Any],
        device: str,
        keep: Collection[int],
        precision: str,
    ) -> list[Any] | None:
        """A model's outputs, if its cache is what its last step gave and only sizes have changed.

        That needs no request, which takes most of a millisecond to make and check for a decoder.
        Anything else, a failure included, gives None and is left to `execute`.
        """
        appends = self._appends.get(program)
        if appends is None or any(type(inputs[at]) is not DeviceTensor for at in appends.inputs):
            return None
        if current_profile() is not None:
            return None
        step = GrowingStep(appends, inputs)
        if (stage := step.past_stage) is None or (last := stage.made_by) is None:
            return None
        sizes = last.sizes_of(inputs) if last.is_like(program, precision, keep, device) else None
        ready = sizes and last.forecast.step(sizes, functools.partial(self._ready, last, appends))
        if not (ready and step.claim(ready[0].growth.length)):
            return None
        plan, executable = ready
        chosen, values = last.device, step.inputs()
        for position in last.others:
            values[position] = _operand_on(chosen, values[position], NO_DEADLINE)
        operands = bound_operands(plan, values, last.digests, self.weights[chosen.kind])
        if operands is None:
            return None
        try:
            outputs = _kept(
                executable.run(operands, last.own_keep, NO_DEADLINE), last.own_keep, chosen
            )
        except ProgramError:
            return None
        step.finish(outputs, last)
        return outputs

    def _ready(self, last: LastStep, appends: Appends, sizes: Shape) -> Ready | None:
        plan = last.plan_for(sizes)
        if not (plan and plan.growth and plan.growth.appends == appends.all):
            return None
        if plan.growth.length >= plan.request.room or output_bytes(plan) > self.max_output_bytes:
            return None
        return plan, self._load(_Planned(plan), last.device, NO_DEADLINE)[0]

    def _execute(
        self,
        planned: _Planned,
        inputs: Sequence[Any],
        chosen: Device,
        deadline: Deadline,
        keep: Collection[int],
        profile: bool = False,
    ) -> Execution:
        values, profiler = as_planned(planned.plan, inputs), Profiler() if profile else None
        deadline.check()
        run = self._execute_in_parts if planned.parts else self._execute_whole
        execution = run(planned, chosen, values, keep, deadline, profiler)
        if profiler is None:
            return execution
        kernels = profiler.profile(deadline)
        if (collecting := current_profile()) is not None:
            collecting.add(kernels)
        return execution._replace(profile=kernels)

    def _execute_whole(
        self,
        planned: _Planned,
        chosen: Device,
        values: list[Any],
        keep: Collection[int],
        deadline: Deadline,
        profiler: Profiler | None,
    ) -> Execution:
        started, timings_ms = time.perf_counter(), {}
        executable, stages_ms = planned.executable, dict[str, float]()
        if executable is None:
            executable, stages_ms = self._load(planned, chosen, deadline)
            timings_ms["compile"] = (time.perf_counter() - started) * 1e3
        executable = profiler.timed(executable, planned.plan) if profiler else executable
        outputs = self._run(planned.plan, executable, chosen, values, keep, deadline)
        timings_ms["run"] = (time.perf_counter() - started) * 1e3 - sum(timings_ms.values())
        kernel = planned.plan.id if chosen is self.gpu and planned.plan.steps else None
        return Execution(outputs, chosen.kind, kernel, not stages_ms, timings_ms)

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

    def _device_for(self, inputs: Iterable[object], kind: str) -> Device:
        """For "auto", the device that has most of the kept inputs' bytes."""
        if kind == "auto" and self.gpu:
            kept = [x for x in inputs if type(x) is DeviceTensor]
            if any(x.device == "cpu" for x in kept):
                held = collections.Counter[str]()
                for tensor in kept:
                    held[tensor.device] += tensor.nbytes
                kind = held.most_common(1)[0][0]
        return self.device(kind)

    def _gpu_target(self, spelling: str | None) -> str:
        if spelling is not None:
            return parse_target(spelling)
        return self.gpu.target if self.gpu else DEFAULT_TARGET

    def limits_for(self, request: Request) -> Limits:
        return self._model_limits if request.program.is_model else self.limits

    def _cached(
        self, request: Request, target: str, inputs: Mapping[int, object] = _NO_INPUTS
    ) -> _Planned | None:
        """It only looks up, so an event loop may call it."""
        limits = self.limits_for(request)
        while isinstance(planned := self._plans.get(HashedKey(request, target, limits)), Undecided):
            if not is_quick_to_read(inputs.get(planned.position)):
                return None
            request = decided(planned, inputs)
        return planned

    def _from_template(self, request: Request, target: str) -> _Planned | None:
        """A single op's template is evaluated in less time than it takes to wake a thread."""
        limits = self.limits_for(request)
        if request.program.op is None or not (plan := plan_if_traced(request, target, limits)):
            return None
        self._plans.put(HashedKey(request, target, limits), planned := _Planned(plan))
        return planned

    def _planned(
        self,
        request: Request,
        target: str,
        limits: Limits | None = None,
        inputs: Mapping[int, object] = _NO_INPUTS,
    ) -> _Planned:
        plans = self._steps if request.room else self._plans
        while True:
            parts = request, target, limits or self.limits_for(request)
            if (planned := plans.get(key := HashedKey(*parts))) is None:
                try:
                    shelf = cache_for(target, self.cache)
                    planned = _Planned(pipeline.plan(*parts, shelf if shelf.store else None))
                except ValuesNeeded as needed:
                    planned = Undecided.of(request, needed)
                planned = plans.put(key, planned)
            if isinstance(planned, _Planned):
                return planned
            request = decided(planned, inputs)

    def _runnable(
        self,
        request: Request,
        target: str,
        limits: Limits | None = None,
        inputs: Mapping[int, object] = _NO_INPUTS,
    ) -> _Planned:
        planned = self._planned(request, target, limits, inputs)
        if not planned.is_runnable:
            check_runnable(planned.plan, self.max_output_bytes)
            planned.is_runnable = True
        return planned

    def _load(
        self, planned: _Planned, device: Device, deadline: Deadline
    ) -> tuple[Executable, dict[str, float]]:
        compilation = Compilation(planned.plan, self.cache, self.compiler, deadline)
        executable = device.load(planned.plan, compilation.fetch_code)
        if any(output.varying for output in planned.plan.outputs):
            executable = Trimming(executable, planned.plan, device)
        planned.executable = executable
        return executable, compilation.timings_ms

    def _run(
        self,
        plan: Plan,
        executable: Executable,
        device: Device,
        values: list[Any],
        keep: Collection[int],
        deadline: Deadline,
    ) -> list[Any]:
        """Puts buffers in place of the kept tensors and weights among `values`."""
        for position, value in enumerate(values):
            if type(value) is DeviceTensor:
                values[position] = _operand_on(device, value, deadline)

        def load(setup: Plan) -> Executable:
            return self._load(_Planned(setup), device, deadline)[0]

        values = operands_for(plan, values, self.weights[device.kind], load, deadline)
        return _kept(executable.run(values, keep, deadline), keep, device)

    def _execute_in_parts(
        self,
        first: _Planned,
        device: Device,
        values: list[Any],
        keep: Collection[int],
        deadline: Deadline,
        profiler: Profiler | None = None,
    ) -> Execution:
        started, timings_ms, parts = time.perf_counter(), dict[str, float](), first.parts

        def parts_for(readings: tuple[Reading, ...]) -> list[Plan]:
            nonlocal parts
            request, inputs = (
                first.plan.request._replace(readings=readings),
                dict(enumerate(values)),
            )
            with planning(deadline):
                parts = self._planned(request, device.target, first.plan.limits, inputs).parts
            return list(parts)

        def run(plan: Plan, handed_on: list[Any]) -> list[Any]:
            if (executable := parts[plan].executable) is None:
                check_runnable(plan, self.max_output_bytes - sum(x.nbytes for x in handed_on))
                began = time.perf_counter()
                executable, stages_ms = self._load(parts[plan], device, deadline)
                if stages_ms:
                    spent = (time.perf_counter() - began) * 1e3
                    timings_ms["compile"] = timings_ms.get("compile", 0) + spent
            for position, tensor in enumerate(plan.inputs):
                if tensor.used_as:  # A bare number must fit each type that this part uses it as.
                    stored(values[position].item(), tensor, position)
            kept: Collection[int] = range(1, len(plan.outputs))
            if plan is list(parts)[-1] and not plan.is_probe:
                kept = kept_of(ALL in keep or list(keep), plan)
            executable = profiler.timed(executable, list(parts)[-1]) if profiler else executable
            return self._run(plan, executable, device, [*values, *handed_on], kept, deadline)

        outputs, first.readings = run_in_parts(first.readings, parts_for, run)
        is_cached = not timings_ms
        timings_ms["run"] = (time.perf_counter() - started) * 1e3 - sum(timings_ms.values())
        return Execution(outputs, device.kind, None, is_cached, timings_ms)

    def _call(
        self,
        program: Program,
        names: Sequence[str | None],
        values: list[Any],
        device: str,
        keep: Keep,
        precision: str | None,
    ) -> Any:
        """The warm path is a few microseconds: one look-up, then the device."""
        signatures: list[_Signature] = []
        numbers, are_arrays = [], keep is False
        for position, value in enumerate(values):
            if type(value) is not np.ndarray:
                if type(value) is DeviceTensor or type(value) is Weight:
                    are_arrays = False
                elif self.gpu and (lent := self.borrowed(value)) is not None:
                    value = values[position] = lent
                    are_arrays = False
                elif isinstance(value := as_operand(value), np.ndarray):
                    values[position] = value
                else:
                    numbers.append(position)
                    signatures.append((names[position], kind_of(value), ()))
                    continue
            elif not (value.flags.c_contiguous and value.dtype.isnative):
                value = values[position] = as_operand(value)
            signatures.append((names[position], value.dtype, value.shape))
        chosen = self.device(device) if are_arrays else self._device_for(values, device)
        key = program, chosen.target, precision, *signatures
        if (planned := self._by_signature.get(key)) is None:
            planned = self._plan_call(program, chosen.target, precision, signatures, values)
            if all(operand.values is None for operand in planned.plan.request.operands):
                self._by_signature[key] = planned
        for position in numbers:
            values[position] = stored(values[position], planned.plan.inputs[position], position)
        if current_profile() is not None:
            kept = kept_of(keep, planned.plan)
            outputs = self._execute(planned, values, chosen, NO_DEADLINE, kept, True).outputs
        elif are_arrays and planned.executable:
            outputs = planned.executable.run(values, (), NO_DEADLINE)
        elif planned.parts:
            kept = kept_of(keep, planned.plan)
            outputs = self._execute_in_parts(planned, chosen, values, kept, NO_DEADLINE).outputs
        else:
            executable = planned.executable or self._load(planned, chosen, NO_DEADLINE)[0]
            kept = kept_of(keep, planned.plan)
            outputs = self._run(planned.plan, executable, chosen, values, kept, NO_DEADLINE)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _plan_call(
        self,
        program: Program,
        target: str,
        precision: str | None,
        signatures: list[_Signature],
        values: list[Any],
    ) -> _Planned:
        operands = tuple(
            Operand(name, None, (), kind)
            if isinstance(kind, str)
            else Operand(name, dtype_name(kind), shape)
            for name, kind, shape in signatures
        )
        request = Request(program, operands, precision=parse_precision(precision))
        planned = self._runnable(request, target, inputs=dict(enumerate(values)))
        check_count(planned.plan, signatures)
        return planned


def _operand_on(device: Device, value: Any, deadline: Deadline) -> Any:
    if type(value) is not DeviceTensor:
        return value
    return value.buffer if value.home is device else value.read(deadline)


def _kept(outputs: list[Any], keep: Collection[int], device: Device) -> list[Any]:
    for position in keep:
        outputs[position] = DeviceTensor(device, outputs[position], device.generation)
    return outputs


def _plan_bytes(planned: _Planned | Undecided) -> int:
    """About what a plan takes in memory, with its request and its executable."""
    if isinstance(planned, Undecided):
        request = planned.request
        return 1024 + 512 * len(request.operands) + 4 * len(request.program.expr or "")
    return sum(map(_part_bytes, (*planned.plan.earlier, planned.plan)))


def _part_bytes(plan: Plan) -> int:
    launches = 512 * len(plan.form.launches) + 128 * plan.form.argument_count
    tensors = 384 * (len(plan.inputs) + len(plan.outputs))
    kernels = sum(len(kernel.definition) for kernel in plan.kernels)
    return 4096 + launches + tensors + kernels + 4 * plan.request.program.text_length
