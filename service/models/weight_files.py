"""The arrays in the files that come with a program, as streams of little-endian bytes."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, quoted
from compiler.request import Shape
from kernelmill import wire
from kernelmill.arrays import as_operand
from service.array_files.binary import NAMELESS_HALF, open_arrays


class NamedFile(NamedTuple):
    """`name` is the sender's. It gives the format and appears in messages, but is never opened."""

    name: str
    path: Path

    @property
    def holds_arrays(self) -> bool:
        return self.name.lower().endswith((".safetensors", ".npz", ".npy"))


class ArrayStream(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    chunks: Iterable[bytes | memoryview]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * wire.numpy_dtype(self.dtype).itemsize


def arrays_in(files: Sequence[NamedFile]) -> Iterator[ArrayStream]:
    """Read each one's chunks before asking for the next."""
    others = [file.name for file in files if not file.holds_arrays]
    if len(set(others)) < len(others):
        raise ProgramError(f"two weight files are named {quoted(max(others, key=others.count))}")
    found_in: dict[str, str] = {}
    for file in files:
        for array in _arrays_in(file) if file.holds_arrays else ():
            if array.name in found_in:
                raise ProgramError(
                    f"the weight {quoted(array.name)} is in both {quoted(found_in[array.name])} "
                    f"and {quoted(file.name)}"
                )
            found_in[array.name] = file.name
            yield array


def _arrays_in(file: NamedFile) -> Iterator[ArrayStream]:
    with open_arrays(file.path, quoted(file.name)) as content:
        if isinstance(content, np.ndarray):
            yield _stream(PurePath(file.name).stem, content)
        elif content.keeps_order:
            yield from (_stream(name, content.read([name])[0]) for name in content.names)
        else:
            yield from _safetensors(file, content.names)


def _stream(name: str, array: object) -> ArrayStream:
    dense = np.asarray(as_operand(array))
    if dense.dtype == NAMELESS_HALF:
        raise ProgramError(
            f"the weight {quoted(name)} has a two-byte dtype that NumPy saves with no name: "
            "if it is bfloat16, save it as safetensors"
        )
    return ArrayStream(name, dense.dtype.name, dense.shape, wire.chunks_of(wire.raw_bytes(dense)))


def _safetensors(file: NamedFile, names: Sequence[str]) -> Iterator[ArrayStream]:
    """The library has checked the header, but can only read a tensor into memory whole."""
    with file.path.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        data_start = opened.tell()
        for name in names:
            dtype, shape = header[name]["dtype"], tuple(header[name]["shape"])
            try:
                dtype = parse_dtype(_SAFETENSORS_NAMES.get(dtype, dtype)).name
            except ProgramError:
                raise ProgramError(
                    f"the weight {quoted(name)} has the dtype {dtype}, which no kernel takes"
                ) from None
            start, end = header[name]["data_offsets"]
            opened.seek(data_start + start)
            sizes = (min(wire.CHUNK_BYTES, end - at) for at in range(start, end, wire.CHUNK_BYTES))
            yield ArrayStream(name, dtype, shape, map(opened.read, sizes))


_SAFETENSORS_NAMES = {"C64": "complex64"} | {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
