"""Running host kernels in this process."""

import ctypes
import itertools
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.plan import Buffer, Launch, Plan
from compiler.request import HOST, Shape
from kernel_cache.lru import Lru
from service.devices.base import LOADED_MODULES, Array
from service.devices.buffers import NUMPY_DTYPES, pool
from service.devices.cpu.native import load_object
from service.devices.cpu.threads import team_of
from service.system.deadline import Deadline
from service.system.resources import usable_cores

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_BYTE = np.dtype(np.uint8)

# In estimated instructions: the least that pays for waking a thread, and what a thread runs
# between looks at the deadline, which is some tens of milliseconds.
_THREAD_WORK = 1 << 19
_SLICE_WORK = 1 << 27

# Where an array keeps its address: NumPy's ABI fixes this, and `ctypes.data` takes a microsecond.
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_int64.from_address


class _Call(NamedTuple):
    """A launch, made ready once for all the runs of its plan."""

    entry: str
    buffers: list[int]
    pack: Callable[..., bytes]
    scalars: list[int]
    threads: int
    slices: range

    @classmethod
    def of(cls, launch: Launch, plan: Plan, most_threads: int) -> "_Call":
        starts = {"input": 0, "output": len(plan.inputs)}
        starts["scratch"] = starts["output"] + len(plan.outputs)
        buffers = [starts[x.kind] + x.position for x in launch.args if isinstance(x, Buffer)]
        scalars = [x.value for x in launch.args if not isinstance(x, Buffer)]
        sizes = [*(x.nbytes for x in (*plan.inputs, *plan.outputs)), *plan.scratch_bytes]
        scalars += [sizes[index] for index in buffers]
        pack = struct.Struct(f"{len(buffers) + len(scalars)}q").pack
        tasks, cost = launch.grid[0], max(1, launch.task_cost)
        threads = max(1, min(most_threads, tasks, tasks * cost // _THREAD_WORK))
        slices = range(0, tasks, threads * max(1, _SLICE_WORK // cost))
        return cls(launch.entry, buffers, pack, scalars, threads, slices)


class _Prepared(NamedTuple):
    # The outputs, then the scratch space.
    allocations: list[tuple[Shape, np.dtype[Any]]]
    calls: list[_Call]

    @classmethod
    def of(cls, plan: Plan, most_threads: int) -> "_Prepared":
        return cls(
            [(x.shape or (), NUMPY_DTYPES[x.dtype]) for x in plan.outputs]
            + [((size,), _BYTE) for size in plan.scratch_bytes],
            [_Call.of(launch, plan, most_threads) for launch in plan.launches or ()],
        )


class _Module:
    def __init__(self, binary: bytes, entries: Sequence[str]) -> None:
        self.addresses = load_object(binary, entries)
        self.functions: dict[str, Any] = {name: _KERNEL(self.addresses[name]) for name in entries}


class CpuDevice:
    target = HOST

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self._modules = Lru[str, _Module](LOADED_MODULES)
        self._prepared: weakref.WeakKeyDictionary[Plan, _Prepared] = weakref.WeakKeyDictionary()

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Array],
        fetch_binary: Callable[[Plan], bytes],
        deadline: Deadline,
    ) -> list[Array]:
        prepared = self._prepared.get(plan)
        if prepared is None:
            prepared = self._prepared[plan] = _Prepared.of(plan, self.threads)
        written = list(itertools.starmap(pool.allocate, prepared.allocations))
        if prepared.calls:
            module = self._modules.get(plan.id) or self._modules.put(
                plan.id, _Module(fetch_binary(plan), plan.entries)
            )
            addresses = [_word_at(id(x) + _DATA_OFFSET).value for x in (*inputs, *written)]
            for call in prepared.calls:
                arguments = call.pack(*map(addresses.__getitem__, call.buffers), *call.scalars)
                self._launch(module, call, arguments, deadline)
        return written[: len(plan.outputs)]

    def _launch(self, module: _Module, call: _Call, arguments: bytes, deadline: Deadline) -> None:
        entry, _, _, _, threads, slices = call
        for first in slices:
            deadline.check()
            end = min(first + slices.step, slices.stop)
            shared = threads > 1 and team_of(self.threads).try_run(
                module.addresses[entry], arguments, first, end, threads
            )
            if not shared:
                module.functions[entry](arguments, first, end)
