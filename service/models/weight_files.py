"""The arrays in the files that come with a program, as streams of little-endian bytes."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

import numpy as np

from compiler.dtypes import parse_dtype
from compiler.errors import LimitError, ProgramError, quoted
from compiler.frontend.model import holds_arrays
from compiler.request import Shape
from kernelmill import wire
from kernelmill.arrays import as_operand
from kernelmill.linked_files import is_index, shards_by_weight
from service.array_files.base import NamedArrays, UnusableDtypeError
from service.array_files.binary import NAMELESS_HALF, open_arrays
from service.executor.checks import check_addressable
from service.models.formats import has_external_data

_NUMPY_MOST_AXES = 64


class NamedFile(NamedTuple):
    """`name` is the sender's. It gives the format and appears in messages, but is never opened."""

    name: str
    path: Path


class ArrayStream(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    chunks: Iterable[bytes | memoryview]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * wire.numpy_dtype(self.dtype).itemsize


class SentWeights:
    """Sorts a program's files into those that hold arrays, indexes of shards, and all others."""

    def __init__(self, program_name: str, files: Sequence[NamedFile]) -> None:
        self._archives: list[NamedFile] = []
        self._indexes: list[NamedFile] = []
        self.others: list[NamedFile] = []
        # This says why each unusable array was left out. It is whole once all have been read.
        self.left_out: dict[str, str] = {}
        for file in files:
            if has_external_data(program_name) or not (
                holds_arrays(file.name) or is_index(file.name)
            ):
                self.others.append(file)
            else:
                (self._indexes if is_index(file.name) else self._archives).append(file)
        names = [file.name for file in self.others]
        if len(set(names)) < len(names):
            raise ProgramError(
                f"two weight files are named {quoted(max(names, key=names.count))}: send each "
                "under its path in the model's folder"
            )

    def arrays(self) -> Iterator[ArrayStream]:
        """The usable arrays. Read each one's chunks before asking for the next."""
        found_in: dict[str, str] = {}
        for file in self._archives:
            for name, read in _members(file):
                if name in found_in:
                    raise ProgramError(
                        f"the weight {quoted(name)} is in both {quoted(found_in[name])} "
                        f"and {quoted(file.name)}"
                    )
                found_in[name] = file.name
                try:
                    yield read()
                except UnusableDtypeError as error:
                    self.left_out[name] = error.cause
        for index in self._indexes:
            _check_index(index, found_in)

    @contextlib.contextmanager
    def explaining_absences(self) -> Iterator[None]:
        """Add to an error about a missing weight the reason why that weight was left out."""
        try:
            yield
        except ProgramError as error:
            for name, cause in self.left_out.items():
                if quoted(name) in error.cause:
                    raise ProgramError(f"{error.cause}; {cause}") from None
            raise


def _check_index(index: NamedFile, found_in: dict[str, str]) -> None:
    if (shards := shards_by_weight(index.path)) is None:
        raise ProgramError(
            f"{quoted(index.name)} is not an index of safetensors files: it must be JSON with a "
            '"weight_map" from each weight to its file'
        )
    for name, shard in shards.items():
        if name not in found_in:
            raise ProgramError(
                f"{quoted(index.name)} puts the weight {quoted(name)} in {quoted(shard)}, but no "
                "file has it: send that shard too, as weights, or put it in the index's folder"
            )


def _members(file: NamedFile) -> Iterator[tuple[str, Callable[[], ArrayStream]]]:
    with open_arrays(file.path, quoted(file.name)) as content:
        if isinstance(content, np.ndarray):
            stem = PurePath(file.name).stem
            yield stem, functools.partial(_stream, stem, content)
        elif content.keeps_order:
            yield from ((x, functools.partial(_npz_member, content, x)) for x in content.names)
        else:
            # The library has checked the header, but can only read a tensor into memory whole.
            with file.path.open("rb") as opened:
                header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
                read = functools.partial(_safetensor, opened, opened.tell())
                yield from ((x, functools.partial(read, x, header[x])) for x in content.names)


def _npz_member(archive: NamedArrays, name: str) -> ArrayStream:
    return _stream(name, archive.read([name])[0])


def _stream(name: str, array: object) -> ArrayStream:
    dense = np.asarray(as_operand(array))
    if dense.dtype == NAMELESS_HALF:
        raise UnusableDtypeError(
            f"the weight {quoted(name)} has a two-byte dtype that NumPy saves with no name: "
            "if it is bfloat16, save it as safetensors"
        )
    return ArrayStream(name, dense.dtype.name, dense.shape, wire.chunks_of(wire.raw_bytes(dense)))


def _safetensor(file: IO[bytes], data_start: int, name: str, entry: Any) -> ArrayStream:
    if not isinstance(entry, dict):  # The library also takes a list of the fields.
        raise ProgramError(f"the header's entry for the weight {quoted(name)} is not an object")
    dtype, shape = str(entry["dtype"]), tuple(entry["shape"])
    try:
        parsed = parse_dtype(_SAFETENSORS_NAMES.get(dtype, dtype))
    except ProgramError:
        raise UnusableDtypeError(
            f"the weight {quoted(name)} has the dtype {dtype}, which no kernel takes"
        ) from None
    if len(shape) > _NUMPY_MOST_AXES:
        raise LimitError(f"the weight {quoted(name)} has rank {len(shape)}, more than any array")
    try:
        check_addressable(shape, parsed.itemsize)
    except LimitError as error:
        raise LimitError(f"the weight {quoted(name)}: {error.cause}") from None
    start, end = entry["data_offsets"]
    file.seek(data_start + start)
    sizes = (min(wire.CHUNK_BYTES, end - at) for at in range(start, end, wire.CHUNK_BYTES))
    return ArrayStream(name, parsed.name, shape, map(file.read, sizes))


_SAFETENSORS_NAMES = {"C64": "complex64"} | {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
