"""The store in a folder.

obstore's local store copies what it is given, never syncs it and has no locks, so it is not used.
"""

import contextlib
import filecmp
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from kernelmill.wire import CHUNK_BYTES
from service.model_store.backend import BLOBS, ROOT, Listing, Stamp
from service.model_store.blobs import DIGEST_PATTERN, DamagedBlobError, open_regular
from service.model_store.scratch import Scratch, locked

# File times come from a coarse clock, so a write this soon after the last may leave them the same.
_CLOCK_TICK_NS = 50 * 10**6


class FolderBackend:
    """Nothing is written until the first upload, so the folder may be missing or read-only."""

    is_local = True

    def __init__(self, folder: Path) -> None:
        self._root = folder.absolute() / ROOT
        self._blobs = self._root / BLOBS
        self.scratch = Scratch(self._root / "scratch")

    def probe(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.listdir(self._root)

    def listing(self, prefix: str, only: Collection[str] | None = None) -> Listing:
        if only is not None:
            return {key: stamp for key in only if (stamp := _stamp(f"{self._root}/{key}"))}

        def unless_missing(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        keys: set[str] = set()
        for folder, _, names in os.walk(self._root / prefix, onerror=unless_missing):
            start = os.path.relpath(folder, self._root)
            keys.update(f"{start}/{name}" for name in names)
        return _LazyListing(self._root, keys)

    def chunks(self, key: str) -> Iterator[bytes]:
        try:
            with open_regular(self._root / key) as file:
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        except (DamagedBlobError, NotADirectoryError):
            raise FileNotFoundError(key) from None

    def create(self, key: str, content: bytes) -> bool:
        """Call it only inside `adding`, whose lock keeps the check and the rename together."""
        path = self._root / key
        if _stamp(path):
            return False
        if not content and path.parent.is_dir():  # An empty file is never seen half written.
            self.empty(key)
            _sync(path.parent)
            return True
        with self.scratch.folder() as folder:
            (folder / path.name).write_bytes(content)
            _sync(folder / path.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace(folder / path.name, path)
        for parent in path.parents[: key.count("/") + 2]:
            _sync(parent)
        return True

    def empty(self, key: str) -> None:
        path = self._root / key
        if not path.is_file():
            _remove(path)
        with contextlib.suppress(FileNotFoundError):
            path.write_bytes(b"")
            _sync(path)

    def delete(self, key: str) -> None:
        _remove(path := self._root / key)
        with contextlib.suppress(FileNotFoundError):
            _sync(path.parent)

    @contextlib.contextmanager
    def fetching(self, blobs: Collection[str]) -> Iterator[Path]:
        yield self._blobs

    @contextlib.contextmanager
    def adding(self, folder: Path, blobs: Collection[str]) -> Iterator[Path]:
        for blob in blobs:
            if not (self._blobs / blob).exists():
                _sync(folder / blob)  # This is slow, so it is done before taking the lock.
        with locked(self._root):
            self._blobs.mkdir(exist_ok=True)
            for blob in blobs:
                new, old = folder / blob, self._blobs / blob
                # A sound blob stays, as open models share its pages; a damaged one is mended.
                if not (old.is_file() and filecmp.cmp(new, old, shallow=False)):
                    _sync(new)
                    _replace(new, old)
            _sync(self._blobs)
            yield self._blobs

    def collect(self, in_use: Callable[[], set[str]]) -> None:
        if self._blobs.exists():
            with locked(self._root):
                for blob in set(os.listdir(self._blobs)) - in_use():
                    if re.fullmatch(DIGEST_PATTERN, blob):  # Others may be a copying tool's.
                        _remove(self._blobs / blob)


class _LazyListing(Mapping[str, Stamp]):
    """A listing that reads stamps on demand, as finding the latest version needs only one."""

    def __init__(self, root: Path, keys: set[str]) -> None:
        self._root, self._keys = root, keys

    def __getitem__(self, key: str) -> Stamp:
        if key in self._keys and (stamp := _stamp(f"{self._root}/{key}")):
            return stamp
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _stamp(path: Path | str) -> Stamp | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    is_settled = abs(time.time_ns() - status.st_ctime_ns) > _CLOCK_TICK_NS
    # A tool can put back the time of a file's content, but not that of its last change.
    return Stamp(status.st_size, (status.st_ino, status.st_ctime_ns) if is_settled else object())


def _replace(new: Path, old: Path) -> None:
    if old.is_dir():
        _remove(old)
    new.replace(old)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
