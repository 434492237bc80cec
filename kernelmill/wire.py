"""The binary framing of the Open Inference Protocol: JSON, then each tensor's raw bytes."""

import collections
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from kernelmill.arrays import Array

MEDIA_TYPE = "application/octet-stream"
HEADER_LENGTH = "Inference-Header-Content-Length"

# A chunk is small enough to stay in the processor's cache on its way through a socket.
CHUNK_BYTES = 2**20


class FramingError(ValueError):
    """A body's length is not what its JSON describes."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype with a canonical name."""
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def raw_bytes(array: Array) -> memoryview:
    """A dense array's own memory. Kernelmill runs on little-endian machines only."""
    return array.reshape(-1).view(np.uint8).data


def chunks_of(data: memoryview, size: int = CHUNK_BYTES) -> Iterator[memoryview]:
    return (data[start : start + size] for start in range(0, len(data), size))


class Frame:
    """A body to send. It refers to the arrays, which must be dense, and copies no large one."""

    def __init__(self, header: Mapping[str, Any] | bytearray, arrays: Sequence[Array]) -> None:
        text = header if isinstance(header, bytearray) else json.dumps(header).encode()
        self._parts = [memoryview(text), *map(raw_bytes, arrays)]
        self.nbytes = sum(map(len, self._parts))
        self.http_headers = {
            "Content-Type": MEDIA_TYPE,
            "Content-Length": str(self.nbytes),
            HEADER_LENGTH: str(len(self._parts[0])),
        }

    def __iter__(self) -> Iterator[bytes | memoryview]:
        """The body in chunks, any number of times."""
        if self.nbytes <= 2**16:  # One write costs less than several.
            yield b"".join(self._parts)
            return
        for part in self._parts:
            yield from chunks_of(part)


class Filler:
    """Copies a stream of chunks straight into the buffers that its bytes belong in."""

    def __init__(self, buffers: Iterable[memoryview]) -> None:
        self._unfilled = collections.deque(filter(len, buffers))

    @property
    def missing_bytes(self) -> int:
        return sum(map(len, self._unfilled))

    def feed(self, chunk: bytes | memoryview) -> memoryview:
        """Take what fits, and return what is left over."""
        rest = memoryview(chunk)
        while rest and self._unfilled:
            buffer = self._unfilled.popleft()
            count = min(len(buffer), len(rest))
            buffer[:count] = rest[:count]
            rest = rest[count:]
            if count < len(buffer):
                self._unfilled.appendleft(buffer[count:])
        return rest


def read_answer(header_length: int, chunks: Iterable[bytes]) -> tuple[dict[str, Any], list[Array]]:
    """A framed answer's JSON, and as writable arrays the outputs that were not kept."""
    stream = iter(chunks)
    text = bytearray(header_length)
    rest = _fill([memoryview(text)], stream)
    header = json.loads(text)
    sent = [one for one in header["outputs"] if "tensor" not in one]
    outputs = [np.empty(one["shape"], numpy_dtype(one["dtype"])) for one in sent]
    if _fill(map(raw_bytes, outputs), itertools.chain([rest], stream)) or any(stream):
        raise FramingError("the answer is longer than its JSON describes")
    return header, outputs


def _fill(buffers: Iterable[memoryview], chunks: Iterator[bytes | memoryview]) -> memoryview:
    filler = Filler(buffers)
    for chunk in chunks:
        rest = filler.feed(chunk)
        if not filler.missing_bytes:
            return rest
    raise FramingError(f"the answer ends {filler.missing_bytes:,} bytes early")
