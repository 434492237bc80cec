"""DLPack, by which libraries lend each other arrays: reading a capsule, and making one."""

import ctypes
import struct
from typing import Any, NamedTuple

import numpy as np

from compiler.dtypes import BFLOAT16, DTYPES
from compiler.errors import ProgramError
from compiler.request import Shape
from service.numbers import NUMPY_DTYPES

_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "bool": 6}
_BFLOAT_CODE = 4
# DLPack describes a dtype by a code, its bits and its lanes.
_TYPES = {
    NUMPY_DTYPES[x]: (_BFLOAT_CODE if x is BFLOAT16 else _CODES[x.kind], 8 * x.itemsize, 1)
    for x in DTYPES
}
_DTYPES = {described: dtype for dtype, described in _TYPES.items()}

# A DLTensor has data, device type and number, rank, dtype, shape, strides and offset in bytes.
_TENSOR = struct.Struct("Qiii BBH QQQ")
# The capsule's name says where the DLTensor lies in its structure.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TensorBytes = ctypes.c_char * _TENSOR.size


class View(NamedTuple):
    """An array's place in memory. `strides` are in elements, or None if it is dense."""

    address: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: tuple[int, ...] | None = None


def view_in(capsule: object) -> View:
    """A capsule's array, which is valid while the capsule is held and is released with it."""
    data, _, _, rank, *described, sizes, steps, offset = _TENSOR.unpack(_tensor_in(capsule))
    if (dtype := _DTYPES.get(tuple(described))) is None:
        code, bits, _ = described
        raise ProgramError(
            f"no kernel takes this array's dtype (of {bits} bits, and DLPack's code {code}): "
            "convert it first"
        )
    shape = _integers(sizes, rank)
    if not steps or _is_dense(shape, strides := _integers(steps, rank)):
        return View(data + offset, dtype, shape)
    # CuPy divides a negative stride in bytes as if it were unsigned, which wrapping undoes.
    in_bytes = [ctypes.c_int64(x * dtype.itemsize).value for x in strides]
    return View(data + offset, dtype, shape, tuple(x // dtype.itemsize for x in in_bytes))


def capsule_of(
    view: View, device: tuple[int, int], owner: object, max_version: Any, is_copy: bool
) -> object:
    """A capsule that keeps `owner` alive, for a dense view. It is read-only unless a copy.

    NumPy makes it, of an array whose elements it never reads, and then the device and the dtype
    are put right. So no Python has to run in a consumer's deleter, which may come as Python exits.
    """
    is_versioned = bool(max_version and max_version[0] >= 1)
    # Without versions there is no flag for an array that is read-only, and NumPy refuses one.
    array = np.asarray(_Described(view, owner, is_versioned and not is_copy))
    capsule = array.__dlpack__(max_version=max_version) if is_versioned else array.__dlpack__()
    tensor = _tensor_in(capsule)
    fields = _TENSOR.unpack(tensor)
    _TENSOR.pack_into(tensor, 0, view.address, *device, fields[3], *_TYPES[view.dtype], *fields[7:])
    return capsule


class _Described:
    def __init__(self, view: View, owner: object, is_read_only: bool) -> None:
        self._owner, size = owner, view.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address or 1, is_read_only),  # NumPy takes 0 to mean no data at all.
            "shape": view.shape,
            "typestr": np.dtype(view.dtype if view.dtype.kind == "c" else f"u{size}").str,
        }


def _tensor_in(capsule: object) -> ctypes.Array[ctypes.c_char]:
    name = _name_of(capsule)
    return _TensorBytes.from_address(_pointer_of(capsule, name) + _TENSOR_OFFSETS[name])


def _integers(address: int, count: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * count).from_address(address)) if count else ()


def _is_dense(shape: Shape, strides: tuple[int, ...]) -> bool:
    if 0 in shape:
        return True
    expected = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
