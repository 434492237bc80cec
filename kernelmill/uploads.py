"""A model's files as a multipart form, which is streamed and reports its progress."""

import contextlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from kernelmill.model_files import ModelFiles

# It is called with the bytes that have been sent so far, and with their total.
Progress = Callable[[int, int], None]


@contextlib.contextmanager
def as_form(files: ModelFiles, progress: Progress | None) -> Iterator[dict[str, Any]]:
    """The keywords with which httpx streams the files."""
    fields = ["program", *["weights"] * len(files.weights)]
    named = [(files.program.name, files.program), *files.weights]
    sizes = [path.stat().st_size for _, path in named]
    total, starts = sum(sizes), itertools.accumulate(sizes, initial=0)
    with contextlib.ExitStack() as stack:
        parts = []
        for field, (name, path), size, before in zip(fields, named, sizes, starts, strict=False):
            file = stack.enter_context(_SentFile(path, size, progress, before, total))
            parts.append((field, (name, file, "application/octet-stream")))
        texts = {"inputs": files.inputs, "precision": files.precision, "warm": files.warm}
        texts["batching"] = None if files.batching is None else json.dumps(files.batching)
        yield {"files": parts, "data": {name: x for name, x in texts.items() if x is not None}}


class _SentFile(io.RawIOBase):
    """A file that is open only while it is read, as a model may have more than can be open."""

    def __init__(
        self, path: Path, size: int, progress: Progress | None, before: int, total: int
    ) -> None:
        self._path, self._size, self._position = path, size, 0
        self._progress, self._before, self._total = progress, before, total
        self._file: IO[bytes] | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        self._file = self._file or self._path.open("rb", buffering=0)
        self._file.seek(self._position)
        chunk = self._file.read(size)
        self._position += len(chunk)
        if not chunk:
            self.close()
        if self._progress:
            self._progress(self._before + self._position, self._total)
        return chunk

    def close(self) -> None:
        """A later `read` opens the file again, as a request may be sent twice."""
        file, self._file = self._file, None
        if file:
            file.close()
