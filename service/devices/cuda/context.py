"""One GPU's buffers, modules and launches, through CuPy. Importing this does not touch CUDA."""

import contextlib
import ctypes
import functools
import importlib
import logging
import mmap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.steps import Buffer, Launch, Steps
from compiler.targets import gpu_targets
from kernel_cache.entry import Entry
from kernel_cache.lru import Lru
from service.devices.cuda.commands import HALF_BYTES, Command, Gpu
from service.devices.cuda.memory import GpuMemory
from service.devices.cuda.segments import Repeated, Run, Segment, in_segments, run_count
from service.errors import UnavailableError
from service.numbers import NUMPY_DTYPES
from service.system.deadline import NO_DEADLINE, Deadline, DeadlineError

# A running kernel cannot be stopped. It gets this long past its time limit to finish by itself.
GRACE_SECONDS = 1.0

# The share of a card's memory that may lie idle in our pools, where no other process can use it.
IDLE_SHARE = 1 / 16

_GRAPHS_PER_SEGMENT = 8
# A loop waits for the GPU after this many, since what is queued can no longer be called off.
_LAUNCHES_AHEAD = 256
_SPIN_SECONDS = 0.002
_NOT_READY = 600  # cudaErrorNotReady
_OUT_OF_MEMORY = 2  # Both cudaErrorMemoryAllocation and CUDA_ERROR_OUT_OF_MEMORY.

_log = logging.getLogger(__name__)


class GpuMemoryError(UnavailableError):
    """The job does not fit in the GPU's free memory. The GPU is fine, and a retry will not help."""


class GpuLostError(UnavailableError):
    """CUDA has failed for the rest of this process's life. Another process may succeed."""


class GpuOverrunError(DeadlineError):
    """A kernel is still running past its deadline, and only ending the process will stop it."""


def import_cuda() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")  # First, because importing CuPy takes a second.
        return importlib.import_module("cupy").cuda
    except OSError as error:
        raise UnavailableError(f"there is no NVIDIA driver ({error})") from error
    except ImportError as error:
        raise UnavailableError(
            f"CuPy cannot be imported ({error}); install Kernelmill with its `gpu` extra"
        ) from error


def describe_gpu(cuda: Any, ordinal: int) -> Gpu:
    """The target is the newest whose cubins run here: of the same major version, and no later."""
    properties = cuda.runtime.getDeviceProperties(ordinal)
    name, major, minor = properties["name"].decode(), properties["major"], properties["minor"]
    for target in (f"sm_{major}{earlier}" for earlier in range(minor, -1, -1)):
        if target in gpu_targets():
            return Gpu(ordinal, name, target, properties["totalGlobalMem"])
    raise UnavailableError(
        f"GPU {ordinal} ({name}) is sm_{major}{minor}; the targets are {', '.join(gpu_targets())}"
    )


class _Faulted(Exception):
    """A kernel has set the status word, so the flags that would end a loop may hold anything."""


class _Program(NamedTuple):
    segments: list[Segment]
    entries: dict[str, Any]
    inputs: int
    outputs: int
    # The scratch buffer that has the status word.
    status: int | None
    # By segment and buffers' addresses. False stands for a pair that has been seen only once.
    graphs: Lru[tuple[int, tuple[int, ...]], Any]

    def start_of(self, kind: str) -> int:
        """Where the buffers of a kind begin among all of them."""
        return {"input": 0, "output": self.inputs, "scratch": self.inputs + self.outputs}[kind]


class CudaContext:
    """A `Channel` that runs its commands in this process. `cuda` is the module `cupy.cuda`.

    Commands name buffers, modules and programs by numbers that the caller chooses.
    """

    def __init__(self, ordinal: int, cuda: Any = None, staging: mmap.mmap | None = None) -> None:
        self.is_lost = False
        self._cuda = cuda = cuda or import_cuda()
        self._cuda_errors = (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        self._objects: dict[int, Any] = {}
        self._deadline = NO_DEADLINE
        # The status word of the program that is running, if it has one.
        self._status: Any = None
        try:
            self.gpu = describe_gpu(cuda, ordinal)
            self._device = cuda.Device(ordinal)
            self._device.use()
            self._stream = cuda.Stream(non_blocking=True)
            self._memory = GpuMemory(cuda, self.gpu.memory_bytes * IDLE_SHARE)
            self._buffers = self._memory.pointers
            pinned = staging or cuda.alloc_pinned_memory(2 * HALF_BYTES)
            staging_array = np.frombuffer(pinned, np.uint8, 2 * HALF_BYTES)
            self.staging = staging_array.data
            self._staging_address = staging_array.ctypes.data
            if staging:
                self._pin_staging()
        except self._cuda_errors as error:
            raise UnavailableError(f"GPU {ordinal} cannot be opened: {error}") from error

    def _pin_staging(self) -> None:
        """Some sandboxes and virtual machines cannot pin memory that two processes share."""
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
            self._wait(deadline)
            # Only now, as giving memory back waits for the GPU with no time limit.
            self._memory.trim()

    def allocate(self, number: int, nbytes: int, is_lasting: bool) -> None:
        """A buffer is lasting if it may outlive its job."""
        self._memory.allocate(number, nbytes, is_lasting)

    def free(self, numbers: Sequence[int]) -> None:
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
        target = self._staging_address + staging_offset
        (self._buffers[buffer] + start).copy_to_host_async(target, size, self._stream)

    def load(self, number: int, code: Entry, entries: Sequence[str]) -> None:
        self._objects[number] = load_entries(self._cuda, entries, code.binary)

    def prepare(
        self,
        number: int,
        modules: Sequence[int],
        steps: Steps,
        inputs: int,
        outputs: int,
        status: int | None,
    ) -> None:
        entries = {name: entry for one in modules for name, entry in self._objects[one].items()}
        segments = in_segments(steps, _LAUNCHES_AHEAD)
        graphs = Lru[Any, Any](_GRAPHS_PER_SEGMENT * run_count(segments))
        self._objects[number] = _Program(segments, entries, inputs, outputs, status, graphs)

    def launch(self, number: int, buffers: Sequence[int]) -> None:
        program: _Program = self._objects[number]
        pointers = [self._buffers[buffer] for buffer in buffers]
        addresses, unwaited = tuple([pointer.ptr for pointer in pointers]), 0
        status = program.status
        self._status = None if status is None else pointers[program.start_of("scratch") + status]

        def each(segments: list[Segment]) -> None:
            nonlocal unwaited
            for segment in segments:
                if isinstance(segment, Run):
                    if unwaited >= _LAUNCHES_AHEAD:
                        unwaited = 0
                        self._catch_up()
                    self._replay(program, segment.launches, addresses)
                    unwaited += len(segment.launches)
                elif isinstance(segment, Repeated):
                    for _ in range(segment.times):
                        each(segment.segments)
                else:
                    flag = pointers[program.start_of(segment.flag.kind) + segment.flag.position]
                    while is_set := self._catch_up(flag):
                        each(segment.segments)
                        if not segment.loops:
                            break
                    unwaited = 0
                    each([] if is_set else segment.others)

        try:
            with contextlib.suppress(_Faulted):
                each(program.segments)
        finally:
            # `each` refers to itself, so it would keep the buffers until a garbage collection.
            pointers.clear()
            self._status = None

    def _catch_up(self, flag: Any = None) -> bool:
        """Wait for all that is queued, and say whether a flag's first byte is then set."""
        address = self._words.ctypes.data
        self._words[:] = 0
        if flag is not None:
            flag.copy_to_host_async(address, 1, self._stream)
        if self._status is not None:
            self._status.copy_to_host_async(address + 4, 4, self._stream)
        self._wait(self._deadline)
        self._deadline.check()
        if self._words[1]:
            raise _Faulted
        return bool(self._words[0])

    @functools.cached_property
    def _words(self) -> Any:
        """Where a flag and the status word are read to."""
        return np.frombuffer(self._cuda.alloc_pinned_memory(8), np.int32, 2)

    def _replay(
        self, program: _Program, launches: Sequence[Launch], addresses: tuple[int, ...]
    ) -> None:
        """From their second time on the same addresses, several launches are one CUDA graph."""
        key = id(launches), addresses
        graph = program.graphs.get(key)
        if graph is None:
            if len(launches) > 1:
                program.graphs.put(key, False)
            return self._launch_each(program, launches, addresses)
        if graph is False:
            self._stream.begin_capture()
            try:
                self._launch_each(program, launches, addresses)
            except BaseException:
                # An error spoils the capture, which still has to be ended, and then fails too.
                with contextlib.suppress(*self._cuda_errors):
                    self._stream.end_capture()
                raise
            graph = program.graphs.put(key, self._stream.end_capture())
        graph.launch(self._stream)

    def _launch_each(
        self, program: _Program, launches: Sequence[Launch], addresses: Sequence[int]
    ) -> None:
        scratch = program.inputs + program.outputs
        by_kind = {
            "input": addresses[: program.inputs],
            "output": addresses[program.inputs : scratch],
            "scratch": addresses[scratch:],
        }
        for call in bind_launches(launches, program.entries, by_kind):
            call(self._stream)

    def _wait(self, deadline: Deadline) -> None:
        """Polls, because CUDA's own waits have no time limit."""
        spin_until = time.monotonic() + _SPIN_SECONDS
        # Not `Stream.done`, which stays false for ever after a sticky error.
        while self._cuda.runtime.streamQuery(self._stream.ptr) == _NOT_READY:
            deadline.check()
            if time.monotonic() > spin_until:
                time.sleep(_SPIN_SECONDS / 10)
        self._stream.synchronize()  # This raises the error, if that is what ended the wait.

    def _drain(self, deadline: Deadline) -> None:
        """Let what a failed job has queued finish. Stopping it would lose every kept tensor."""
        try:
            self._wait(deadline.for_unstoppable_work(GRACE_SECONDS))
        except DeadlineError as error:
            self.is_lost = True
            raise GpuOverrunError(*error.args) from None

    @contextlib.contextmanager
    def _recovering(self, deadline: Deadline) -> Iterator[None]:
        """Make this GPU current, and turn CuPy's errors into ours."""
        self.open(deadline)
        try:
            # Not `with`: switching back to GPU 0 would make a context there, in every worker.
            self._device.use()
            with self._stream:
                try:
                    yield
                except DeadlineError:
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


def load_entries(cuda: Any, entries: Sequence[str], binary: bytes) -> dict[str, Any]:
    """A cubin's entry points, on the current GPU. It is unloaded when the last of them dies."""
    module = cuda.Module()
    module.load(binary)
    return {entry: module.get_function(entry) for entry in entries}


def bind_launches(
    launches: Sequence[Launch], entries: dict[str, Any], addresses: Mapping[str, Sequence[int]]
) -> list[Callable[[Any], None]]:
    """Each launch as a function of a stream, given the buffers' addresses by kind."""
    calls: list[Callable[[Any], None]] = []
    for launch in launches:
        # CuPy checks no types and widens Python's numbers, so each argument states its own.
        arguments = tuple(
            np.uint64(addresses[argument.kind][argument.position])
            if isinstance(argument, Buffer)
            else NUMPY_DTYPES[argument.dtype].type(argument.value)
            for argument in launch.args
        )
        parts = (launch.grid, launch.block, arguments, launch.shared_bytes)
        calls.append(functools.partial(entries[launch.entry], *parts))
    return calls
