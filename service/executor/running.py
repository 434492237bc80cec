"""Loading a plan onto a device and running it, whole or a part at a time."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from compiler.plan import Plan
from compiler.request import Reading
from kernel_cache.cache import KernelCache
from kernelmill.profiles import Profile, current_profile
from service.devices.base import Device, DeviceKind, Executable
from service.executor.checks import EVERY_OUTPUT, as_planned, check_runnable, kept_of
from service.executor.compilation import Compilation, Compiler
from service.executor.parts import run_in_parts
from service.executor.plans import PlanCache, Planned
from service.executor.profiling import Profiler
from service.executor.setups import operands_for
from service.executor.tensors import DeviceTensor
from service.executor.trimming import Trimming
from service.executor.weights import WeightCache
from service.numbers import number_as_array
from service.system.deadline import Deadline
from service.system.planning import planning


class Execution(NamedTuple):
    outputs: list[Any]  # Arrays, and tensors where they were kept.
    device: str
    kernel: str | None  # Only a GPU's code has an id by which it can be fetched.
    cached: bool
    timings_ms: dict[str, float]
    worker: str = "local"
    profile: Profile | None = None
    # This many requests ran together, and the timings are for them all.
    batch_size: int = 1


class PlanRunner:
    """Runs plans, and gets them the code and the weights that a device lacks. Thread-safe."""

    def __init__(
        self,
        plans: PlanCache,
        cache: KernelCache,
        compiler: Compiler,
        weights: Mapping[DeviceKind, WeightCache],
    ) -> None:
        self._plans, self._cache, self._compiler, self._weights = plans, cache, compiler, weights

    def execute(
        self,
        planned: Planned,
        inputs: Sequence[Any],
        device: Device,
        deadline: Deadline,
        keep: Collection[int],
        profile: bool = False,
    ) -> Execution:
        """Check the inputs against the plan, and then run it, compiling first if need be."""
        values, profiler = as_planned(planned.plan, inputs), Profiler() if profile else None
        deadline.check()
        run = self.execute_in_parts if planned.parts else self._execute_whole
        execution = run(planned, device, values, keep, deadline, profiler)
        if profiler is None:
            return execution
        kernels = profiler.profile(deadline)
        if (collecting := current_profile()) is not None:
            collecting.add(kernels)
        return execution._replace(profile=kernels)

    def _execute_whole(
        self,
        planned: Planned,
        device: Device,
        values: list[Any],
        keep: Collection[int],
        deadline: Deadline,
        profiler: Profiler | None,
    ) -> Execution:
        started, timings_ms = time.perf_counter(), {}
        executable, stages_ms = planned.executable, dict[str, float]()
        if executable is None:
            executable, stages_ms = self.load(planned, device, deadline)
            timings_ms["compile"] = (time.perf_counter() - started) * 1e3
        executable = profiler.timed(executable, planned.plan) if profiler else executable
        outputs = self.run(planned.plan, executable, device, values, keep, deadline)
        timings_ms["run"] = (time.perf_counter() - started) * 1e3 - sum(timings_ms.values())
        kernel = planned.plan.id if device.kind == "gpu" and planned.plan.steps else None
        return Execution(outputs, device.kind, kernel, not stages_ms, timings_ms)

    def load(
        self, planned: Planned, device: Device, deadline: Deadline
    ) -> tuple[Executable, dict[str, float]]:
        """The plan's executable, and the times of the compiler's stages if any had to run."""
        compilation = Compilation(planned.plan, self._cache, self._compiler, deadline)
        executable = device.load(planned.plan, compilation.fetch_code)
        if any(output.varying for output in planned.plan.outputs):
            executable = Trimming(executable, planned.plan, device)
        planned.executable = executable
        return executable, compilation.timings_ms

    def run(
        self,
        plan: Plan,
        executable: Executable,
        device: Device,
        values: list[Any],
        keep: Collection[int],
        deadline: Deadline,
    ) -> list[Any]:
        """The outputs for checked inputs. The list of `values` may be changed."""
        for position, value in enumerate(values):
            if type(value) is DeviceTensor:
                values[position] = operand_on(device, value, deadline)

        def load(setup: Plan) -> Executable:
            return self.load(Planned(setup), device, deadline)[0]

        values = operands_for(plan, values, self._weights[device.kind], load, deadline)
        return with_kept_tensors(executable.run(values, keep, deadline), keep, device)

    def execute_in_parts(
        self,
        first: Planned,
        device: Device,
        values: list[Any],
        keep: Collection[int],
        deadline: Deadline,
        profiler: Profiler | None = None,
    ) -> Execution:
        started, timings_ms, parts = time.perf_counter(), dict[str, float](), first.parts

        def parts_for(readings: tuple[Reading, ...]) -> list[Plan]:
            nonlocal parts
            request = first.plan.request._replace(readings=readings)
            inputs = dict(enumerate(values))
            with planning(deadline):
                parts = self._plans.planned(request, device.target, first.plan.limits, inputs).parts
            return list(parts)

        def run_part(plan: Plan, handed_on: list[Any]) -> list[Any]:
            if (executable := parts[plan].executable) is None:
                check_runnable(
                    plan, self._plans.max_output_bytes - sum(x.nbytes for x in handed_on)
                )
                began = time.perf_counter()
                executable, stages_ms = self.load(parts[plan], device, deadline)
                if stages_ms:
                    spent = (time.perf_counter() - began) * 1e3
                    timings_ms["compile"] = timings_ms.get("compile", 0) + spent
            for position, tensor in enumerate(plan.inputs):
                if tensor.used_as:  # A bare number must fit each type that this part uses it as.
                    number_as_array(values[position].item(), tensor, position)
            kept: Collection[int] = range(1, len(plan.outputs))
            if plan is list(parts)[-1] and not plan.is_probe:
                kept = kept_of(EVERY_OUTPUT in keep or list(keep), plan)
            executable = profiler.timed(executable, list(parts)[-1]) if profiler else executable
            return self.run(plan, executable, device, [*values, *handed_on], kept, deadline)

        outputs, first.readings = run_in_parts(first.readings, parts_for, run_part)
        is_cached = not timings_ms
        timings_ms["run"] = (time.perf_counter() - started) * 1e3 - sum(timings_ms.values())
        return Execution(outputs, device.kind, None, is_cached, timings_ms)


def operand_on(device: Device, value: Any, deadline: Deadline) -> Any:
    """A kept tensor becomes its buffer, or an array if it is on another device."""
    if type(value) is not DeviceTensor:
        return value
    return value.buffer if value.home is device else value.read(deadline)


def with_kept_tensors(outputs: list[Any], keep: Collection[int], device: Device) -> list[Any]:
    """The outputs, with a kept tensor in place of each buffer."""
    for position in keep:
        outputs[position] = DeviceTensor(device, outputs[position], device.generation)
    return outputs
