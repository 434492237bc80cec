"""Arrays on reused memory. Fresh pages take longer to fault in than most kernels to fill them."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from compiler.plan import Tensor
from compiler.request import Shape
from kernelmill.arrays import Array
from service.numbers import NUMPY_DTYPES
from service.system.resources import usable_memory

# Below this size malloc reuses memory by itself. From it up, arrays start on a page boundary.
POOLED_BYTES = 128 * 1024
_CACHE_LINE = 64
_HUGE_PAGE = 2 * 1024 * 1024
_LARGE = 64 * 1024 * 1024
_MOST_IDLE = 128
_IDLE_BYTES = 512 * 1024 * 1024


class BufferPool:
    """Hands out uninitialised arrays, and takes their memory back when the last view of it dies.

    Whoever allocates must write every byte: the memory holds what its last user left.
    """

    def __init__(self, idle_limit_bytes: int = _IDLE_BYTES) -> None:
        self.idle_limit_bytes = idle_limit_bytes
        self._lent: dict[int, tuple[weakref.ref[Array], mmap.mmap]] = {}
        # The oldest comes first. Each change is one list operation, as a lock could deadlock: the
        # garbage collector can return a block in the middle of any code, this class's too.
        self._idle: list[mmap.mmap] = []

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < POOLED_BYTES:
            return np.empty(shape, dtype)
        block = self._take(_rounded_up(size), size)
        owner = np.ndarray(shape, dtype, block)  # Every view of it keeps it alive.
        watch = weakref.ref(owner, self._give_back)
        self._lent[id(watch)] = watch, block
        return owner

    def allocate_for(self, tensors: Iterable[Tensor]) -> list[Array]:
        return [self.allocate(x.shape or (), NUMPY_DTYPES[x.dtype]) for x in tensors]

    def release(self, nbytes: int) -> None:
        """Give the system back about this much idle memory, the oldest first."""
        self._trim(sum(map(len, self._idle)) - nbytes)

    def _take(self, size: int, used: int) -> mmap.mmap:
        for block in self._idle[::-1]:
            if len(block) == size:
                try:
                    self._idle.remove(block)
                except ValueError:
                    continue  # Another thread has taken it.
                return block
        if size > _LARGE:
            # Idle blocks of other sizes make room, so that they do not add to the peak.
            self.release(size)
        return _mapped(size, used)

    def _give_back(self, watch: weakref.ref[Array]) -> None:
        _, block = self._lent.pop(id(watch))
        if len(block) <= self.idle_limit_bytes:
            self._idle.append(block)
            self._trim(self.idle_limit_bytes)

    def _trim(self, keep_bytes: int) -> None:
        while len(self._idle) > _MOST_IDLE or sum(map(len, self._idle)) > max(0, keep_bytes):
            del self._idle[:1]


class Arena:
    """Room on huge pages for arrays that last, such as a model's packed weights. Thread-safe.

    On pages of their own, most of a model's weights would be too small to fill huge ones, and a
    stream of reads would wait for an address's translation every few microseconds.
    """

    def __init__(self, sizes: Iterable[int]) -> None:
        """`sizes` are those of the arrays to come, in bytes."""
        total = sum(map(self._room_for, sizes))
        self._block = _mapped(_rounded_up(total), total) if total >= 2 * _HUGE_PAGE else None
        self._used, self._lock = 0, threading.Lock()

    @staticmethod
    def _room_for(nbytes: int) -> int:
        """Small arrays would waste much of their last page, and large ones need no help."""
        is_wanted = 8 * mmap.PAGESIZE <= nbytes < 16 * _HUGE_PAGE
        return nbytes + -nbytes % mmap.PAGESIZE if is_wanted else 0

    def moved_in(self, array: Array) -> Array:
        """A copy here, whose pages are freed when it dies, or the array if that gains nothing."""
        if self._block is None or not (room := self._room_for(array.nbytes)):
            return array
        with self._lock:
            start, self._used = self._used, self._used + room
        copy = np.ndarray(array.shape, array.dtype, self._block, start)
        copy[...] = array
        weakref.finalize(copy, self._block.madvise, mmap.MADV_DONTNEED, start, room).atexit = False
        return copy


def _mapped(size: int, used: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages to ask for.
        # A last one that is partly used would take memory for all of it.
        block.madvise(mmap.MADV_HUGEPAGE, 0, used - used % _HUGE_PAGE)
    return block


def aligned(array: Array) -> Array:
    """The array, or a copy that starts on a cache line: a load across two takes twice as long."""
    if array.ctypes.data % _CACHE_LINE == 0:
        return array
    memory = np.empty(array.nbytes + _CACHE_LINE, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _CACHE_LINE)
    copy[...] = array
    return copy


def corner_of(array: Array, shape: Shape) -> Array:
    """The first elements along each axis, in an array that does not keep the others' memory."""
    if shape == array.shape:
        return array
    corner = pool.allocate(shape, array.dtype)
    corner[...] = array[tuple(map(slice, shape))]
    return corner


def _rounded_up(size: int) -> int:
    """A block's size. Sizes that differ by little share one, and large ones fill huge pages."""
    step = 1 << size.bit_length() - 3 if size < _HUGE_PAGE else _HUGE_PAGE
    return -(-size // step) * step


pool = BufferPool(min(_IDLE_BYTES, usable_memory() // 8))
_unpooled = BufferPool(idle_limit_bytes=0)


def allocate_transient(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An aligned array that leaves no idle memory behind, as for a weight that is read once."""
    return aligned(_unpooled.allocate(shape, dtype))
