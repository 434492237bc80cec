"""Blobs: files that are named by the SHA-256 of their content, and mapped into memory."""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import io
import mmap
import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from kernelmill.arrays import Array
from kernelmill.wire import CHUNK_BYTES
from service.errors import UnavailableError

DIGEST_PATTERN = r"[0-9a-f]{64}"

# A process may have only some 65,000 mappings, so small files are read instead.
_MAPPED_BYTES = 2**16

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class DamagedBlobError(UnavailableError):
    """Its one argument is the blob's name."""

    def __str__(self) -> str:
        return f"the store's blob {self.args[0]} is damaged; upload the model again"


def digest_of(path: Path) -> str:
    with open_regular(path) as file:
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


def open_regular(file: Path | int) -> io.BufferedReader:
    """Open a regular file. Anything else in its place is damage, and a pipe would block."""
    descriptor = file if isinstance(file, int) else os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise DamagedBlobError(Path(str(file)).name)
    return open(descriptor, "rb")


def map_file(file: Path | int) -> Array:
    """A path's or a descriptor's bytes, read-only. They outlive the file's removal.

    Touching them kills the process if the file has been truncated, so a service uses `copy_mapped`.
    Python's own mmap holds a descriptor for each mapping, and a model has thousands of weights.
    """
    with open_regular(file) as opened:
        size = os.fstat(opened.fileno()).st_size
        if size < _MAPPED_BYTES:
            return np.frombuffer(os.pread(opened.fileno(), size, 0), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, opened.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


def mapped_chunks(part: Array) -> Iterator[Array]:
    """A slice of what `map_file` gave, in chunks whose pages leave memory once they are used."""
    owner = part
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    is_mapped = isinstance(owner.base, memoryview) and isinstance(owner.base.obj, ctypes.Array)
    for start in range(0, part.size, CHUNK_BYTES):
        yield (chunk := part[start : start + CHUNK_BYTES])
        if is_mapped:
            # The system maps a page's neighbours with it, some of which have just been dropped.
            first = max(chunk.ctypes.data - 2 * CHUNK_BYTES, owner.ctypes.data)
            first -= first % mmap.PAGESIZE
            _libc.madvise(first, chunk.ctypes.data + chunk.size - first, mmap.MADV_DONTNEED)


def digest_of_mapped(part: Array) -> str:
    digest = hashlib.sha256()
    for chunk in mapped_chunks(part):
        digest.update(chunk.data)
    return digest.hexdigest()


def copy_mapped(part: Array, target: memoryview) -> Iterator[memoryview]:
    """Copy a slice of what `map_file` gave, giving each piece of `target` as it is filled.

    It ends early where the file now ends, or cannot be read. The bytes go through a pipe, since a
    system call that meets such a page fails with EFAULT, where our own read would raise SIGBUS.
    """
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)
        with contextlib.suppress(AttributeError, OSError):  # A small pipe only takes more calls.
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
        for chunk in mapped_chunks(part):
            source = chunk.data
            while source:
                size = os.write(writer, source)
                yield target[: os.readv(reader, [target[:size]])]
                source, target = source[size:], target[size:]
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
    finally:
        os.close(reader)
        os.close(writer)
