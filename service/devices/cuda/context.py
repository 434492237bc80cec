"""One GPU's buffers, modules and launches, through CuPy. Importing this does not touch CUDA."""

import contextlib
import logging
import mmap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.plan import STOPPED
from compiler.steps import Steps, each_launch
from kernel_cache.entry import Entry
from kernelmill.arrays import Array
from kernelmill.wire import raw_bytes
from service.devices.cuda.commands import HALF_BYTES, Command
from service.devices.cuda.discovery import describe_gpu, import_cuda
from service.devices.cuda.driver import CudaDriver
from service.devices.cuda.kernels import allow_shared_memory, load_entries
from service.devices.cuda.memory import GpuMemory
from service.devices.cuda.prepared_form import PreparedForm
from service.devices.cuda.replay import WORD_MASK, Replay
from service.devices.cuda.segments import Conditional, Repeated, Run, Segment, in_segments
from service.devices.cuda.timer import Timer
from service.errors import UnavailableError
from service.system.deadline import NO_DEADLINE, Deadline, DeadlineError

# Only a serial nest, a loop inside one kernel, can be told to stop. Other kernels get this long
# past their limit to finish.
GRACE_SECONDS = 1.0

# This share of a card's memory may lie idle in our pools, where no other process can use it.
IDLE_SHARE = 1 / 16

# A loop queues no more than this at a time, since what is queued can no longer be called off.
_LAUNCHES_AHEAD = 256
_SECONDS_AHEAD = GRACE_SECONDS / 8
# A wait spins at first, so that its naps then add no more than about a hundredth to it.
_SPIN_SECONDS = 0.02
_NOT_READY = 600  # cudaErrorNotReady
_OUT_OF_MEMORY = 2  # Both cudaErrorMemoryAllocation and CUDA_ERROR_OUT_OF_MEMORY.

_log = logging.getLogger(__name__)


class GpuMemoryError(UnavailableError):
    """The job does not fit in the GPU's free memory. The GPU is fine, and a retry will not help."""


class GpuLostError(UnavailableError):
    """CUDA has failed for the rest of this process's life. Another process may succeed."""


class GpuOverrunError(DeadlineError):
    """A kernel is still running past its deadline, and only ending the process will stop it."""


class _Faulted(Exception):
    """A kernel has set the status word, so the flags that would end a loop may hold anything."""


class _Call(NamedTuple):
    form: PreparedForm
    buffers: Sequence[int]
    values: Array


class CudaContext:
    """A `Channel` that runs its commands in this process. `cuda` is the module `cupy.cuda`.

    Commands name buffers, modules and forms by numbers that the caller chooses.
    """

    def __init__(self, ordinal: int, cuda: Any = None, staging: mmap.mmap | None = None) -> None:
        self.is_lost = False
        self._cuda = cuda = cuda or import_cuda()
        self._cuda_errors = (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        self._objects: dict[int, Any] = {}
        self._deadline = NO_DEADLINE
        # These belong to the running plan: its status word, and its timer if it is profiled.
        self._status: Any = None
        self._timer: Timer | None = None
        self._queued_launches = 0
        # A fault has left these outputs unwritten, so they are not worth copying.
        self._unwritten: Sequence[int] = ()
        # Other libraries have been given these buffers.
        self._lent: set[int] = set()
        try:
            self.gpu = describe_gpu(cuda, ordinal)
            self._driver = CudaDriver(cuda)
            callers_context = self._driver.get("cuCtxGetCurrent")
            cuda.Device(ordinal).use()
            self._stream = cuda.Stream(non_blocking=True)
            self._current = self._driver.get("cuCtxGetCurrent")
            # This waits for other libraries' work, which may be long and is not ours to stop.
            self.intake_stream = cuda.Stream(non_blocking=True)
            # These are for stopping a kernel, and making them later could wait for that kernel.
            self._stop_stream = cuda.Stream(non_blocking=True)
            # The words receive a flag and the status word, and hold the value that stops a nest.
            self._words = np.frombuffer(cuda.alloc_pinned_memory(12), np.int32, 3)
            self._words[2:] = STOPPED
            self._memory = GpuMemory(cuda, self.gpu.memory_bytes * IDLE_SHARE)
            self._buffers = self._memory.pointers
            pinned = staging or cuda.alloc_pinned_memory(2 * HALF_BYTES)
            staging_array = np.frombuffer(pinned, np.uint8, 2 * HALF_BYTES)
            self.staging = staging_array.data
            self._staging_address = staging_array.ctypes.data
            if staging:
                self._pin_staging()
            self._switch_back(callers_context)
        except self._cuda_errors as error:
            raise UnavailableError(f"GPU {ordinal} cannot be opened: {error}") from error

    def _pin_staging(self) -> None:
        """Pin the memory that two processes share, which some sandboxes do not allow."""
        try:
            self._cuda.runtime.hostRegister(self._staging_address, 2 * HALF_BYTES, 0)
        except self._cuda_errors as error:
            _log.warning("copies to the GPU will be slower, as memory cannot be pinned: %s", error)

    @property
    def generation(self) -> int:
        return int(self.is_lost)

    def open(self, deadline: Deadline) -> None:
        if self.is_lost:
            raise GpuLostError(f"GPU {self.gpu.ordinal} has failed in this process")

    def start(self, batch: list[Command], deadline: Deadline) -> None:
        self._deadline = deadline
        with self._recovering(deadline):
            for name, *arguments in batch:
                getattr(self, name)(*arguments)

    def finish(self, deadline: Deadline) -> None:
        with self._recovering(deadline):
            self._wait(deadline, self._stream)
            # Only now, as giving memory back waits for the GPU with no time limit.
            self._memory.trim()

    def allocate(self, number: int, nbytes: int, is_lasting: bool) -> None:
        """A buffer is lasting if it may outlive its job."""
        self._memory.allocate(number, nbytes, is_lasting)

    def borrow(self, number: int, address: int, nbytes: int) -> None:
        self._memory.borrow(number, address, nbytes, self.gpu.ordinal)

    def await_intake(self) -> None:
        """Wait until other libraries have computed the arrays that they have lent so far."""
        self._wait(self._deadline, self.intake_stream)

    def lend(self, number: int) -> int:
        """A buffer's address, for another library in this process."""
        self._lent.add(number)
        return self._memory.addresses[number]

    def free(self, numbers: Sequence[int]) -> None:
        if not self._lent.isdisjoint(numbers):
            # A library lets go of an array as soon as its kernels are queued, on any stream.
            everything = self._cuda.Event(disable_timing=True)
            self._driver.call("cuCtxRecordEvent", self._current, everything.ptr)
            self.intake_stream.wait_event(everything)
            self.await_intake()
            self._lent.difference_update(numbers)
        for number in numbers:
            self._objects.pop(number, None)
            self._memory.free(number)

    def clear(self, buffer: int, size: int) -> None:
        self._buffers[buffer].memset_async(0, size, self._stream)

    def copy(self, buffer: int, source: int, size: int) -> None:
        self._buffers[buffer].copy_from_device_async(self._buffers[source], size, self._stream)

    def upload(self, buffer: int, start: int, staging_offset: int, size: int) -> None:
        source = self._staging_address + staging_offset
        (self._buffers[buffer] + start).copy_from_host_async(source, size, self._stream)

    def download(self, buffer: int, start: int, staging_offset: int, size: int) -> None:
        if buffer in self._unwritten:
            return
        target = self._staging_address + staging_offset
        (self._buffers[buffer] + start).copy_to_host_async(target, size, self._stream)

    def load(self, number: int, code: Entry, entries: Sequence[str]) -> None:
        self._objects[number] = load_entries(self._cuda, entries, code.binary)

    def prepare(
        self,
        number: int,
        modules: Sequence[int],
        steps: Steps,
        counts: Mapping[str, int],
        status: int | None,
    ) -> None:
        kernels = {name: entry for one in modules for name, entry in self._objects[one].items()}
        allow_shared_memory(self._cuda, kernels, steps)
        segments = in_segments(steps, _LAUNCHES_AHEAD)
        has_nest = any(launch.is_nest for launch in each_launch(steps))
        self._objects[number] = PreparedForm(
            segments, has_nest, kernels, counts, status, self._driver
        )

    def new_timer(self, number: int, entries: tuple[str, ...]) -> None:
        self._objects[number] = Timer(self._cuda, entries)

    def read_timer(self, number: int, start: int, staging_offset: int, size: int) -> None:
        """As `download`, for a timer's sums."""
        sums = raw_bytes(self._objects[number].sums)
        self.staging[staging_offset : staging_offset + size] = sums[start : start + size]

    def launch(
        self, number: int, buffers: Sequence[int], numbers: Sequence[int], timer: int | None = None
    ) -> None:
        form: PreparedForm = self._objects[number]
        words = [*map(self._memory.addresses.__getitem__, buffers)]
        words += [x & WORD_MASK for x in numbers]
        if numbers != form.queueing_numbers:  # With other sizes, a trip takes another time.
            form.queueing, form.queueing_numbers = {}, numbers
        self._queued_launches = 0
        self._unwritten = ()
        self._status = None if form.status is None else self._buffers[buffers[form.status]]
        self._timer = None if timer is None else self._objects[timer]
        try:
            self._run_segments(_Call(form, buffers, np.array(words, np.uint64)), form.segments)
            if form.has_nest or self._timer:
                # The next command might wait for the GPU in a call that has no time limit.
                self._synchronise()
        except _Faulted:
            self._unwritten = buffers[form.outputs]

    def _run_segments(self, call: _Call, segments: list[Segment]) -> None:
        for segment in segments:
            match segment:
                case Run():
                    if self._queued_launches >= _LAUNCHES_AHEAD:
                        self._synchronise()
                    self._replay(call, call.form.replay_of(segment))
                case Repeated(_, [Run() as trip]):
                    self._repeat(call, segment, trip)
                case Repeated(times, body):
                    for _ in range(times):
                        self._run_segments(call, body)
                case Conditional(flag, loops, body, others):
                    pointer = self._buffers[call.buffers[call.form.place(flag)]]
                    while is_set := self._synchronise(pointer):
                        self._run_segments(call, body)
                        if not loops:
                            break
                    self._run_segments(call, [] if is_set else others)

    def _repeat(self, call: _Call, repeat: Repeated, trip: Run) -> None:
        """The first trip is timed once, to find how many of the others to queue at a time."""
        form, first = call.form, call.form.replay_of(trip)
        if id(repeat) in form.queueing:
            self._replay(call, first)
        else:
            self._synchronise()
            started = time.perf_counter()
            self._replay(call, first)
            self._synchronise()
            affordable = int(_SECONDS_AHEAD / (time.perf_counter() - started))
            copies = max(1, min(affordable, _LAUNCHES_AHEAD // first.count))
            form.queueing[id(repeat)] = (
                form.new_replay(trip.launches * copies),
                form.new_replay(trip.launches * ((repeat.times - 1) % copies)),
            )
        run, rest = form.queueing[id(repeat)]
        for _ in range((repeat.times - 1) * first.count // run.count):
            self._replay(call, run)
            self._synchronise()
        self._replay(call, rest)

    def _replay(self, call: _Call, replay: Replay) -> None:
        self._queued_launches += replay.count
        if self._timer:
            self._timer.replay(replay, call.values, self._stream)
        else:
            replay(call.values, self._stream.ptr)

    def _synchronise(self, flag: Any = None) -> bool:
        """Wait for all that is queued, and say whether a flag's first byte is then set."""
        address = self._words.ctypes.data
        self._words[:2] = self._queued_launches = 0
        if flag is not None:
            flag.copy_to_host_async(address, 1, self._stream)
        if self._status is not None:
            self._status.copy_to_host_async(address + 4, 4, self._stream)
        self._wait(self._deadline, self._stream)
        self._deadline.check()
        if self._timer:
            self._timer.collect()
        if self._words[1]:
            raise _Faulted
        return bool(self._words[0])

    def _stop_nests(self) -> None:
        """Set the status word. Call it repeatedly, as the job's clearing of it may be queued."""
        if self._status is not None:
            self._status.copy_from_host_async(self._words.ctypes.data + 8, 4, self._stop_stream)
            # A copy needs no multiprocessor, so this does not wait for a kernel.
            self._stop_stream.synchronize()

    def _wait(
        self, deadline: Deadline, stream: Any, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Wait for a stream by polling it, because CUDA's own waits have no time limit."""
        spin_until = time.monotonic() + _SPIN_SECONDS
        # Not `Stream.done`, which stays false for ever after a sticky error.
        while self._cuda.runtime.streamQuery(stream.ptr) == _NOT_READY:
            deadline.check()
            meanwhile()
            if time.monotonic() > spin_until:
                time.sleep(_SPIN_SECONDS / 100)
        stream.synchronize()  # This raises the error, if that is what ended the wait.

    def _drain(self, deadline: Deadline) -> None:
        """Let what a failed job has queued finish. Ending it would lose every kept tensor."""
        try:
            self._wait(deadline.for_unstoppable_work(GRACE_SECONDS), self._stream, self._stop_nests)
        except DeadlineError as error:
            self.is_lost = True
            raise GpuOverrunError(*error.args) from None

    @contextlib.contextmanager
    def _recovering(self, deadline: Deadline) -> Iterator[None]:
        """Make this GPU current, and turn CuPy's errors into ours."""
        self.open(deadline)
        callers_context = 0
        try:
            if (callers_context := self._driver.get("cuCtxGetCurrent")) != self._current:
                self._driver.call("cuCtxSetCurrent", self._current)
            with self._stream:
                try:
                    yield
                except (DeadlineError, KeyboardInterrupt):
                    self._drain(deadline)
                    raise
                except (self._cuda.memory.OutOfMemoryError, *self._cuda_errors) as error:
                    # An error is sticky if the calls after it fail too.
                    self._drain(deadline)
                    self._memory.release_idle()
                    if getattr(error, "status", _OUT_OF_MEMORY) == _OUT_OF_MEMORY:
                        raise GpuMemoryError(
                            f"GPU {self.gpu.ordinal} is out of memory ({error}); "
                            'send smaller tensors, or ask for the device "cpu"'
                        ) from error
                    raise UnavailableError(f"the GPU refused the job: {error}") from error
        except self._cuda_errors as error:
            self.is_lost = True
            raise GpuLostError(f"GPU {self.gpu.ordinal} failed: {error}") from error
        finally:
            self._status = self._timer = None
            self._switch_back(callers_context)

    def _switch_back(self, callers_context: int) -> None:
        """Restore the caller's CUDA context, since PyTorch, for one, may be using another GPU."""
        if callers_context and callers_context != self._current:
            self._driver.functions["cuCtxSetCurrent"](callers_context)
