"""What the host's set-ups have made of a stored model's weights, kept for later processes."""

import hashlib
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from compiler.request import Shape
from kernel_cache import arrays
from kernel_cache.folder_store import FolderStore
from kernelmill.arrays import Array
from kernelmill.wire import raw_bytes
from service.devices.buffers import aligned, pool

# A smaller weight is packed again sooner than its file could be opened.
LEAST_BYTES = 2**15
# A model over this share of the folder's cap would push its own first weights out with its last.
_MOST_SHARE = 3 / 4

Digests = tuple[str, ...]


class PackedWeights:
    def __init__(self, store: FolderStore) -> None:
        self._store = store

    def read(self, digests: Digests, dtype: np.dtype[Any], shape: Shape) -> Array | None:
        array = aligned(pool.allocate(shape, dtype))
        return array if arrays.read_into(self._store, _key(digests), raw_bytes(array)) else None

    def write_soon(self, made: Mapping[Digests, Array], all_bytes: int) -> None:
        """Write them in the background. `all_bytes` is what their whole model needs."""

        def write() -> None:
            for digests, array in made.items():
                arrays.write(self._store, _key(digests), raw_bytes(array))

        if made and all_bytes <= self._store.limit_bytes * _MOST_SHARE:
            threading.Thread(target=write, name="packed weights").start()


def _key(digests: Digests) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()
