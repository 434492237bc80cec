"""The store in a folder.

obstore's local store copies what it is given, never syncs it and has no locks, so it is not used.
"""

import contextlib
import filecmp
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from service.models.backend import BLOBS, ROOT
from service.models.scratch import Scratch, locked


class FolderBackend:
    """Nothing is written until the first upload, so the folder may be missing or read-only."""

    def __init__(self, folder: Path) -> None:
        self._root = folder.absolute() / ROOT
        self._blobs = self._root / BLOBS
        self.scratch = Scratch(self._root / "scratch")

    def sizes(self, prefix: str) -> dict[str, int]:
        def unless_missing(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        sizes = {}
        for folder, _, names in os.walk(self._root / prefix, onerror=unless_missing):
            start = os.path.relpath(folder, self._root)
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    sizes[f"{start}/{name}"] = os.stat(f"{folder}/{name}").st_size
        return sizes

    def read(self, key: str) -> bytes:
        return (self._root / key).read_bytes()

    def create(self, key: str, content: bytes) -> bool:
        """Called only inside `adding`, whose lock keeps the check and the rename together."""
        path = self._root / key
        if path.exists():
            return False
        with self.scratch.folder() as folder:
            (folder / path.name).write_bytes(content)
            _sync(folder / path.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            (folder / path.name).rename(path)
        for parent in path.parents[: key.count("/") + 2]:
            _sync(parent)
        return True

    def empty(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self._root / key, 0)
            _sync(self._root / key)

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    @contextlib.contextmanager
    def fetching(self, blobs: Collection[str]) -> Iterator[Path]:
        yield self._blobs

    @contextlib.contextmanager
    def adding(self, folder: Path, blobs: Collection[str]) -> Iterator[Path]:
        for blob in blobs:
            if not (self._blobs / blob).exists():
                _sync(folder / blob)  # The slow part, done before others are locked out.
        with locked(self._root):
            self._blobs.mkdir(exist_ok=True)
            for blob in blobs:
                new, old = folder / blob, self._blobs / blob
                # A sound blob stays, as open models share its pages; a damaged one is mended.
                if not (old.exists() and filecmp.cmp(new, old, shallow=False)):
                    _sync(new)
                    new.replace(old)
            _sync(self._blobs)
            yield self._blobs

    def collect(self, in_use: Callable[[], set[str]]) -> None:
        if self._blobs.exists():
            with locked(self._root):
                for blob in set(os.listdir(self._blobs)) - in_use():
                    (self._blobs / blob).unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
