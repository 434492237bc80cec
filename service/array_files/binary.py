"""Arrays from .npy, .npz and safetensors files, told apart by content. Nothing is unpickled."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  safetensors asks NumPy for "bfloat16", which this registers.
import numpy as np
from safetensors import safe_open

from compiler.dtypes import DTYPES
from kernelmill.arrays import Array
from service.array_files.base import ArrayFileError, NamedArrays, UnusableDtypeError

# numpy.save drops the name of bfloat16, so such an array comes back with this dtype.
NAMELESS_HALF = np.dtype("V2")

_DTYPE_NAMES = {dtype.name for dtype in DTYPES}
_SAFETENSORS_DTYPE = re.compile(r"BOOL|BF16|C64|F(16|32|64)|[IU](8|16|32|64)")
# Zipping on macOS adds a `._NAME` file of metadata for each real one.
_ARRAY_MEMBER = re.compile(r"(?!__MACOSX/)(.*/)?(?!\._)[^/]*\.npy", re.IGNORECASE | re.DOTALL)


@contextlib.contextmanager
def open_arrays(path: Path, label: str) -> Iterator[Array | NamedArrays]:
    """One array, mapped from its file, or an open archive. Errors call the file `label`."""
    with path.open("rb") as file:
        start = file.read(32)
    with contextlib.ExitStack() as stack:
        with _explaining_damage(label):
            content: Array | NamedArrays
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                content = _checked(np.load(path, mmap_mode="r", allow_pickle=False), label)
            elif start.startswith((b"PK\3\4", b"PK\5\6")):
                content = _Npz(stack.enter_context(np.load(path, allow_pickle=False)), label)
            elif start[7:9] == b"\0{":  # An eight-byte length, then JSON.
                content = _Safetensors(stack.enter_context(safe_open(path, "numpy")), label)
            else:
                raise ArrayFileError(f"{label} {_what_else(start)}")
        if not isinstance(content, np.ndarray) and not content.names:
            raise ArrayFileError(f"{label} holds no arrays: save them with numpy.savez")
        yield content


class _Npz:
    keeps_order = True

    def __init__(self, archive: Any, label: str) -> None:
        self._archive, self._label = archive, label
        members = filter(_ARRAY_MEMBER.fullmatch, archive.zip.namelist())
        self._members = {member[: -len(".npy")]: member for member in members}
        self.names = list(self._members)

    def read(self, names: Sequence[str]) -> list[Array]:
        with _explaining_damage(self._label):
            return [
                _checked(self._archive[self._members[name]], f"{self._label}:{name}")
                for name in names
            ]


class _Safetensors:
    keeps_order = False  # Its writer sorts by dtype and name.

    def __init__(self, archive: Any, label: str) -> None:
        self._archive, self._label = archive, label
        self.names: list[str] = archive.keys()

    def read(self, names: Sequence[str]) -> list[Array]:
        with _explaining_damage(self._label):
            for name in names:
                dtype = self._archive.get_slice(name).get_dtype()
                if not _SAFETENSORS_DTYPE.fullmatch(dtype):
                    raise _unusable_dtype(f"{self._label}:{name}", dtype)
            return [self._archive.get_tensor(name) for name in names]


def _checked(array: object, place: str) -> Array:
    if not isinstance(array, np.ndarray):
        raise ArrayFileError(f"{place} is not an array")
    if array.dtype != NAMELESS_HALF and array.dtype.name not in _DTYPE_NAMES:
        raise _unusable_dtype(place, array.dtype)
    return np.asarray(array)


def _unusable_dtype(place: str, dtype: object) -> ArrayFileError:
    return UnusableDtypeError(f"{place} has the dtype {dtype}, which no kernel takes")


def _what_else(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the data: fetch that with `git lfs pull`"
    return "is not a .npy, .npz or safetensors file; save it with numpy.save"


@contextlib.contextmanager
def _explaining_damage(label: str) -> Iterator[None]:
    try:
        yield
    except (ArrayFileError, MemoryError):
        raise
    except Exception as error:  # Each parser and each of zip's codecs has errors of its own.
        if re.search("Python objects|Object arrays", str(error)):
            raise UnusableDtypeError(
                f"{label} holds Python objects, which are never unpickled: save arrays of numbers"
            ) from None
        raise ArrayFileError(f"{label} is damaged or cut short ({error})") from None
