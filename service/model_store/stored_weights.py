"""A stored model's weights, which are copied out of their blobs and checked on every read.

A blob's file may change at any time. So no device, worker or export is given the file's own pages,
only a private copy whose SHA-256 has been compared with the weight's.
"""

import contextlib
import hashlib
import math
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from compiler.request import Shape
from kernelmill.arrays import Array
from kernelmill.wire import raw_bytes
from service.devices.buffers import allocate_transient
from service.model_store.blobs import DamagedBlobError, copy_mapped, map_file

# A weight that decides a plan is read on every request, so those under this size are kept.
_KEPT_BYTES = 2**16


class OpenBlob:
    """The mapping keeps a blob's bytes for requests in flight, even if the blob is deleted."""

    def __init__(self, path: Path, mapped: Array | None = None) -> None:
        self.path = path
        self.mapped = map_file(path) if mapped is None else mapped


class Span(NamedTuple):
    blob: OpenBlob
    offset: int
    digest: str


class WeightReader:
    """Thread-safe. Callers that overlap share one copy. A bad blob's name goes into `damaged`."""

    def __init__(self, span: Span, dtype: np.dtype[Any], shape: Shape, damaged: set[str]) -> None:
        self._span, self._dtype, self._shape, self._damaged = span, dtype, shape, damaged
        self._nbytes = math.prod(shape) * dtype.itemsize
        self._lock = threading.Lock()
        self._last: weakref.ref[Array] | None = None
        self._kept: Array | None = None

    def __call__(self) -> Array:
        with self._lock:
            if (array := self._last() if self._last else None) is None:
                array = self._read()
                self._last = weakref.ref(array)
                self._kept = array if self._nbytes < _KEPT_BYTES else None
            return array

    def _read(self) -> Array:
        blob = self._span.blob
        array = allocate_transient(self._shape, self._dtype)
        if not self._fill(array, blob.mapped):
            # An upload or a backup may have put a sound file in place of the one that is mapped.
            with contextlib.suppress(OSError, DamagedBlobError):
                blob.mapped = map_file(blob.path)
            if not self._fill(array, blob.mapped):
                self._damaged.add(blob.path.name)
                raise DamagedBlobError(blob.path.name)
        array.flags.writeable = False
        return array

    def _fill(self, array: Array, mapped: Array) -> bool:
        _, offset, expected = self._span
        digest = hashlib.sha256()
        for chunk in copy_mapped(mapped[offset : offset + self._nbytes], raw_bytes(array)):
            digest.update(chunk)
        return digest.hexdigest() == expected
