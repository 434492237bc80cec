"""Outputs with a size that data decides. Kernels write them at their bounds, with their lengths."""

from collections.abc import Collection, Sequence
from typing import Any

from compiler.plan import Plan
from service.devices.base import Device, Executable, KernelTimes
from service.system.deadline import Deadline


class Trimming:
    """An executable whose outputs have their true shapes, and hold no memory beyond those."""

    def __init__(self, executable: Executable, plan: Plan, device: Device) -> None:
        self._executable, self._plan, self._device = executable, plan, device
        self._varying = {at: x.varying for at, x in enumerate(plan.outputs) if x.varying}

    def run(self, inputs: Sequence[Any], keep: Collection[int], deadline: Deadline) -> list[Any]:
        # Varying outputs stay on the device until their lengths, the last output, are known.
        outputs = self._executable.run(inputs, {*keep, *self._varying}, deadline)
        lengths = iter(outputs.pop().tolist())
        for position, axes in self._varying.items():
            shape = list(outputs[position].shape)
            for axis in axes:
                shape[axis] = min(shape[axis], max(next(lengths), 0))
            outputs[position] = self._device.trimmed(
                outputs[position], tuple(shape), position in keep, deadline
            )
        return outputs

    def timed(self, times: KernelTimes) -> "Trimming":
        return Trimming(self._executable.timed(times), self._plan, self._device)
