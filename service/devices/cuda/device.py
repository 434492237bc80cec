"""Runs cubins on one GPU through CuPy, in this process. Importing this does not touch CUDA."""

import collections
import contextlib
import ctypes
import functools
import importlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.plan import Buffer, Plan
from compiler.targets import gpu_targets
from kernel_cache.lru import Lru
from kernelmill.wire import raw_bytes
from service.devices.base import LOADED_MODULES, Array
from service.devices.buffers import NUMPY_DTYPES, pool
from service.errors import UnavailableError
from service.system.deadline import Deadline, DeadlineError

# A running kernel cannot be stopped. It gets this long past its deadline to finish by itself.
GRACE_SECONDS = 1.0

_STAGING_BYTES = 4 * 2**20
# The share of a card's memory that may lie idle in our pool, where no other process can use it.
_IDLE_SHARE = 1 / 16
_SPIN_SECONDS = 0.002
_NOT_READY = 600  # cudaErrorNotReady
_OUT_OF_MEMORY = 2  # Both cudaErrorMemoryAllocation and CUDA_ERROR_OUT_OF_MEMORY.


class GpuMemoryError(UnavailableError):
    """The job does not fit in the GPU's free memory. The GPU is fine, and a retry will not help."""


class GpuLostError(UnavailableError):
    """CUDA has failed for the rest of this process's life. Another process may succeed."""


class GpuOverrunError(DeadlineError):
    """A kernel is still running past its deadline, and only ending the process will stop it."""


class Gpu(NamedTuple):
    ordinal: int
    name: str
    target: str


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
            return Gpu(ordinal, name, target)
    raise UnavailableError(
        f"GPU {ordinal} ({name}) is sm_{major}{minor}; the targets are {', '.join(gpu_targets())}"
    )


class _Staging:
    """Pinned host memory, and the event that marks the end of the last copy that used it."""

    def __init__(self, cuda: Any) -> None:
        pinned = cuda.alloc_pinned_memory(_STAGING_BYTES)
        self.address: int = pinned.ptr
        self.bytes = np.frombuffer(pinned, np.uint8, _STAGING_BYTES).data
        self.copied = cuda.Event(disable_timing=True)


class CudaDevice:
    """Thread-safe; jobs take turns. `cuda` is the module `cupy.cuda`.

    Once `is_lost`, every job raises GpuLostError, and the owner should end the process.
    """

    def __init__(self, ordinal: int = 0, cuda: Any = None) -> None:
        self.is_lost = False
        self._cuda = cuda = cuda or import_cuda()
        self._cuda_errors = (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        self._modules = Lru[str, dict[str, Any]](LOADED_MODULES)
        self._turn = threading.Lock()
        try:
            self.gpu = describe_gpu(cuda, ordinal)
            self._device = cuda.Device(ordinal)
            self._device.use()
            self._stream = cuda.Stream(non_blocking=True)
            self._memory = cuda.MemoryPool()
            self._idle_limit_bytes = cuda.runtime.memGetInfo()[1] * _IDLE_SHARE
            # Two, so that the host fills or empties one while the GPU copies the other.
            self._staging = collections.deque(_Staging(cuda) for _ in range(2))
        except self._cuda_errors as error:
            raise UnavailableError(f"GPU {ordinal} cannot be opened: {error}") from error

    @property
    def target(self) -> str:
        return self.gpu.target

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Array],
        fetch_binary: Callable[[Plan], bytes],
        deadline: Deadline,
    ) -> list[Array]:
        outputs = pool.allocate_for(plan.outputs)
        if not plan.launches:
            return outputs
        entries = self._modules.get(plan.id)
        # Fetched before our turn, so that a compile does not keep the GPU from other jobs.
        binary = b"" if entries else fetch_binary(plan)
        with taking_turn(self._turn, deadline), self._recovering():
            entries = entries or self._modules.put(plan.id, load_entries(self._cuda, plan, binary))
            self._execute(plan, entries, inputs, outputs, deadline)
            self._release_idle(above_bytes=self._idle_limit_bytes)
        return outputs

    def _execute(
        self,
        plan: Plan,
        entries: dict[str, Any],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        deadline: Deadline,
    ) -> None:
        held_bytes = self._memory.total_bytes()
        buffers = {
            "input": [self._memory.malloc(array.nbytes) for array in inputs],
            "output": [self._memory.malloc(array.nbytes) for array in outputs],
            "scratch": [self._memory.malloc(size) for size in plan.scratch_bytes],
        }
        # The pool had to grow, so what lies idle in it is of sizes that jobs no longer have.
        if self._memory.total_bytes() > held_bytes:
            self._release_idle(above_bytes=self._memory.used_bytes())
        try:
            for array, pointer in zip(inputs, buffers["input"], strict=True):
                self._upload(raw_bytes(array), pointer, deadline)
            addresses = {kind: [each.ptr for each in kept] for kind, kept in buffers.items()}
            for call in bind_launches(plan, entries, addresses):
                call(self._stream)
            self._wait(deadline)
            for array, pointer in zip(outputs, buffers["output"], strict=True):
                self._download(pointer, raw_bytes(array), deadline)
        except DeadlineError:
            self._drain()
            raise
        finally:
            buffers.clear()  # Or an error's traceback would keep the memory from the pool.

    def _release_idle(self, above_bytes: float) -> None:
        if self._memory.free_bytes() > above_bytes:
            self._memory.free_all_blocks()

    def _next_staging(self) -> _Staging:
        self._staging.rotate()
        self._staging[0].copied.synchronize()
        return self._staging[0]

    def _upload(self, source: memoryview, pointer: Any, deadline: Deadline) -> None:
        for start in range(0, len(source), _STAGING_BYTES):
            deadline.check()
            chunk, staging = source[start : start + _STAGING_BYTES], self._next_staging()
            staging.bytes[: len(chunk)] = chunk
            (pointer + start).copy_from_host_async(staging.address, len(chunk), self._stream)
            staging.copied.record(self._stream)

    def _download(self, pointer: Any, target: memoryview, deadline: Deadline) -> None:
        def request(start: int) -> _Staging:
            size, staging = min(len(target) - start, _STAGING_BYTES), self._next_staging()
            if size > 0:
                (pointer + start).copy_to_host_async(staging.address, size, self._stream)
                staging.copied.record(self._stream)
            return staging

        following = request(0)
        for start in range(0, len(target), _STAGING_BYTES):
            deadline.check()
            staging, following = following, request(start + _STAGING_BYTES)
            staging.copied.synchronize()
            chunk = target[start : start + _STAGING_BYTES]
            chunk[:] = staging.bytes[: len(chunk)]

    def _wait(self, deadline: Deadline) -> None:
        """Polls, because CUDA's own waits have no time limit."""
        spin_until = time.monotonic() + _SPIN_SECONDS
        # Not `Stream.done`, which stays false for ever after a sticky error.
        while self._cuda.runtime.streamQuery(self._stream.ptr) == _NOT_READY:
            deadline.check()
            if time.monotonic() > spin_until:
                time.sleep(_SPIN_SECONDS / 10)
        self._stream.synchronize()  # This raises the error, if that is what ended the wait.

    def _drain(self) -> None:
        """Let what a failed job has queued finish, so that the next one finds the GPU idle."""
        try:
            self._wait(Deadline(GRACE_SECONDS))
        except DeadlineError as error:
            self.is_lost = True
            raise GpuOverrunError(*error.args) from None

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """Make this GPU current, and turn CuPy's errors into ours."""
        if self.is_lost:
            raise GpuLostError(f"GPU {self.gpu.ordinal} has failed in this process")
        try:
            # Not `with`: switching back to GPU 0 would make a context there, in every worker.
            self._device.use()
            with self._stream:
                try:
                    yield
                except (self._cuda.memory.OutOfMemoryError, *self._cuda_errors) as error:
                    # An error is sticky if the calls after it fail too.
                    self._drain()
                    self._memory.free_all_blocks()
                    if getattr(error, "status", _OUT_OF_MEMORY) == _OUT_OF_MEMORY:
                        raise GpuMemoryError(
                            f"GPU {self.gpu.ordinal} is out of memory ({error}); "
                            'send smaller tensors, or ask for the device "cpu"'
                        ) from error
                    raise UnavailableError(f"the GPU refused the job: {error}") from error
        except self._cuda_errors as error:
            self.is_lost = True
            raise GpuLostError(f"GPU {self.gpu.ordinal} failed: {error}") from error


@contextlib.contextmanager
def taking_turn(lock: threading.Lock, deadline: Deadline) -> Iterator[None]:
    while not lock.acquire(timeout=0.05):
        deadline.check()
    try:
        deadline.check()
        yield
    finally:
        lock.release()


def load_entries(cuda: Any, plan: Plan, binary: bytes) -> dict[str, Any]:
    """A cubin's entry points, on the current GPU. It is unloaded when the last of them dies."""
    module = cuda.Module()
    module.load(binary)
    return {entry: module.get_function(entry) for entry in plan.entries}


def bind_launches(
    plan: Plan, entries: dict[str, Any], addresses: dict[str, list[int]]
) -> list[Callable[[Any], None]]:
    """Each launch as a function of a stream, given the buffers' addresses by kind."""
    calls: list[Callable[[Any], None]] = []
    for launch in plan.launches or ():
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
