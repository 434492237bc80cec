"""Blobs: files that are named by the SHA-256 of their content, and mapped into memory."""

import ctypes
import hashlib
import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from kernelmill.arrays import Array

# A process may have only some 65,000 mappings, so small files are read instead.
_MAPPED_BYTES = 2**16

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def move_to_blob(path: Path, folder: Path) -> str:
    digest = digest_of(path)
    path.replace(folder / digest)
    return digest


def write_blob(chunks: Iterable[bytes | memoryview], folder: Path) -> str:
    digest, partial = hashlib.sha256(), folder / "partial"
    with partial.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
    partial.replace(folder / digest.hexdigest())
    return digest.hexdigest()


def map_file(file: Path | int) -> Array:
    """A path's or a descriptor's bytes, read-only. They outlive the file's removal.

    Python's own mmap holds a descriptor for each mapping, and a model has thousands of weights.
    """
    with open(file, "rb") as opened:
        size = os.fstat(opened.fileno()).st_size
        if size < _MAPPED_BYTES:
            return np.frombuffer(os.pread(opened.fileno(), size, 0), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, opened.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


def lent(whole: Array | None, part: Array) -> Array:
    """A view of part of a file from `map_file`, whose pages leave memory when the view dies.

    A weight that was read only to be packed then takes no room beside its packed copy.
    """
    view, source = part.view(), None if whole is None else whole.base
    if isinstance(source, memoryview) and isinstance(source.obj, ctypes.Array):
        start = part.ctypes.data - part.ctypes.data % mmap.PAGESIZE
        size = part.ctypes.data + part.nbytes - start
        # The mapping is an argument, so that it is still there when this is called.
        weakref.finalize(view, _drop_pages, source, start, size).atexit = False
    return view


def _drop_pages(_mapping: memoryview, start: int, size: int) -> None:
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
