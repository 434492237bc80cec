"""A job's tensors on their way through Redis."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from compiler.plan import Tensor
from kernelmill.wire import Filler, raw_bytes
from service.buffers import NUMPY_DTYPES, pool
from service.devices.base import Array, Deadline
from service.fleet.messages import JobLostError

INLINE_BYTES = 2**16
# Redis adds a header, and would round a whole MiB and that up to 1.25 MiB.
CHUNK_BYTES = 2**20 - 64


class Parcel:
    """The inputs or the outputs of a job. Both ends work out the same chunks from their plans.

    A small parcel travels inside its message. A large one is a series of expiring keys, each
    deleted as it is read, so that no command holds Redis up for long.
    """

    def __init__(self, job_id: str, role: Literal["in", "out"], tensors: Sequence[Tensor]) -> None:
        self._prefix = f"kernelmill:tensor:{job_id}:{role}:"
        self._tensors = tensors
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self.is_inline = self.nbytes <= INLINE_BYTES

    def keys(self) -> list[str]:
        count = sum(-(-tensor.nbytes // CHUNK_BYTES) for tensor in self._tensors)
        return [] if self.is_inline else [f"{self._prefix}{index}" for index in range(count)]

    def send(self, client: Any, arrays: Sequence[Array], deadline: Deadline) -> list[memoryview]:
        """Store the chunks, or else return the bytes that belong in the message."""
        if self.is_inline:
            return [raw_bytes(array) for array in arrays]
        for key, chunk in zip(self.keys(), _chunks(arrays), strict=True):
            deadline.check()
            client.set(key, chunk, px=expiry_ms(deadline))
        return []

    def receive(self, client: Any, inline: memoryview, deadline: Deadline) -> list[Array]:
        """Every byte is written or it raises, as the arrays' memory has served other requests."""
        arrays = [pool.allocate(x.shape or (), NUMPY_DTYPES[x.dtype]) for x in self._tensors]
        if self.is_inline:
            if len(inline) != self.nbytes:
                raise JobLostError("its tensors arrived with the wrong size")
            Filler(map(raw_bytes, arrays)).feed(inline)
            return arrays
        for key, chunk in zip(self.keys(), _chunks(arrays), strict=True):
            deadline.check()
            stored = client.getdel(key)
            if stored is None or len(stored) != len(chunk):
                raise JobLostError("its tensors were gone from Redis")
            chunk[:] = stored
        return arrays


def expiry_ms(deadline: Deadline) -> int:
    """A little past the deadline, so that a job that runs out of time is never taken for lost."""
    return round((max(deadline.seconds_left, 0) + 1) * 1000)


def _chunks(arrays: Sequence[Array]) -> Iterator[memoryview]:
    return itertools.chain.from_iterable(
        [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
        for data in map(raw_bytes, arrays)
    )
