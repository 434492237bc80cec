"""Running host kernels in this process."""

import itertools
import weakref
from collections.abc import Collection, Sequence

import numpy as np

from compiler.errors import CompilerError
from compiler.plan import Form, Plan
from compiler.request import HOST, Shape
from compiler.steps import work_bound
from kernel_cache.lru import Lru
from kernelmill.arrays import CPU, Array
from service.devices.base import (
    LOADED_MODULES,
    DeviceKind,
    FetchCode,
    KernelTimes,
    check_status,
    loaded_modules,
)
from service.devices.buffers import corner_of, pool
from service.devices.cpu.driver import BRIEF, driver
from service.devices.cpu.driver.replay import WRONG_SIZE
from service.devices.cpu.laps import Laps, lap_library
from service.devices.cpu.native import Library, load_object
from service.devices.cpu.table import Table, TableLayout
from service.devices.cpu.threads import team_of
from service.numbers import NUMPY_DTYPES
from service.system.deadline import Deadline
from service.system.resources import usable_cores, usable_memory

# Brief work keeps the interpreter's lock. It takes up to about 50 µs, which is less than letting
# another Python thread run would cost.
_BRIEF_INSTRUCTIONS = 100_000
# The driver asks this often whether to go on, so that a cancellation or Ctrl-C is seen.
_POLL_SECONDS = 0.1
# In a service or a worker it then asks more often, as long work must pause soon for other lanes.
_SHARING_POLL_SECONDS = 0.01
# Kept tensors and weights may take this share of the memory.
_KEPT_SHARE = 1 / 4

_BYTE = np.dtype(np.uint8)


class _LoadedForm:
    """What the plans of one form share."""

    def __init__(self, plan: Plan, libraries: Sequence[Library], threads: int) -> None:
        self.libraries = libraries  # They must stay loaded, as the layout points into them.
        kernels = {entry: at for library in libraries for entry, at in library.items()}
        counts = {"input": len(plan.operands), "output": len(plan.written)}
        counts["scratch"] = len(plan.scratch_bytes)
        self._layout = TableLayout(plan.form.steps, counts, plan.status, kernels, threads)
        self._inputs, self._sizes = plan.inputs, [x.nbytes for x in plan.operands]
        self._read = sorted(set(range(len(plan.inputs))).difference(plan.replaced))

    def table(self, plan: Plan) -> Table:
        """The table for a plan. Plans share their weights' types, so those sizes are known."""
        sizes, inputs, known = list(self._sizes), plan.inputs, self._inputs
        for at in [at for at in self._read if inputs[at] is not known[at]]:
            sizes[at] = inputs[at].nbytes
        sizes += [x.nbytes for x in plan.written]
        return self._layout.filled([*sizes, *plan.scratch_bytes], plan.numbers)


class CpuExecutable:
    def __init__(self, plan: Plan, form: _LoadedForm, threads: int) -> None:
        self._form, self._threads = form, threads
        self._table, is_parallel = form.table(plan)
        self._drive = driver().drive
        self._outputs = len(plan.written)
        self._allocations = [(x.shape or (), NUMPY_DTYPES[x.dtype]) for x in plan.written]
        self._allocations += [((size,), _BYTE) for size in plan.scratch_bytes]
        self._plan = plan
        # A decoder's plan may have placeholders in its steps, so its work cannot be bounded.
        self._is_brief = not plan.request.room and work_bound(plan.steps) <= _BRIEF_INSTRUCTIONS
        self._team_size = threads if is_parallel else 0

    def run(
        self, inputs: Sequence[Array], keep: Collection[int], deadline: Deadline
    ) -> list[Array]:
        written = list(itertools.starmap(pool.allocate, self._allocations))
        arrays = [*inputs, *written]
        if self._is_brief:
            status = self._drive(self._table, arrays, None, None, BRIEF)
        else:

            def nanoseconds_to_go_on() -> int:
                deadline.give_way()
                return _nanoseconds(
                    deadline, _SHARING_POLL_SECONDS if deadline.lane.is_present else _POLL_SECONDS
                )

            team = team_of(self._team_size).words if self._team_size else None
            deadline.check()
            first = _nanoseconds(deadline, _POLL_SECONDS)
            status = self._drive(self._table, arrays, team, nanoseconds_to_go_on, first)
        if status == WRONG_SIZE:
            raise CompilerError("an array is not of the size that its plan gives")
        if status:
            check_status(self._plan, status)
        return written[: self._outputs]

    def timed(self, times: KernelTimes) -> "CpuExecutable":
        laps = Laps(self._plan)
        form = _LoadedForm(laps.plan, [*self._form.libraries, lap_library()], self._threads)
        return _TimedExecutable(laps, form, self._threads, times)


class _TimedExecutable(CpuExecutable):
    def __init__(self, laps: Laps, form: _LoadedForm, threads: int, times: KernelTimes) -> None:
        super().__init__(laps.plan, form, threads)
        self._laps, self._times = laps, times

    def run(
        self, inputs: Sequence[Array], keep: Collection[int], deadline: Deadline
    ) -> list[Array]:
        outputs = super().run(inputs, keep, deadline)
        self._laps.move_to(self._times)
        return outputs


def _nanoseconds(deadline: Deadline, most_seconds: float) -> int:
    return max(0, int(min(deadline.seconds_left, most_seconds) * 1e9))


class CpuDevice:
    kind: DeviceKind = "cpu"
    target = HOST
    generation = 0
    dlpack_device = CPU, 0

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self._libraries = Lru[str, Library](LOADED_MODULES)
        self._forms = weakref.WeakKeyDictionary[Form, _LoadedForm]()

    @property
    def room_bytes(self) -> int:
        return int(usable_memory() * _KEPT_SHARE)

    def load(self, plan: Plan, fetch_code: FetchCode) -> CpuExecutable:
        if (form := self._forms.get(plan.form)) is None:
            libraries = loaded_modules(
                plan, self._libraries, fetch_code, lambda x, names: load_object(x.binary, names)
            )
            form = self._forms[plan.form] = _LoadedForm(plan, libraries, self.threads)
        return CpuExecutable(plan, form, self.threads)

    def upload(self, arrays: Sequence[Array], deadline: Deadline) -> list[Array]:
        return list(arrays)

    def download(self, buffers: Sequence[Array], deadline: Deadline) -> list[Array]:
        return list(buffers)

    def trimmed(self, buffer: Array, shape: Shape, is_kept: bool, deadline: Deadline) -> Array:
        return corner_of(buffer, shape)

    def collect(self) -> None:
        """An array's memory goes back as it is dropped."""
