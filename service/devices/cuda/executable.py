"""A plan that is loaded on a GPU: the commands that one run of it takes."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from compiler.plan import Plan
from compiler.steps import launch_count
from kernel_cache.entry import Entry
from kernel_cache.lru import Lru
from kernelmill.wire import raw_bytes
from service.devices.base import KernelTimes, check_status
from service.devices.buffers import pool
from service.devices.cuda.job import GpuBuffer, GpuJob, Handle
from service.numbers import NUMPY_DTYPES
from service.system.deadline import Deadline

# From this size, a workspace's buffer serves smaller sizes too, and is given room to grow.
_ROOMY_BYTES = 64 * 1024

# A workspace has the buffers that a form keeps between runs, each with its handle and its size, by
# its position among the plan's inputs, outputs and scratch.
Workspace = dict[int, tuple[Handle, int]]


def workspace_bytes(workspace: Workspace) -> int:
    return sum(size + 512 for _, size in workspace.values())


class ExecutingDevice(Protocol):
    """What an executable needs of its device."""

    workspaces: Lru[int, Workspace]

    def turn(self, deadline: Deadline) -> AbstractContextManager[GpuJob]: ...

    def retrying_with_room(
        self, job: Callable[..., list[Any]], *arguments: object
    ) -> list[Any]: ...


class Module:
    """A cubin on the GPU. It keeps its code, to load it again if the GPU's process is replaced."""

    def __init__(self, code: Entry, entries: tuple[str, ...]) -> None:
        self._code = code
        self._entries = entries
        self._handle: Handle | None = None

    def loaded(self, job: GpuJob) -> int:
        if not (self._handle and job.has(self._handle)):
            self._handle = job.create("load", self._code, self._entries)
        return self._handle.number


class LoadedForm:
    """What the executables of one form share: its launches in the context, and a workspace."""

    def __init__(self, plan: Plan, modules: Sequence[Module], key: int) -> None:
        self.key = key
        self.has_several_launches = launch_count(plan.form.steps) not in (0, 1)
        self.handle: Handle | None = None
        self._modules = modules
        counts = len(plan.operands), len(plan.written), len(plan.scratch_bytes)
        by_kind = dict(zip(("input", "output", "scratch"), counts, strict=True))
        self._description = plan.form.steps, by_kind, plan.status

    def prepared(self, job: GpuJob) -> int:
        if not (self.handle and job.has(self.handle)):
            modules = [module.loaded(job) for module in self._modules]
            self.handle = job.create("prepare", modules, *self._description)
        return self.handle.number


class GpuExecutable:
    def __init__(
        self,
        device: ExecutingDevice,
        plan: Plan,
        form: LoadedForm,
        times: KernelTimes | None = None,
    ) -> None:
        self._device = device
        self._plan = plan
        self._form = form
        self._times = times

    def timed(self, times: KernelTimes) -> "GpuExecutable":
        return GpuExecutable(self._device, self._plan, self._form, times)

    def run(self, inputs: Sequence[Any], keep: Collection[int], deadline: Deadline) -> list[Any]:
        if not (self._plan.steps or keep):
            return pool.allocate_for(self._plan.written)
        return self._device.retrying_with_room(self._run, inputs, keep, deadline)

    def _run(self, inputs: Sequence[Any], keep: Collection[int], deadline: Deadline) -> list[Any]:
        plan, form, workspaces = self._plan, self._form, self._device.workspaces
        with self._device.turn(deadline) as job:
            # Each new address costs an update of a CUDA graph's nodes, so a program that has run
            # before keeps the buffers that nobody else sees.
            is_warm = job.has(form.handle) and form.has_several_launches
            before = workspaces.get(form.key) or {}
            workspace: Workspace = {}

            def workspace_buffer(position: int, size: int) -> int:
                handle, capacity = before.get(position, (None, 0))
                if not (
                    handle and job.has(handle) and capacity >= size >= min(capacity, _ROOMY_BYTES)
                ):
                    if handle:
                        handle.drop()
                        job.free_dropped()  # The new buffer is then likely to get its address.
                    capacity = size + size // 4 if handle and size >= _ROOMY_BYTES else size
                    handle = job.create("allocate", capacity, is_warm)
                workspace[position] = handle, capacity
                return handle.number

            def input_buffer(position: int, value: Any) -> int:
                if isinstance(value, GpuBuffer):
                    return job.number_of(value)
                number = workspace_buffer(position, plan.operands[position].nbytes)
                job.queue.upload(number, raw_bytes(value))
                return number

            # Most of a model's inputs are weights, so those are handled with no function call.
            generation = job.generation
            numbers = [
                x.handle.number
                if type(x) is GpuBuffer and x.handle.generation == generation
                else input_buffer(position, x)
                for position, x in enumerate(inputs)
            ]
            outputs: list[Any] = []
            for position, tensor in enumerate(plan.written):
                dtype, shape = NUMPY_DTYPES[tensor.dtype], tensor.shape or ()
                if position in keep:
                    outputs.append(job.new_tensor(dtype, shape))
                    numbers.append(outputs[-1].handle.number)
                else:
                    outputs.append(pool.allocate(shape, dtype))
                    numbers.append(workspace_buffer(len(numbers), tensor.nbytes))
            scratch = [
                workspace_buffer(*pair) for pair in enumerate(plan.scratch_bytes, len(numbers))
            ]

            status = np.zeros(1, np.int32)
            if plan.status is not None:
                job.queue.add("clear", scratch[plan.status], status.nbytes)
            launch = "launch", form.prepared(job), numbers + scratch, plan.numbers
            if self._times is None:
                job.queue.add(*launch)
            else:
                timer = job.create("new_timer", plan.entries)
                sums = np.zeros((len(plan.entries), 2))
                job.queue.add(*launch, timer.number)
                job.queue.download(timer.number, raw_bytes(sums), "read_timer")
                timer.drop()
            if plan.status is not None:
                job.queue.download(scratch[plan.status], raw_bytes(status))
            for position, output in enumerate(outputs):
                if position not in keep:
                    job.queue.download(numbers[len(inputs) + position], raw_bytes(output))
            if not is_warm or workspace_bytes(workspace) > workspaces.capacity:
                for handle, _ in workspace.values():
                    handle.drop()
            elif workspace != before:
                workspaces.put(form.key, workspace)
        check_status(plan, int(status[0]))
        if self._times is not None:
            for entry, (calls, ms) in zip(plan.entries, sums.tolist(), strict=True):
                self._times.add(entry, int(calls), ms)
        return outputs
