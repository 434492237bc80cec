"""The executor: an engine's calls on ops, expressions and requests, and its choice of device."""

import collections
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, quoted
from compiler.plan import Plan
from compiler.request import Limits, NumberKind, Operand, Program, Request, Shape, parse_precision
from kernel_cache.cache import KernelCache
from kernel_cache.folder_store import FolderStore
from kernelmill.arrays import as_array, as_attribute, as_operand
from kernelmill.profiles import collecting_in, current_profile
from kernelmill.tensors import Keep
from service.devices.base import Device
from service.devices.cpu import CpuDevice
from service.devices.cpu.native import keep_functions_in
from service.devices.cuda.device import CudaDevice, current_gpu
from service.devices.cuda.job import GpuBuffer
from service.errors import UnavailableError
from service.executor.borrowing import borrow
from service.executor.checks import check_count, kept_of
from service.executor.compilation import Compiler, InProcessCompiler
from service.executor.decoding import DecodingRunner
from service.executor.default_cache import default_cache
from service.executor.growth import Appends
from service.executor.packed_weights import PackedWeights
from service.executor.plans import NO_INPUTS, PlanCache, Planned
from service.executor.rerun import Rerun
from service.executor.running import Execution, PlanRunner
from service.executor.setups import binding_for
from service.executor.tensors import DeviceTensor, copy_of
from service.executor.weights import Weight, WeightCache
from service.numbers import dtype_name, kind_of, number_as_array
from service.system.deadline import NO_DEADLINE, Deadline
from service.system.planning import planning

DEFAULT_OUTPUT_BYTES = 4 * 2**30

# What a plan depends on in one operand: its name, and its dtype and shape or its kind of number.
_Signature = tuple[str | None, np.dtype[Any] | NumberKind, Shape]


class Executor:
    """The part of an engine that runs requests. Thread-safe."""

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
        self.max_output_bytes = max_output_bytes
        store = self.cache.private.store
        packed = PackedWeights(store) if isinstance(store, FolderStore) else None
        self.weights = {self.cpu.kind: WeightCache(self.cpu, max_kept_bytes, packed)}
        self.weights |= {gpu.kind: WeightCache(gpu, max_kept_bytes)} if gpu else {}
        self._plans = PlanCache(self.cache, limits, max_output_bytes)
        self._runner = PlanRunner(self._plans, self.cache, self.compiler, self.weights)
        self.decoding = DecodingRunner(self._plans, self._runner, self.weights)
        # This finds a call's plan with no request, for as long as the plan cache keeps it.
        self._by_signature = weakref.WeakValueDictionary[tuple[object, ...], Planned]()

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
                copy = chosen.copy(cast(GpuBuffer, tensor.buffer))
                return DeviceTensor(chosen, copy, chosen.generation)
            array = tensor
        dense = as_array(array)
        parse_dtype(dense.dtype.name)  # This refuses a dtype that no kernel takes.
        return self.adopt([copy_of(dense) if chosen is self.cpu else dense], device)[0]

    def borrowed(self, array: object) -> DeviceTensor | None:
        """Another library's array as an input of one call, or None unless it is on our GPU."""
        if type(array) is DeviceTensor or not isinstance(self.gpu, CudaDevice):
            return None
        return borrow(array, self.gpu, self._evaluate_unprofiled)

    def _evaluate_unprofiled(self, *arguments: Any) -> Any:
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

    def plan(self, request: Request, target: str, limits: Limits | None = None) -> Plan:
        """The kernel's id and launches, for "host" or a canonical GPU target. Compiles nothing."""
        return self._plans.planned(request, target, limits).plan

    def plan_execution(
        self, request: Request, target: str, inputs: Mapping[int, object] = NO_INPUTS
    ) -> Plan:
        """As `plan`, but refuses what could not be run within the limits.

        The plan's request gains the values of those `inputs`, by position, that decide it.
        """
        return self._plans.runnable(request, target, inputs=inputs).plan

    def cached_plan(self, request: Request, target: str) -> Plan | None:
        """What `plan` would give, if finding it is quick enough for an event loop."""
        planned = self._plans.cached(request, target) or self._plans.from_template(request, target)
        return planned.plan if planned else None

    def planned_already(
        self, request: Request, target: str, inputs: Mapping[int, object] = NO_INPUTS
    ) -> Plan | None:
        """What `plan_execution` has given for these very arguments, if it is still cached."""
        planned = self._plans.cached(request, target, inputs)
        return planned.plan if planned and planned.is_runnable else None

    def is_loaded(self, request: Request, device: str) -> bool:
        """Whether `execute` would go straight to the device."""
        planned = self._plans.cached(request, self.device(device).target)
        return planned is not None and planned.executable is not None

    def prepare(
        self,
        request: Request,
        device: str,
        deadline: Deadline = NO_DEADLINE,
        limits: Limits | None = None,
    ) -> dict[str, float]:
        """Plan, compile and load a request, and give the times of the compiler's stages."""
        chosen = self.device(device)
        with planning(deadline):
            planned = self._plans.runnable(request, chosen.target, limits)
        # The later parts of a program that is cut can be compiled only as it runs.
        return {} if planned.parts else self._runner.load(planned, chosen, deadline)[1]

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
        appends = (
            self.decoding.appends.get(request.program)
            if keep and request.program.is_model
            else None
        )
        if appends and appends.can_grow(request, inputs, keep, chosen):
            grown = self.decoding.execute(
                appends,
                request,
                inputs,
                chosen,
                deadline,
                keep,
                limits,
                profile,
                self._evaluate_unprofiled,
            )
            if grown is not None:
                return grown
        planned = self._plans.runnable(request, chosen.target, limits, dict(enumerate(inputs)))
        if keep and not appends and (growth := planned.plan.growth):
            self.decoding.appends.put(request.program, Appends(growth.appends))
            return self.execute(request, inputs, device, deadline, keep, limits, profile)
        return self._runner.execute(planned, inputs, chosen, deadline, keep, profile)

    def rerun(self, request: Request, inputs: Sequence[Any], device: str) -> Rerun | None:
        """A quicker way to repeat a call that has just run, unless its data decides its sizes."""
        chosen = self.device(device)
        planned = self._plans.cached(request, chosen.target, dict(enumerate(inputs)))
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

    def limits_for(self, request: Request) -> Limits:
        return self._plans.limits_for(request)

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
                nbytes = collections.Counter[str]()
                for tensor in kept:
                    nbytes[tensor.device] += tensor.nbytes
                kind = nbytes.most_common(1)[0][0]
        return self.device(kind)

    def _call(
        self,
        program: Program,
        names: Sequence[str | None],
        values: list[Any],
        device: str,
        keep: Keep,
        precision: str | None,
    ) -> Any:
        """`evaluate` or `run`. A warm call takes a few microseconds, so keep its path short."""
        signatures: list[_Signature] = []
        numbers, are_arrays = [], keep is False
        for position, value in enumerate(values):
            if type(value) is not np.ndarray:
                if type(value) is DeviceTensor or type(value) is Weight:
                    are_arrays = False
                elif self.gpu and (borrowed := self.borrowed(value)) is not None:
                    value = values[position] = borrowed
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
            values[position] = number_as_array(
                values[position], planned.plan.inputs[position], position
            )
        if current_profile() is not None:
            kept = kept_of(keep, planned.plan)
            outputs = self._runner.execute(planned, values, chosen, NO_DEADLINE, kept, True).outputs
        elif are_arrays and planned.executable:
            outputs = planned.executable.run(values, (), NO_DEADLINE)
        elif planned.parts:
            kept = kept_of(keep, planned.plan)
            outputs = self._runner.execute_in_parts(
                planned, chosen, values, kept, NO_DEADLINE
            ).outputs
        else:
            executable = planned.executable or self._runner.load(planned, chosen, NO_DEADLINE)[0]
            kept = kept_of(keep, planned.plan)
            outputs = self._runner.run(planned.plan, executable, chosen, values, kept, NO_DEADLINE)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _plan_call(
        self,
        program: Program,
        target: str,
        precision: str | None,
        signatures: list[_Signature],
        values: list[Any],
    ) -> Planned:
        operands = tuple(
            Operand(name, None, (), kind)
            if isinstance(kind, str)
            else Operand(name, dtype_name(kind), shape)
            for name, kind, shape in signatures
        )
        request = Request(program, operands, precision=parse_precision(precision))
        planned = self._plans.runnable(request, target, inputs=dict(enumerate(values)))
        check_count(planned.plan, signatures)
        return planned
