"""Large arrays in the cache's folder, read straight into the memory that will hold them.

A file is the array's bytes and then a CRC-32 of its key and those. Only its owner can write to the
folder, so the checksum need only show damage. SHA-256 would take as long as making the array again.
"""

import contextlib
import zlib

from kernel_cache.folder_store import BULKY, FolderStore
from kernel_cache.store import StoreError

_CHECKSUM_BYTES = 4
# A piece is checksummed while it is still in the processor's cache.
_PIECE_BYTES = 2**19


def read_into(store: FolderStore, key: str, target: memoryview) -> bool:
    """Fill the target with what was written under that key, and say whether that succeeded."""
    with contextlib.suppress(StoreError), store.opened(BULKY + key) as file:
        if file is None:
            return False
        checksum = zlib.crc32(key.encode())
        for start in range(0, len(target), _PIECE_BYTES):
            piece = target[start : start + _PIECE_BYTES]
            if file.readinto(piece) != len(piece):
                return False
            checksum = zlib.crc32(piece, checksum)
        return file.read(_CHECKSUM_BYTES + 1) == checksum.to_bytes(_CHECKSUM_BYTES)
    return False


def write(store: FolderStore, key: str, source: memoryview) -> None:
    checksum = zlib.crc32(source, zlib.crc32(key.encode()))
    with contextlib.suppress(StoreError):
        store.put(BULKY + key, source, checksum.to_bytes(_CHECKSUM_BYTES))
