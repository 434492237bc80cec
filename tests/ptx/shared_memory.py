"""Shared memory, with the checks for races that a GPU does not make.

Lanes run in step here, which would hide a missing barrier. So it is a fault for a thread to touch
what another has written, or to write what another has read, with no barrier between. It is also a
fault to touch the destination of an asynchronous copy before its thread has waited for it.
"""

from typing import NamedTuple

import numpy as np

from tests.ptx.errors import KernelFault
from tests.ptx.memory import as_rows, row_numbers
from tests.ptx.values import U8, WARP, poisoned

# A grain's mark is a thread's number or one of these. The last two have a warp's number added:
# several of its threads, and any of its threads before the warp's own last barrier.
_NOBODY, _SEVERAL_WARPS, WHOLE_WARP, _SYNCED_WARP = -1, -2, 1024, 2048
_MOST_UNMARKED_LOADS = 256


class Access(NamedTuple):
    """One instruction's accesses: for each lane, a row of `size` bytes and who touches it."""

    rows: np.ndarray
    threads: np.ndarray
    size: int
    # The offsets that it spans in any block.
    low: int
    high: int

    def of(self, lanes):
        return self._replace(rows=self.rows[lanes], threads=self.threads[lanes])


class SharedMemory:
    """That of a batch of blocks, with who has touched each grain since the last barrier."""

    def __init__(self, blocks, size, grain):
        self._size = size
        self._stride = -(-size // 32) * 32
        self._grain = grain
        self._bytes = poisoned(blocks * self._stride, U8)
        self._writer, self._reader = np.full((2, blocks, self._stride // grain), _NOBODY, np.int16)
        self._in_flight = np.zeros(self._writer.shape, bool)
        self._has_writers = self._has_readers = self._has_copies = False
        # Most loads meet no store before the next barrier, so they are marked only when one nears.
        self._unmarked_loads = []

    def locate(self, blocks, threads, offsets, size):
        rows, last = row_numbers(offsets, size, self._size, "shared memory")
        rows = blocks * (self._stride // size) + rows
        return Access(rows, threads[:, None], size, int(offsets.min()), last + size)

    def barrier(self, blocks=None):
        """For the numbered blocks, or for all."""
        if blocks is not None:
            self._mark_loads(0, self._size)
            self._writer[blocks] = self._reader[blocks] = _NOBODY
            return
        for owners, is_used in (self._writer, self._has_writers), (self._reader, self._has_readers):
            if is_used:
                owners.fill(_NOBODY)
        self._unmarked_loads, self._has_writers, self._has_readers = [], False, False

    def warp_barrier(self, blocks, threads):
        self._mark_loads(0, self._size)
        is_here = np.zeros((len(self._writer), WARP + 1), bool)  # The last is for no one warp.
        is_here[blocks, threads // WARP] = True
        for marks in (self._writer, self._reader):
            warps = _warps(marks)
            np.copyto(marks, _SYNCED_WARP + warps, where=np.take_along_axis(is_here, warps, 1))

    def load(self, access, dtype):
        self._check_landed(access)
        if self._has_writers and self._belongs_to_others(self._writer, access).any():
            raise KernelFault("race: a load of shared memory that another thread has just written")
        self._unmarked_loads.append(access)
        if len(self._unmarked_loads) > _MOST_UNMARKED_LOADS:
            self._mark_loads(0, self._size)
        return as_rows(self._bytes, dtype, access.size // dtype.itemsize).take(access.rows, axis=0)

    def store(self, access, values):
        self._check_landed(access)
        self._mark_loads(access.low, access.high)
        cells = as_rows(self._bytes, values.dtype, values.shape[1])
        cells[access.rows] = values
        if (
            (cells.take(access.rows, axis=0) != values).any()
            or (self._has_writers and self._belongs_to_others(self._writer, access).any())
            or (self._has_readers and self._belongs_to_others(self._reader, access).any())
        ):
            raise KernelFault("race: a store to shared memory that another thread has just used")
        self._mark_written(access)

    def start_copy(self, access, values):
        self.store(access, values)
        self._grains(self._in_flight, access)[access.rows] = self._has_copies = True

    def finish_copy(self, access):
        """It counts as written now, so other threads need a barrier after the wait."""
        self._grains(self._in_flight, access)[access.rows] = False
        self._mark_written(access)

    def _grains(self, marks, access):
        return marks.reshape(-1, access.size // self._grain)

    def _belongs_to_others(self, marks, access):
        owners = self._grains(marks, access).take(access.rows, axis=0)
        return _are_others(owners, access.threads)

    def _check_landed(self, access):
        if self._has_copies and self._grains(self._in_flight, access).take(access.rows, 0).any():
            raise KernelFault("race: shared memory is used while a copy to it is in flight")

    def _mark_written(self, access):
        self._grains(self._writer, access)[access.rows] = access.threads
        self._has_writers = True

    def _mark_loads(self, low, high):
        loads, self._unmarked_loads = self._unmarked_loads, []
        for load in loads:
            if load.high <= low or load.low >= high:
                self._unmarked_loads.append(load)
                continue
            self._mark_load(load)

    def _mark_load(self, load):
        reader, warps = self._grains(self._reader, load), _warps(load.threads)
        before = reader.take(load.rows, axis=0)
        reader[load.rows] = load.threads
        after = reader.take(load.rows, axis=0)
        lanes, grains = np.nonzero(_are_others(before, load.threads) | (after != load.threads))
        reader[load.rows[lanes], grains] = WHOLE_WARP + warps[lanes, 0]
        crosses = (before != _NOBODY) & (_warps(before) != warps) | (_warps(after) != warps)
        lanes, grains = np.nonzero(crosses)
        reader[load.rows[lanes], grains] = _SEVERAL_WARPS
        self._has_readers = True


def _warps(marks):
    """The warp that each mark names, or -1."""
    return np.where(marks < WHOLE_WARP, marks // WARP, marks % WARP)


def _are_others(owners, threads):
    return (owners != _NOBODY) & (owners != threads) & (owners != _SYNCED_WARP + _warps(threads))
