"""A job's tensors on their way through Redis."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from compiler.plan import Tensor
from kernelmill.arrays import Array
from kernelmill.wire import Filler, chunks_of, raw_bytes
from service.devices.buffers import pool
from service.fleet.messages import JobLostError
from service.system.deadline import Deadline

INLINE_BYTES = 2**16
# Redis adds a header, and would round a whole MiB and that up to 1.25 MiB.
CHUNK_BYTES = 2**20 - 64

_POLL_SECONDS = 0.2
_CHUNKS_AHEAD = 8


class TensorChunks:
    """The inputs or the outputs of a job. Both ends work out the same chunks from their types.

    Small tensors travel inside their message. Large ones follow it in chunks, which are read while
    others are being written. Each chunk is a list, which can be waited for, and has a key of its
    own, so that one that is lost or repeated never takes another's place.
    """

    def __init__(
        self, job_id: str, role: str, tensors: Sequence[Tensor], may_inline: bool = True
    ) -> None:
        self._prefix = f"kernelmill:tensor:{job_id}:{role}:"
        self._tensors = tensors
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self.is_inline = may_inline and self.nbytes <= INLINE_BYTES
        self.streamed_bytes = 0 if self.is_inline else self.nbytes

    @classmethod
    def on_demand(cls, job_id: str, position: int, tensor: Tensor) -> "TensorChunks":
        """An input that is sent only if the worker asks for it, and so is never inline."""
        return cls(job_id, f"wanted{position}", [tensor], may_inline=False)

    def keys(self) -> list[str]:
        count = sum(-(-tensor.nbytes // CHUNK_BYTES) for tensor in self._tensors)
        return [] if self.is_inline else [f"{self._prefix}{index}" for index in range(count)]

    def inline(self, arrays: Sequence[Array]) -> list[memoryview]:
        """The tensors' bytes if they are small enough to go inside their message, or nothing."""
        return [raw_bytes(array) for array in arrays] if self.is_inline else []

    def stream(self, client: Any, arrays: Sequence[Array], deadline: Deadline) -> None:
        """Write the chunks of tensors that are too large to go inside their message."""
        for key, chunk in zip(self.keys(), _chunks(arrays), strict=False):
            _write(client, key, chunk, deadline)

    def stream_as_read(self, client: Any, array: Array, deadline: Deadline, lease: str) -> None:
        """Write only a few chunks ahead of the reader, so that any size fits through Redis."""
        keys = self.keys()
        for index, (key, chunk) in enumerate(zip(keys, _chunks([array]), strict=True)):
            while index >= _CHUNKS_AHEAD and client.exists(keys[index - _CHUNKS_AHEAD]):
                deadline.check()
                if not client.exists(lease):
                    raise JobLostError("its worker died")
                time.sleep(0.001)
            _write(client, key, chunk, deadline)

    def refuse(self, client: Any, deadline: Deadline) -> None:
        """End the reader's wait at once, with a chunk of the wrong size."""
        for key in self.keys()[:1]:
            _write(client, key, memoryview(b""), deadline)

    def erase(self, client: Any) -> None:
        if keys := self.keys():
            client.unlink(*keys)

    def receive(
        self, client: Any, inline: memoryview, deadline: Deadline, patience_seconds: float
    ) -> list[Array]:
        """Read the tensors. It fills every byte or raises, as the memory held others' data."""
        arrays = pool.allocate_for(self._tensors)
        if self.is_inline:
            Filler(map(raw_bytes, arrays)).feed(_checked_size(inline, self.nbytes))
            return arrays
        for key, chunk in zip(self.keys(), _chunks(arrays), strict=True):
            patience = Deadline(patience_seconds)
            while not (popped := client.blpop([key], _POLL_SECONDS)):
                deadline.check()
                if patience.seconds_left < 0:
                    raise JobLostError("its tensors stopped arriving")
            chunk[:] = _checked_size(popped[1], len(chunk))
        return arrays


def _write(client: Any, key: str, chunk: memoryview, deadline: Deadline) -> None:
    deadline.check()
    client.pipeline().rpush(key, chunk).pexpire(key, expiry_ms(deadline)).execute()


def expiry_ms(deadline: Deadline) -> int:
    """A key's lifetime: a little past the deadline, so that a late job is never taken for lost."""
    return round((max(deadline.seconds_left, 0) + 1) * 1000)


def _checked_size(data: bytes | memoryview, nbytes: int) -> bytes | memoryview:
    if len(data) != nbytes:
        raise JobLostError("its tensors arrived with the wrong size")
    return data


def _chunks(arrays: Sequence[Array]) -> Iterator[memoryview]:
    return (chunk for array in arrays for chunk in chunks_of(raw_bytes(array), CHUNK_BYTES))
