"""One kernel as one checksummed value. It holds data only: nothing in it is ever evaluated."""

import hashlib
import json
import struct
from dataclasses import dataclass
from typing import Any

FORMAT = 1

# These are the sizes of the metadata and of the PTX. The binary takes the rest.
_SIZES = struct.Struct("<II")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class DamagedEntryError(ValueError):
    """The bytes are not what was stored under this id."""


@dataclass(frozen=True)
class Entry:
    id: str
    binary: bytes
    ptx: str
    metadata: dict[str, Any]

    @property
    def nbytes(self) -> int:
        """About what the entry takes in memory."""
        return len(self.binary) + len(self.ptx) + 2048

    def encode(self) -> bytes:
        metadata, ptx = json.dumps(self.metadata).encode(), self.ptx.encode()
        body = b"".join([_SIZES.pack(len(metadata), len(ptx)), metadata, ptx, self.binary])
        return _checksum(self.id, body) + body

    @classmethod
    def decode(cls, kernel_id: str, value: bytes) -> "Entry":
        checksum, body = value[:_CHECKSUM_BYTES], value[_CHECKSUM_BYTES:]
        if checksum != _checksum(kernel_id, body):
            raise DamagedEntryError(kernel_id)
        metadata_size, ptx_size = _SIZES.unpack_from(body)
        ptx_start = _SIZES.size + metadata_size
        return cls(
            id=kernel_id,
            binary=body[ptx_start + ptx_size :],
            ptx=body[ptx_start : ptx_start + ptx_size].decode(),
            metadata=json.loads(body[_SIZES.size : ptx_start]),
        )


def _checksum(kernel_id: str, body: bytes) -> bytes:
    """It covers the id too, so that a sound entry under the wrong key counts as damaged."""
    return hashlib.sha256(f"{FORMAT}:{kernel_id}\0".encode() + body).digest()
