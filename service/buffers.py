"""Arrays on reused memory. Fresh pages take longer to fault in than most kernels to fill them."""

import collections
import contextlib
import math
import mmap
import threading
import weakref
from typing import Any

import ml_dtypes
import numpy as np

from compiler.dtypes import DTYPES
from compiler.request import Shape
from service.devices.base import Array

NUMPY_DTYPES: dict[Any, np.dtype[Any]] = {
    dtype: np.dtype(getattr(ml_dtypes, dtype.name, dtype.name)) for dtype in DTYPES
}

# Below this size malloc reuses memory by itself. From it up, arrays start on a page boundary.
POOLED_BYTES = 128 * 1024
_HUGE_PAGE = 2 * 1024 * 1024


class BufferPool:
    """Hands out uninitialised arrays, and takes their memory back when the last view of it dies.

    Whoever allocates must write every byte: the memory holds what its last user left.
    """

    def __init__(self, idle_limit_bytes: int = 512 * 1024 * 1024) -> None:
        self.idle_limit_bytes = idle_limit_bytes
        self._idle: collections.deque[mmap.mmap] = collections.deque()
        # Reentrant, because the garbage collector can return a block from inside `_take`.
        self._lock = threading.RLock()

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        count = math.prod(shape)
        if count * dtype.itemsize < POOLED_BYTES:
            return np.empty(shape, dtype)
        block = self._take(_rounded_up(count * dtype.itemsize))
        owner = np.frombuffer(block, dtype, count)
        weakref.finalize(owner, self._give_back, block).atexit = False
        return owner.reshape(shape)

    def _take(self, size: int) -> mmap.mmap:
        with self._lock:
            for block in reversed(list(self._idle)):
                if len(block) == size and block in self._idle:
                    self._idle.remove(block)
                    return block
            # Idle blocks of other sizes make room, so that they never add to the peak.
            self._trim(
                sum(map(len, list(self._idle))) - size if size > 32 * _HUGE_PAGE else math.inf
            )
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages to ask for.
            block.madvise(mmap.MADV_HUGEPAGE)
        return block

    def _give_back(self, block: mmap.mmap) -> None:
        if len(block) <= self.idle_limit_bytes:
            with self._lock:
                self._idle.append(block)
                self._trim(self.idle_limit_bytes)

    def _trim(self, keep_bytes: float) -> None:
        while self._idle and (len(self._idle) > 64 or sum(map(len, list(self._idle))) > keep_bytes):
            self._idle.popleft()


def _rounded_up(size: int) -> int:
    """Sizes that differ by little share a class, and large ones are whole huge pages."""
    step = min(1 << size.bit_length() - 3, _HUGE_PAGE) if size < _HUGE_PAGE else _HUGE_PAGE
    return -(-size // step) * step


pool = BufferPool()
