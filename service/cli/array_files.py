"""Arrays from .npy and .npz files. Nothing is ever unpickled."""

import contextlib
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from compiler.dtypes import BFLOAT16, DTYPES, parse_dtype
from compiler.errors import quoted
from kernelmill.arrays import Array
from service.errors import UsageError

_ARRAY_FILE = re.compile(r".*\.np[yz]", re.IGNORECASE | re.DOTALL)
_MEMBER = re.compile(r"(.*\.npz):([^/]+)", re.IGNORECASE | re.DOTALL)
# A file by any other name is told from a value, such as 1.5 or float32:8x8, by existing.
_VALUE = re.compile(r"[\w.+,:-]*")
_DTYPE_NAMES = {dtype.name for dtype in DTYPES}
_DAMAGE = (
    *(ValueError, EOFError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def names_a_file(text: str) -> bool:
    if _ARRAY_FILE.fullmatch(text) or _MEMBER.fullmatch(text):
        return True
    is_plain_value = _VALUE.fullmatch(text) and not re.search(r"\.[a-z]{2,}$", text)
    return not is_plain_value and os.path.exists(os.path.expanduser(text))


def is_archive(text: str) -> bool:
    return text.lower().endswith(".npz")


class Reader:
    """`dtype` is the command's --dtype, which says whether two-byte voids are bfloat16."""

    def __init__(self, dtype: str | None) -> None:
        self._voids_are_bfloat16 = dtype is not None and parse_dtype(dtype) is BFLOAT16

    def array(self, text: str, name: str | None) -> Array:
        """From FILE.npy, FILE.npz:MEMBER, or an archive of one array or of one called `name`."""
        in_archive = _MEMBER.fullmatch(text)
        path, member = in_archive.groups() if in_archive else (text, None)
        with _opened(path) as content:
            if isinstance(content, np.ndarray):
                return self._typed(content, path)
            member = member or (content.files[0] if len(content.files) == 1 else name)
            if member not in content.files:
                raise UsageError(
                    f"{path} holds {quoted(content.files, 200)}: choose one with {path}:NAME"
                )
            return self._typed(content[member], f"{path}:{member}")

    def members(self, path: str, wanted: Callable[[str], bool] = bool) -> dict[str, Array]:
        """In the order saved. Those that are not wanted are not read."""
        with _opened(path) as content:
            if isinstance(content, np.ndarray):
                raise UsageError(f"{path} is one array, not an archive: name it .npy")
            names = list(filter(wanted, content.files))
            if not names:
                raise UsageError(
                    f"{path} holds {quoted(content.files, 200)}, none of which the program names: "
                    f"write NAME={path}:MEMBER"
                )
            return {name: self._typed(content[name], f"{path}:{name}") for name in names}

    def _typed(self, array: object, place: str) -> Array:
        if not isinstance(array, np.ndarray):
            raise UsageError(f"{place} is not an array")
        if array.dtype == np.dtype("V2"):
            if self._voids_are_bfloat16:
                return np.asarray(array.view(ml_dtypes.bfloat16))
            raise UsageError(
                f"{place} has a two-byte dtype that NumPy saves with no name: "
                "if it is bfloat16, add --dtype bfloat16"
            )
        if array.dtype.name not in _DTYPE_NAMES:
            raise UsageError(f"{place} has the dtype {array.dtype}, which no kernel takes")
        return np.asarray(array)


@contextlib.contextmanager
def _opened(text: str) -> Iterator[Any]:
    """An array mapped from its file, or an open archive."""
    path = os.path.expanduser(text)
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{text} is not a regular file")
    with open(path, "rb") as file:
        if not file.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise UsageError(f"{text} is not a .npy or .npz file; save it with numpy.save")
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        with contextlib.nullcontext() if isinstance(content, np.ndarray) else content:
            yield content
    except UsageError:
        raise
    except _DAMAGE as error:
        if re.search("Python objects|Object arrays", str(error)):
            raise UsageError(
                f"{text} holds Python objects, which are never unpickled: save arrays of numbers"
            ) from None
        raise UsageError(f"{text} is damaged or cut short ({error})") from None
