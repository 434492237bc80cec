"""Arrays that lie against a page that cannot be read, so that a stray access ends the process."""

import ctypes
import math
import mmap

import numpy as np

_PAGE = mmap.PAGESIZE


def fenced(shape, dtype, at_end):
    size = math.prod(shape) * dtype.itemsize
    room = -(-size // _PAGE) * _PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), np.uint8)
    for offset in (0, _PAGE + room):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(_PAGE), 0) == 0
    start = _PAGE + (room - size if at_end else 0)
    memory[start : start + size] = 0xA5
    return memory[start : start + size].view(dtype).reshape(shape)
