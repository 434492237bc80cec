"""CuPy's arrays, which a trace takes as kept tensors: inputs that it can neither see nor change."""

import weakref
from typing import Any

from kernelmill.arrays import Array, as_array, cuda_device_of
from kernelmill.tensors import KeptTensor

_FORWARDED = ("dtype", "shape", "__dlpack__", "__dlpack_device__")


class GpuArray(KeptTensor):
    """An engine borrows the array anew for each call, and so sees what has been written to it."""

    device = "gpu"

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(name)
        return getattr(self._array, name)

    def numpy(self) -> Array:
        return as_array(self._array)

    def delete(self) -> None:
        """The array is its caller's to free."""


# Each array has one wrapper, so that `is` gives the same answer for wrappers as for arrays.
_wrappers = weakref.WeakValueDictionary[int, GpuArray]()


def as_gpu_array(x: Any) -> Any:
    """A wrapper for an array on a GPU that follows NumPy's rules, and otherwise `x` itself."""
    if not (hasattr(type(x), "__array_function__") and cuda_device_of(x)):
        return x
    return _wrappers.setdefault(id(x), GpuArray(x))
