"""An engine's large weights, in a temporary file that has no name.

A device reads each of them once, and keeps it or its packed form. So a model then takes about its
file's size in memory, and not twice that.
"""

import functools
import math
import os
import secrets
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.request import Shape
from kernelmill.arrays import Array
from kernelmill.wire import raw_bytes
from service.devices.buffers import allocate_transient
from service.executor.weights import Weight
from service.models.model import as_weight

# A smaller model stays in memory, which saves a moment when it is loaded.
_LEAST_MODEL_BYTES = 16 * 2**20
# A weight that decides a plan is read on every request, so those under this size stay too.
_LEAST_WEIGHT_BYTES = 4096


class _File:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it is open while the model lives)
        weakref.finalize(self, self._file.close)

    def reader(self, array: Array) -> Callable[[], Array]:
        offset = self._file.tell()
        self._file.write(raw_bytes(array))
        self._file.flush()
        return functools.partial(self._read, offset, array.shape, array.dtype)

    def _read(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        array = allocate_transient(shape, dtype)
        left = raw_bytes(array)
        while left:
            if not (count := os.preadv(self._file.fileno(), [left], offset)):
                raise OSError("the temporary file that holds a model's weights ends early")
            left, offset = left[count:], offset + count
        return array


def is_spilled(weights: Sequence[Array | Weight]) -> bool:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in weights) >= _LEAST_MODEL_BYTES


def private_weights(arrays: Sequence[Array]) -> tuple[Weight, ...]:
    """Weights that only this process knows. Random identities save hashing their bytes."""
    return tuple(
        as_weight(secrets.token_hex(), x.dtype, x.shape, read)._replace(is_lasting=False)
        for x, read in zip(arrays, _readers_of(arrays), strict=True)
    )


def _readers_of(arrays: Sequence[Array]) -> list[Callable[[], Array]]:
    """A function that reads each dense array. If the disk is full, the arrays stay in memory.

    Small ones are copied, since a view of a model's file would keep all of that in memory.
    """
    if is_spilled(arrays):
        try:
            file = _File()
            return [
                x.copy().view if x.nbytes < _LEAST_WEIGHT_BYTES else file.reader(x) for x in arrays
            ]
        except OSError:
            pass
    return [x.view for x in arrays]
