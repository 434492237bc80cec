"""Running host kernels in this process."""

import collections
import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.plan import Buffer, Launch, Plan
from compiler.request import HOST
from service.buffers import NUMPY_DTYPES, pool
from service.devices.base import Array, Deadline
from service.devices.native import load_object
from service.devices.threads import team_of, usable_cores

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_BYTE = np.dtype(np.uint8)

# In estimated instructions: the least that pays for waking a thread, and what a thread runs
# between looks at the deadline, which is some tens of milliseconds.
_THREAD_WORK = 1 << 19
_SLICE_WORK = 1 << 29
_MOST_MODULES = 512


class _Call(NamedTuple):
    """A launch, made ready once for all the runs of its plan."""

    entry: str
    buffers: list[int]
    pack: Callable[..., bytes]
    scalars: list[int]
    tasks: int
    task_cost: int

    @classmethod
    def of(cls, launch: Launch, plan: Plan) -> "_Call":
        starts = {"input": 0, "output": len(plan.inputs)}
        starts["scratch"] = starts["output"] + len(plan.outputs)
        buffers = [starts[x.kind] + x.position for x in launch.args if isinstance(x, Buffer)]
        scalars = [x.value for x in launch.args if not isinstance(x, Buffer)]
        pack = struct.Struct(f"{len(launch.args)}q").pack
        return cls(launch.entry, buffers, pack, scalars, launch.grid[0], max(1, launch.task_cost))


class _Module:
    def __init__(self, binary: bytes, entries: Sequence[str]) -> None:
        self.addresses = load_object(binary, entries)
        self.functions: dict[str, Any] = {name: _KERNEL(self.addresses[name]) for name in entries}


class CpuDevice:
    target = HOST

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self._modules: collections.OrderedDict[str, _Module] = collections.OrderedDict()
        self._calls: weakref.WeakKeyDictionary[Plan, list[_Call]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Array],
        fetch_binary: Callable[[Plan], bytes],
        deadline: Deadline,
    ) -> list[Array]:
        outputs = [pool.allocate(x.shape or (), NUMPY_DTYPES[x.dtype]) for x in plan.outputs]
        if not plan.launches:
            return outputs
        module = self._module(plan, fetch_binary)
        calls = self._calls.get(plan)
        if calls is None:
            calls = self._calls[plan] = [_Call.of(launch, plan) for launch in plan.launches]
        scratch = [pool.allocate((size,), _BYTE) for size in plan.scratch_bytes]
        addresses = [array.ctypes.data for array in (*inputs, *outputs, *scratch)]
        for call in calls:
            arguments = call.pack(*[addresses[index] for index in call.buffers], *call.scalars)
            self._launch(module, call, arguments, deadline)
        return outputs

    def _module(self, plan: Plan, fetch_binary: Callable[[Plan], bytes]) -> _Module:
        with self._lock:
            if module := self._modules.get(plan.id):
                self._modules.move_to_end(plan.id)
                return module
        module = _Module(fetch_binary(plan), plan.entries)
        with self._lock:
            self._modules[plan.id] = module
            if len(self._modules) > _MOST_MODULES:
                self._modules.popitem(last=False)
        return module

    def _launch(self, module: _Module, call: _Call, arguments: bytes, deadline: Deadline) -> None:
        threads = min(self.threads, call.tasks, call.tasks * call.task_cost // _THREAD_WORK)
        step = max(1, threads) * max(1, _SLICE_WORK // call.task_cost)
        for first in range(0, call.tasks, step):
            deadline.check()
            end = min(first + step, call.tasks)
            shared = threads > 1 and team_of(self.threads).try_run(
                module.addresses[call.entry], arguments, first, end, threads
            )
            if not shared:
                module.functions[call.entry](arguments, first, end)
