from concurrent.futures import ThreadPoolExecutor

import numpy as np

from service.devices.buffers import POOLED_BYTES, BufferPool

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
