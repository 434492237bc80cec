"""Finding a tensor's external data among the files that were sent. No path is ever opened."""

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath, PureWindowsPath

import onnx

from compiler.errors import ProgramError, quoted


class ExternalData:
    """Maps each location that a model names to the file that was sent under that path.

    curl sends a file under its base name, so that also counts unless two locations share it.
    """

    def __init__(
        self, files: Mapping[str, memoryview], tensors: Iterable[onnx.TensorProto]
    ) -> None:
        self._files = {_path(name): data for name, data in files.items()}
        if len(self._files) < len(files):
            raise ProgramError("two weight files have the same path, spelled in different ways")
        # For each file, these are the locations that it may stand for, even in unused tensors.
        self._claims: dict[PurePosixPath, set[PurePosixPath]] = {}
        for tensor in tensors:
            if tensor.data_location == tensor.EXTERNAL:
                self._claim(_path(_entries(tensor).get("location", "")))

    def is_claimed(self, name: str) -> bool:
        return _path(name) in self._claims

    def bytes_of(self, tensor: onnx.TensorProto, size: int) -> memoryview:
        entries, what = _entries(tensor), f"the data of tensor {quoted(tensor.name)}"
        file = self._file(location := entries.get("location", ""), what)
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not all(x.isdecimal() and len(x) < 20 for x in (offset, length)):
            raise ProgramError(
                f"{what} has the offset {quoted(offset)} and length {quoted(length)}"
            )
        if (end := int(offset) + int(length)) > len(file):
            raise ProgramError(
                f"{quoted(location)} is truncated: it has {len(file):,} bytes, and {what} ends "
                f"at {end:,}"
            )
        return file[int(offset) : end]

    def _file(self, location: str, what: str) -> memoryview:
        path = _path(location)
        if PureWindowsPath(location).anchor or ".." in path.parts:
            raise ProgramError(f"{what} is in {quoted(location)}, a path that leaves the upload")
        name = self._claim(path)
        if name not in self._files:
            raise ProgramError(
                f"{what} is in {quoted(location)}: send that file too, as weights, or put it at "
                "that path in the model's folder"
            )
        if len(self._claims[name]) > 1:
            raise ProgramError(
                f"the file {quoted(str(name))} could be any of the model's "
                f"{quoted(sorted(map(str, self._claims[name])), 200)}: send each under its path, "
                "as in curl -F 'weights=@b/data;filename=b/data'"
            )
        return self._files[name]

    def _claim(self, location: PurePosixPath) -> PurePosixPath:
        name = location if location in self._files else PurePosixPath(location.name)
        self._claims.setdefault(name, set()).add(location)
        return name


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in tensor.external_data}


def _path(name: str) -> PurePosixPath:
    """A model that was saved on Windows may have backslashes."""
    return PurePosixPath(name.replace("\\", "/"))
