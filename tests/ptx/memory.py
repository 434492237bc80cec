"""Global memory, with the checks that a GPU does not make."""

import itertools
import mmap
import weakref

import numpy as np

from tests.ptx.errors import KernelFault
from tests.ptx.values import POISON, U8, poisoned

# An address is an allocation's number above its offset, so no overrun lands in a neighbour.
_OFFSET_BITS = 44
_SPARSE_BYTES = 1 << 26
_MAP_NORESERVE = 0x4000


def _zeros(size):
    """Of a huge array, only the pages that are touched take memory."""
    if size < _SPARSE_BYTES:
        return np.zeros(size, U8)
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE), U8)


def as_rows(data, dtype, count):
    """The bytes as rows of `count` elements: an aligned access is one whole row."""
    return data[: len(data) - len(data) % (count * dtype.itemsize)].view(dtype).reshape(-1, count)


def row_numbers(offsets, size, limit, where):
    """The rows that accesses of `size` bytes touch, and the largest offset."""
    if int(np.bitwise_or.reduce(offsets)) & size - 1:
        raise KernelFault(f"misaligned access of {size} bytes in {where}")
    if (last := int(offsets.max())) + size > limit:
        raise KernelFault(
            f"out of bounds: {size} bytes at offset {last} of {where}, which has {limit}"
        )
    return (offsets >> size.bit_length() - 1).astype(np.intp), last


class Allocation:
    """A buffer in global memory. What nobody has written reads as poison."""

    def __init__(self, address, size):
        self.address = address
        self.size = size
        self.is_input = self._was_filled = False
        self._bytes = _zeros(size)  # XORed with the poison, so untouched pages need no filling
        self._written = _zeros(size)

    def write(self, data, offset=0):
        """Copy an array in from the host. From then on kernels may only read it, unless cleared."""
        raw = np.ascontiguousarray(data).reshape(-1).view(U8)
        span = self._span(offset, len(raw))
        self._bytes[span] = raw ^ POISON
        self._written[span] = 0xFF
        self.is_input = not self._was_filled

    def fill(self, byte, size, offset=0):
        """Set bytes on the device, which kernels may then overwrite."""
        span = self._span(offset, size)
        self._bytes[span], self._written[span] = byte ^ POISON, 0xFF
        self._was_filled = True

    def read(self, dtype, count, offset=0):
        """Copy elements out to the host. Every byte of them must have been written."""
        span = self._span(offset, count * np.dtype(dtype).itemsize)
        if not self._written[span].all():
            first = offset + int(self._written[span].argmin())
            raise KernelFault(f"byte {first} of a buffer of {self.size} was never written")
        return (self._bytes[span] ^ POISON).view(dtype)

    def _span(self, offset, size):
        if offset + size > self.size:
            raise KernelFault(f"a copy of {size} bytes at {offset} overruns {self.size} bytes")
        return slice(offset, offset + size)

    def load(self, offsets, dtype, count):
        rows, _ = row_numbers(offsets, count * dtype.itemsize, self.size, "a global buffer")
        return as_rows(self._bytes, dtype, count).take(rows, axis=0) ^ poisoned(1, dtype)

    def store(self, offsets, values):
        if self.is_input:
            raise KernelFault("a store to an input or a constant")
        dtype, count = values.dtype, values.shape[1]
        rows, _ = row_numbers(offsets, count * dtype.itemsize, self.size, "a global buffer")
        cells, stored = as_rows(self._bytes, dtype, count), values ^ poisoned(1, dtype)
        cells[rows] = stored
        if (cells.take(rows, axis=0) != stored).any():
            raise KernelFault("race: two threads store different values at one global address")
        as_rows(self._written, dtype, count)[rows] = np.iinfo(dtype).max


class GlobalMemory:
    """An allocation lives as long as someone holds it; its address is never used again."""

    def __init__(self):
        self._numbers = itertools.count(1)
        self._live = weakref.WeakValueDictionary()

    def allocate(self, size):
        number = next(self._numbers)
        allocation = self._live[number] = Allocation(number << _OFFSET_BITS, size)
        return allocation

    @property
    def live(self):
        return list(self._live.values())

    def find(self, address):
        if (allocation := self._live.get(address >> _OFFSET_BITS)) is None:
            raise KernelFault(f"out of bounds: address {address:#x} is in no live buffer")
        return allocation

    def load(self, addresses, dtype, count, note=lambda allocation: None):
        """A row of `count` elements for each address. `note` is told each buffer that is read."""
        rows = np.empty((len(addresses), count), dtype)
        for allocation, lanes, offsets in self.split(addresses):
            rows[lanes] = allocation.load(offsets, dtype, count)
            note(allocation)
        return rows

    def split(self, addresses):
        """Each allocation that the addresses fall in, with the lanes and their offsets."""
        numbers = addresses >> _OFFSET_BITS
        offsets = addresses & (1 << _OFFSET_BITS) - 1
        if (numbers == numbers[0]).all():
            return [(self.find(int(addresses[0])), slice(None), offsets)]
        groups = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
        return [(self.find(int(addresses[lanes[0]])), lanes, offsets[lanes]) for lanes in groups]
