"""A GPU as a device. It turns jobs into commands for a `CudaContext`, here or in a child."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from compiler.plan import Form, Plan
from compiler.request import Shape
from kernel_cache.lru import Lru
from kernelmill.arrays import CUDA, Array
from kernelmill.wire import raw_bytes
from service.devices.base import LOADED_MODULES, DeviceKind, FetchCode, loaded_modules
from service.devices.buffers import corner_of, pool
from service.devices.cuda.commands import Channel
from service.devices.cuda.context import IDLE_SHARE, CudaContext, GpuMemoryError
from service.devices.cuda.discovery import import_cuda, usable_gpus
from service.devices.cuda.executable import (
    GpuExecutable,
    LoadedForm,
    Module,
    Workspace,
    workspace_bytes,
)
from service.devices.cuda.job import BorrowedBuffer, GpuBuffer, GpuJob, Handle
from service.devices.dlpack import View
from service.errors import UnavailableError
from service.system.deadline import NO_DEADLINE, Deadline, DeadlineError
from service.system.lanes import Lane

# Kept tensors and weights may take this share of the card's memory.
_KEPT_SHARE = 3 / 4
_SHARED_FORMS = 128
_CLEAN_UP_SECONDS = 1.0
# A job that has waited this long for another lane goes elsewhere if it can.
_PATIENCE_SECONDS = 0.05

_log = logging.getLogger(__name__)


class GpuTakenError(Exception):
    """The job has given up its turn, as its deadline's `goes_elsewhere` said."""


class GpuDevice:
    """A GPU that is reached through a channel. Thread-safe, as jobs take turns."""

    kind: DeviceKind = "gpu"

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.gpu = channel.gpu
        self.target = channel.gpu.target
        self.dlpack_device = CUDA, channel.gpu.ordinal
        self.room_bytes = int(channel.gpu.memory_bytes * _KEPT_SHARE)
        self.numbers = itertools.count()
        self.dropped: list[int] = []
        self.workspaces = Lru[int, Workspace](
            int(channel.gpu.memory_bytes * IDLE_SHARE), workspace_bytes
        )
        self._modules = Lru[str, Module](LOADED_MODULES)
        self._forms = Lru[Form, LoadedForm](_SHARED_FORMS)
        self._turn = threading.Lock()
        self._holder: tuple[Lane, float] | None = None  # Whose turn it is, and since when.

    @property
    def generation(self) -> int:
        return self.channel.generation

    @property
    def held_seconds(self) -> float:
        """How long the present turn has lasted."""
        return time.monotonic() - holder[1] if (holder := self._holder) else 0

    def holds_up(self, lane: Lane, waited_seconds: float = 0) -> bool:
        """Whether another lane has the GPU, and has had it for too long to wait for."""
        is_others = (holder := self._holder) is not None and holder[0] is not lane
        return is_others and max(waited_seconds, self.held_seconds) > _PATIENCE_SECONDS

    def load(self, plan: Plan, fetch_code: FetchCode) -> GpuExecutable:
        """Loading takes no turn, so that a compile does not keep the GPU from other jobs."""
        if (form := self._forms.get(plan.form)) is None:
            modules = loaded_modules(plan, self._modules, fetch_code, Module)
            form = LoadedForm(plan, modules, next(self.numbers))
            if plan.numbers:  # Any other plan is the only one of its form.
                self._forms.put(plan.form, form)
        return GpuExecutable(self, plan, form)

    def retrying_with_room(self, job: Callable[..., list[Any]], *arguments: object) -> list[Any]:
        """The job's result. If it runs out of memory, the workspaces are freed for a retry."""
        try:
            return job(*arguments)
        except GpuMemoryError:
            if not self.workspaces.size:
                raise
        self.workspaces.clear()
        return job(*arguments)

    def upload(self, arrays: Sequence[Array], deadline: Deadline) -> list[GpuBuffer]:
        return self.retrying_with_room(self._upload, arrays, deadline)

    def _upload(self, arrays: Sequence[Array], deadline: Deadline) -> list[GpuBuffer]:
        with self.turn(deadline) as job:
            buffers = [job.new_tensor(x.dtype, x.shape) for x in arrays]
            for buffer, array in zip(buffers, arrays, strict=True):
                job.queue.upload(buffer.handle.number, raw_bytes(array))
        return buffers

    def download(self, buffers: Sequence[GpuBuffer], deadline: Deadline) -> list[Array]:
        arrays = [pool.allocate(buffer.shape, buffer.dtype) for buffer in buffers]
        with self.turn(deadline) as job:
            for buffer, array in zip(buffers, arrays, strict=True):
                job.queue.download(job.number_of(buffer), raw_bytes(array))
        return arrays

    def trimmed(self, buffer: GpuBuffer, shape: Shape, is_kept: bool, deadline: Deadline) -> Any:
        """Only the rows that are in use are moved. Shorter rows are made on the host."""
        rows = GpuBuffer(buffer.handle, buffer.dtype, (shape[0], *buffer.shape[1:]))
        if is_kept and shape == buffer.shape:
            return buffer
        if is_kept and shape == rows.shape:
            return self.copy(rows, deadline)
        array = corner_of(self.download([rows], deadline)[0], shape)
        return self.upload([array], deadline)[0] if is_kept else array

    def copy(self, buffer: GpuBuffer, deadline: Deadline = NO_DEADLINE) -> GpuBuffer:
        copy: GpuBuffer = self.retrying_with_room(self._copy, buffer, deadline)[0]
        return copy

    def _copy(self, buffer: GpuBuffer, deadline: Deadline) -> list[GpuBuffer]:
        with self.turn(deadline) as job:
            copy = job.new_tensor(buffer.dtype, buffer.shape)
            if copy.nbytes:
                job.queue.add("copy", copy.handle.number, job.number_of(buffer), copy.nbytes)
        return [copy]

    def collect(self) -> None:
        if self.dropped and not self._turn.locked():  # A job frees them itself.
            with (
                contextlib.suppress(UnavailableError, DeadlineError),
                self.turn(Deadline(_CLEAN_UP_SECONDS)),
            ):
                pass

    @contextlib.contextmanager
    def turn(self, deadline: Deadline) -> Iterator[GpuJob]:
        """The job's commands have all run when this ends. If it fails, it has made nothing."""
        asked, goes_elsewhere = time.monotonic(), deadline.goes_elsewhere
        while not self._turn.acquire(timeout=0.02):
            deadline.check()
            if goes_elsewhere and goes_elsewhere(
                self.holds_up(deadline.lane, time.monotonic() - asked)
            ):
                raise GpuTakenError
        try:
            deadline.check()
            if goes_elsewhere and goes_elsewhere(False):
                raise GpuTakenError
            self._holder = deadline.lane, time.monotonic()
            self.channel.open(deadline)
            job = GpuJob(self.channel, self.numbers, self.dropped, deadline)
            try:
                job.free_dropped()
                yield job
                job.free_dropped()
                job.queue.complete()
            except BaseException:
                self._abandon(job)
                raise
        finally:
            self._holder = None
            self._turn.release()

    def _abandon(self, job: GpuJob) -> None:
        for handle in job.created:
            handle.drop()
        self.dropped += job.queue.abandon()
        if job.generation == self.generation:
            clean_up = GpuJob(self.channel, self.numbers, self.dropped, Deadline(_CLEAN_UP_SECONDS))
            try:
                clean_up.free_dropped()
                clean_up.queue.complete()
            except (UnavailableError, DeadlineError):
                self.dropped += clean_up.queue.abandon()


class CudaDevice(GpuDevice):
    """A GPU that this process drives. `cuda` is the module `cupy.cuda`.

    Once `is_lost`, every job raises GpuLostError, and the owner should end the process.
    """

    def __init__(self, ordinal: int = 0, cuda: Any = None) -> None:
        self._context = CudaContext(ordinal, cuda)
        super().__init__(self._context)
        # Another library that lends an array makes this stream wait for the array's values.
        self.intake_stream: int = self._context.intake_stream.ptr

    @property
    def is_lost(self) -> bool:
        return self._context.is_lost

    def borrow(self, view: View, lender: object) -> GpuBuffer:
        """A dense view of memory that lasts as long as `lender`. Kernels need it to be aligned."""
        handle = Handle(next(self.numbers), self.generation, self.dropped)
        return BorrowedBuffer(handle, view, lender)

    def lend(self, buffer: GpuBuffer) -> View:
        """A view for another library, which must hold the buffer while it queues work on it."""
        return View(self._context.lend(buffer.handle.number), buffer.dtype, buffer.shape)


def current_gpu() -> CudaDevice | None:
    """The GPU that this thread is using if that is usable, or else the first that is, or None."""
    try:
        cuda = import_cuda()
        usable = [gpu.ordinal for gpu in usable_gpus(cuda)]
        current = cuda.runtime.getDevice()
        return CudaDevice(current if current in usable else usable[0], cuda)
    except UnavailableError as error:
        _log.info("running without a GPU: %s", error)
        return None
