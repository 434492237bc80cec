import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from service.devices.buffers import POOLED_BYTES, Arena, BufferPool

BYTE = np.dtype(np.uint8)


def test_memory_is_reused_only_after_its_last_view_dies():
    pool = BufferPool()
    array = pool.allocate((2, POOLED_BYTES), BYTE)
    address, view = array.ctypes.data, memoryview(array[1, 5:])
    del array
    other = pool.allocate((2, POOLED_BYTES), BYTE)
    assert other.ctypes.data != address
    del view
    assert pool.allocate((POOLED_BYTES,), np.dtype(np.int16)).ctypes.data == address


def test_idle_memory_is_bounded():
    pool = BufferPool(idle_limit_bytes=3 * POOLED_BYTES)
    arrays = [pool.allocate((POOLED_BYTES,), BYTE) for _ in range(8)]
    for index in range(8):
        arrays[index].fill(1)
    arrays.clear()
    # Fresh pages are zero, so the ones tell which blocks were kept.
    arrays = [pool.allocate((POOLED_BYTES,), BYTE) for _ in range(8)]
    assert sum(array[0] for array in arrays) == 3


def test_threads_never_share_a_block():
    pool = BufferPool()

    def keeps_its_bytes(mark):
        array = pool.allocate((POOLED_BYTES,), BYTE)
        array.fill(mark % 256)
        return (array == mark % 256).all()

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(keeps_its_bytes, range(2000)))


def test_an_arena_gives_back_only_the_pages_of_the_arrays_that_die():
    arrays = [np.full(size, number + 1, np.uint8) for number, size in enumerate([2**21 + 5] * 3)]
    arena = Arena(x.nbytes for x in arrays)
    first, second, third = map(arena.moved_in, arrays)
    block, view, start = second.base, third[1:], first.nbytes + -first.nbytes % mmap.PAGESIZE
    assert first.base is block
    assert block[start] == 2
    del second, third
    assert (np.unique(first).tolist(), block[start], np.unique(view).tolist()) == ([1], 0, [3])
