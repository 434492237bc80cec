"""Running the steps of a decoder, whose kept keys and values grow in place.

A model's first call shows which of its outputs append to an input. Later calls that keep those
take a plan that writes only the new elements.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from compiler.errors import ProgramError
from compiler.request import Limits, Program, Request, Shape
from kernel_cache.lru import Lru
from kernelmill.arrays import Array
from kernelmill.profiles import current_profile
from service.devices.base import Device, DeviceBuffer, DeviceKind
from service.executor.checks import output_bytes
from service.executor.growth import Appends, GrowingStep, LastStep, PreparedStep
from service.executor.plans import PlanCache, Planned
from service.executor.running import Execution, PlanRunner, operand_on, with_kept_tensors
from service.executor.setups import bound_operands
from service.executor.tensors import DeviceTensor
from service.executor.weights import WeightCache
from service.system.deadline import NO_DEADLINE, Deadline

_REMEMBERED_MODELS = 64


class DecodingRunner:
    """Runs the calls that can append in place, and declines all others. Thread-safe."""

    def __init__(
        self, plans: PlanCache, runner: PlanRunner, weights: Mapping[DeviceKind, WeightCache]
    ) -> None:
        self._plans, self._runner, self._weights = plans, runner, weights
        # For each model, the outputs that its plans have shown to grow from its inputs.
        self.appends = Lru[Program, Appends](_REMEMBERED_MODELS)

    def execute(
        self,
        appends: Appends,
        request: Request,
        inputs: Sequence[Any],
        device: Device,
        deadline: Deadline,
        keep: Collection[int],
        limits: Limits | None,
        profile: bool,
        evaluate: Callable[..., Any],
    ) -> Execution | None:
        """Run a step in place. `evaluate` is the executor's, and is for copying tensors.

        If this call makes no such appends, or is refused, the result is None. The caller then runs
        it in the ordinary way, which also reports any error.
        """

        def on_device(expr: str, x: DeviceBuffer, size: Array) -> DeviceBuffer:
            kept = DeviceTensor(device, x, device.generation)
            result: DeviceTensor = evaluate(expr, {"x": kept, "size": size}, device.kind, True)
            return result.backing

        step, by_position = GrowingStep(appends, inputs), dict(enumerate(inputs))
        room, length = 0, step.past_length + 1
        try:
            while room <= length:
                room = step.room_for(length)
                with_room = request._replace(room=room)
                planned = self._plans.runnable(with_room, device.target, limits, by_position)
                if (growth := planned.plan.growth) is None or growth.appends != appends.all:
                    return None
                length = growth.length
            if not step.claim(length):
                step.copy(length, room, on_device)
            last = LastStep.of(planned.plan, appends, inputs, keep, device)
            execution = self._runner.execute(
                planned, step.inputs(), device, deadline, last.plan_keep, profile
            )
        except ProgramError:
            return None
        step.finish(execution.outputs, last)
        return execution

    def continue_last_step(
        self,
        program: Program,
        inputs: list[Any],
        device: str,
        keep: Collection[int],
        precision: str,
    ) -> list[Any] | None:
        """A model's outputs, if its cache is what its last step gave and only sizes have changed.

        That needs no request, which takes most of a millisecond to make and check for a decoder.
        Anything else, a failure included, gives None and is left to `Executor.execute`.
        """
        appends = self.appends.get(program)
        if appends is None or len(inputs) < appends.least_inputs:
            return None
        if any(type(inputs[at]) is not DeviceTensor for at in appends.inputs):
            return None
        if current_profile() is not None:
            return None
        step = GrowingStep(appends, inputs)
        if (stage := step.past_stage) is None or (last := stage.made_by) is None:
            return None
        sizes = last.sizes_of(inputs) if last.is_like(program, precision, keep, device) else None
        ready = sizes and last.ahead.step(sizes, functools.partial(self._prepare, last, appends))
        if not (ready and step.claim(ready[0].growth.length)):
            return None
        plan, executable = ready
        device, values = last.device, step.inputs()
        for position in last.others:
            values[position] = operand_on(device, values[position], NO_DEADLINE)
        operands = bound_operands(plan, values, last.digests, self._weights[device.kind])
        if operands is None:
            return None
        try:
            outputs = with_kept_tensors(
                executable.run(operands, last.plan_keep, NO_DEADLINE), last.plan_keep, device
            )
        except ProgramError:
            return None
        step.finish(outputs, last)
        return outputs

    def _prepare(self, last: LastStep, appends: Appends, sizes: Shape) -> PreparedStep | None:
        """The step after `last` at these sizes, if it appends alike and has room to."""
        plan = last.plan_for(sizes)
        if not (plan and plan.growth and plan.growth.appends == appends.all):
            return None
        is_too_large = output_bytes(plan) > self._plans.max_output_bytes
        if plan.growth.length >= plan.request.room or is_too_large:
            return None
        return plan, self._runner.load(Planned(plan), last.device, NO_DEADLINE)[0]
