"""The words of a command that name arrays in files: FILE, and FILE:MEMBER."""

import contextlib
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from compiler.dtypes import BFLOAT16, parse_dtype
from compiler.errors import quoted
from kernelmill.arrays import Array
from service.array_files.base import NamedArrays
from service.array_files.binary import NAMELESS_HALF, open_arrays
from service.array_files.table import Table
from service.errors import UsageError

_TABLES = (".csv", ".tsv")
_ARCHIVES = (".npz", ".safetensors", *_TABLES)
_FILE_END = re.compile(rf"({'|'.join(map(re.escape, ('.npy', *_ARCHIVES)))})(?=:|\Z)", re.I)
# A file by any other name is told from a value, such as 1.5 or float32:8x8, by existing.
_VALUE = re.compile(r"[\w.+,:-]*")


def names_a_file(text: str) -> bool:
    if _FILE_END.search(text):
        return True
    is_plain_value = _VALUE.fullmatch(text) and not re.search(r"\.[a-z]{2,}(:|$)", text)
    return not is_plain_value and _exists(split_member(text)[0])


def split_member(text: str) -> tuple[str, str | None]:
    """FILE:MEMBER as its two parts. Both may hold colons, so the longest path that exists wins."""
    ends = [len(text), *(colon.start() for colon in reversed(list(re.finditer(":", text))))]
    suffix = _FILE_END.search(text)
    end = next((end for end in ends if _exists(text[:end])), suffix.end() if suffix else len(text))
    return text[:end], text[end + 1 :] or None


def is_archive(text: str) -> bool:
    """Whether it names a whole file of a kind that can hold several named arrays."""
    return text.lower().endswith(_ARCHIVES) and split_member(text)[1] is None


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))


class Reader:
    """Reads arrays for one command. `dtype` is its --dtype, for the files that state none."""

    def __init__(self, dtype: str | None) -> None:
        self._dtype = None if dtype is None else parse_dtype(dtype)

    def array(self, text: str, name: str | None) -> Array:
        """The array that a word names. An archive gives its only member, or that called `name`."""
        path, member = split_member(text)
        with self._opened(path) as content:
            if isinstance(content, np.ndarray):
                if member:
                    raise UsageError(f"{path} is one array, with no member {quoted(member)}")
                return self._typed(content, path)
            if member is None and isinstance(content, Table):
                return content.matrix()
            if member is None and len(content.names) == 1:
                member = content.names[0]
            found = _find(member or name or "", content.names)
            if found is None:
                raise UsageError(f"{_holding(path, content)}: choose one with {path}:NAME")
            return self._read(content, [found], path)[0]

    def operands(self, path: str, names: Sequence[str]) -> dict[str, Array] | list[Array]:
        """A file's arrays for an op: by name if they are just its operands, and else in order."""
        with self._opened(path) as content:
            if isinstance(content, np.ndarray):
                return [self._typed(content, path)]
            short = _short_names(content.names)
            if sorted(short) == sorted(names) and len(short) == len(content.names):
                return dict(zip(short, self._read(content, content.names, path), strict=True))
            if isinstance(content, Table):
                return [content.matrix()]
            if not content.keeps_order and len(content.names) > 1:
                raise UsageError(
                    f"{_holding(path, content)}, and its format keeps no order: "
                    f"write {path}:NAME for each operand"
                )
            return self._read(content, content.names, path)

    def members(self, path: str, wanted: Callable[[str], bool], stem: str) -> dict[str, Array]:
        """The members that a program names. A whole table may go by its file's `stem`."""
        with self._opened(path) as content:
            if isinstance(content, np.ndarray):
                raise UsageError(f"{path} is one array, not an archive: name it .npy")
            short = {
                name: full for name, full in _short_names(content.names).items() if wanted(name)
            }
            if short:
                return dict(zip(short, self._read(content, [*short.values()], path), strict=True))
            if isinstance(content, Table) and wanted(stem):
                return {stem: content.matrix()}
            raise UsageError(
                f"{_holding(path, content)}, none of which the program names: write NAME={path}"
                + ("" if isinstance(content, Table) else ":MEMBER")
            )

    @contextlib.contextmanager
    def _opened(self, text: str) -> Iterator[Array | NamedArrays]:
        path = Path(os.path.expanduser(text))
        if path.exists() and not path.is_file():
            raise UsageError(f"{text} is not a regular file")
        if text.lower().endswith(_TABLES):
            yield Table(path, text, self._dtype)
        else:
            with open_arrays(path, text) as content:
                yield content

    def _read(self, content: NamedArrays, names: Sequence[str], path: str) -> list[Array]:
        pairs = zip(names, content.read(names), strict=True)
        return [self._typed(array, f"{path}:{name}") for name, array in pairs]

    def _typed(self, array: Array, place: str) -> Array:
        if array.dtype != NAMELESS_HALF:
            return array
        if self._dtype is BFLOAT16:
            return np.asarray(array.view(ml_dtypes.bfloat16))
        raise UsageError(
            f"{place} has a two-byte dtype that NumPy saves with no name: "
            "if it is bfloat16, add --dtype bfloat16"
        )


def _holding(path: str, content: NamedArrays) -> str:
    return f"{path} holds {quoted(content.names, 200) if content.names else 'unnamed columns'}"


def _short_names(names: Sequence[str]) -> dict[str, str]:
    """Each name by its form without the folder that all share, as when a folder was zipped."""
    folders = {posixpath.dirname(name) for name in names}
    return {posixpath.basename(name) if len(folders) == 1 else name: name for name in names}


def _find(typed: str, names: Sequence[str]) -> str | None:
    """The member that was typed, perhaps as `unzip -l` lists it or with other Unicode accents."""
    if typed in names:
        return typed
    spellings = _short_names(names) | {
        f"{name}{end}": name for name in names for end in ("", ".npy")
    }
    composed = {unicodedata.normalize("NFKC", key): name for key, name in spellings.items()}
    return composed.get(unicodedata.normalize("NFKC", typed))
