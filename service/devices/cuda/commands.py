"""Commands for a GPU, sent in batches, with their tensors' bytes in pinned staging memory."""

import contextlib
import math
from typing import Any, NamedTuple, Protocol

from service.devices.cpu.copying import copy_bytes
from service.errors import UnavailableError
from service.system.deadline import Deadline, DeadlineError

# The staging memory has two halves. The host works on one while the GPU copies the other.
HALF_BYTES = 16 * 2**20
# The GPU's link could have moved about this much in the pause between two batches.
_PAUSE_BYTES = 2 * 2**20
_CACHE_LINE = 64
# Where two processes share the staging memory, the byte after it calls off the running batch.
CANCELLED_AT = 2 * HALF_BYTES

# A command is the name of a method of `CudaContext`, and then its arguments.
Command = tuple[Any, ...]


class Gpu(NamedTuple):
    ordinal: int
    name: str
    target: str
    memory_bytes: int


class Channel(Protocol):
    """The way to a `CudaContext`. It runs one batch at a time."""

    gpu: Gpu
    staging: memoryview

    @property
    def generation(self) -> int:
        """A number that changes when the context is lost."""

    def open(self, deadline: Deadline) -> None:
        """Make sure that there is a context to take a batch."""

    def start(self, batch: list[Command], deadline: Deadline) -> None: ...

    def finish(self, deadline: Deadline) -> None:
        """Wait for the batch. After an error, here or in `start`, none is in progress."""


class CommandQueue:
    """A job's commands. A small job is one batch, and so one wait for the GPU."""

    def __init__(self, channel: Channel, deadline: Deadline) -> None:
        self._channel = channel
        self._deadline = deadline
        self._batch: list[Command] = []
        self._freed: list[int] = []
        self._half = self._used = 0
        # A batch's downloads go to these targets, from these offsets in the staging memory.
        self._targets: list[tuple[memoryview, int]] = []
        self._running: list[tuple[memoryview, int]] | None = None

    def add(self, *command: object) -> None:
        self._batch.append(command)

    def free(self, numbers: list[int]) -> None:
        self._freed += numbers
        self.add("free", numbers)

    def upload(self, buffer: int, source: memoryview) -> None:
        start = 0
        while start < len(source):
            offset, size = self._reserve(len(source) - start, len(source))
            copy_bytes(self._channel.staging[offset : offset + size], source[start : start + size])
            self.add("upload", buffer, start, offset, size)
            start += size

    def download(self, buffer: int, target: memoryview, command: str = "download") -> None:
        """Copy a buffer to `target`, which has the bytes once `complete` has returned."""
        start = 0
        while start < len(target):
            offset, size = self._reserve(len(target) - start, len(target))
            self._targets.append((target[start : start + size], offset))
            self.add(command, buffer, start, offset, size)
            start += size

    def complete(self) -> None:
        self._submit()
        self._deliver(self._wait())

    def abandon(self) -> list[int]:
        """Leave no batch in progress. Returns the objects whose freeing may not have happened."""
        with contextlib.suppress(UnavailableError, DeadlineError):
            self._wait()
        return self._freed

    def _reserve(self, wanted: int, whole: int) -> tuple[int, int]:
        """Room for the next piece of a transfer of `whole` bytes.

        Each piece costs a pause, and one piece's copy on the host overlaps with nothing. The two
        losses are least when they are equal, so pieces grow with the square root of the whole.
        """
        lines = math.isqrt(max(whole, _PAUSE_BYTES) * _PAUSE_BYTES) // _CACHE_LINE
        most = min(lines * _CACHE_LINE, HALF_BYTES)
        if self._used >= most:
            self._submit()
        offset, size = self._half * HALF_BYTES + self._used, min(wanted, most - self._used)
        self._used += size + -size % _CACHE_LINE
        return offset, size

    def _submit(self) -> None:
        arrived = self._wait()
        self._channel.start(self._batch, self._deadline)
        self._running, self._targets, self._batch = self._targets, [], []
        self._half, self._used = 1 - self._half, 0
        self._deliver(arrived)

    def _wait(self) -> list[tuple[memoryview, int]]:
        running, self._running = self._running, None
        if running is not None:
            self._channel.finish(self._deadline)
        self._deadline.check()
        return running or []

    def _deliver(self, targets: list[tuple[memoryview, int]]) -> None:
        for target, offset in targets:
            copy_bytes(target, self._channel.staging[offset : offset + len(target)])
