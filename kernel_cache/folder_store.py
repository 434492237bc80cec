"""A tier in a local folder, which the processes of one machine share."""

import contextlib
import fcntl
import io
import os
import stat
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from kernel_cache.entry import FORMAT
from kernel_cache.store import LOCK_POLL_SECONDS, StoreError, StoreFullError, as_store_error

# An entry whose key has this prefix saves little time for its size, and so is evicted first.
BULKY = "packed-"

_ENTRY, _LOCK, _PARTIAL = ".kernel", ".lock", ".partial"
_ABANDONED_SECONDS = 3600
# Pruning lists the whole folder, so it leaves this share of the cap to be written before the next.
_SPARE_SHARE = 1 / 16
# The tally is a file with the entries' total size, and the time at which they were last listed.
_TALLY, _TALLY_FIELDS = "tally", struct.Struct("<Qd")


class FolderStore:
    """A store with one file for each entry, whose modification time is its last use."""

    tier = "disk"

    def __init__(
        self,
        folder: Path,
        *,
        limit_bytes: int,
        ttl_seconds: float,
        wait_seconds: float,
        is_private: bool = False,
    ) -> None:
        self.folder = folder / f"kernels-{FORMAT}"
        self.is_private = is_private
        self.limit_bytes = limit_bytes
        self._ttl_seconds = ttl_seconds
        self._wait_seconds = wait_seconds

    def get(self, kernel_id: str) -> bytes | None:
        with self.opened(kernel_id) as file:
            return file.read() if file else None

    @contextlib.contextmanager
    def opened(self, kernel_id: str) -> Iterator[io.FileIO | None]:
        """The entry's file, whose expiry this renews."""
        with as_store_error(), contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(io.FileIO(self._open(self._path(kernel_id, _ENTRY))))
            except FileNotFoundError:
                file = None
            if not file or time.time() - os.fstat(file.fileno()).st_mtime >= self._ttl_seconds:
                yield None
                return
            with contextlib.suppress(OSError):  # A read-only folder still gives hits.
                os.utime(file.fileno())
            yield file

    def _open(self, path: Path) -> int:
        if not self.is_private:
            return os.open(path, os.O_RDONLY)
        # What is checked is what has been opened, so neither can be swapped in between.
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if not _is_own(folder):
                raise StoreError(f"{self.folder} is not one that only this user can write to")
            file = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
        if not _is_own(file):
            os.close(file)
            raise FileNotFoundError(path)
        return file

    def put(self, kernel_id: str, *parts: bytes | memoryview) -> None:
        if (nbytes := sum(map(len, parts))) > self.limit_bytes * (1 - _SPARE_SHARE):
            raise StoreFullError(f"{kernel_id} is too large for the cache's folder")
        with as_store_error():
            self._create_folder()
            descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines(parts)
                with self._making_room(nbytes):
                    os.replace(partial, self._path(kernel_id, _ENTRY))
            finally:
                Path(partial).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _making_room(self, nbytes: int) -> Iterator[None]:
        """Processes keep one tally of the entries' bytes, so that few of them list the folder."""
        with open(os.open(self.folder / _TALLY, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
            self._acquire(file.fileno(), _TALLY)
            try:
                # A new tally reads as spaces, which give a time long past.
                used, listed_at = _TALLY_FIELDS.unpack(
                    file.read().ljust(_TALLY_FIELDS.size)[: _TALLY_FIELDS.size]
                )
                is_recent = (
                    0 <= time.time() - listed_at < min(self._ttl_seconds, _ABANDONED_SECONDS)
                )
                if not (is_recent and used + nbytes <= self.limit_bytes):
                    used = self._prune(self.limit_bytes * (1 - _SPARE_SHARE) - nbytes)
                    listed_at = time.time()
                os.pwrite(file.fileno(), _TALLY_FIELDS.pack(used + nbytes, listed_at), 0)
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def lock(self, kernel_id: str) -> Iterator[None]:
        """Exclude other processes. The system releases the lock of one that dies."""
        path = self._path(kernel_id, _LOCK)
        with contextlib.ExitStack() as stack:
            with as_store_error():
                self._create_folder()
                descriptor = stack.enter_context(path.open("ab")).fileno()
                self._acquire(descriptor, kernel_id)
            # Closing the file would not release the lock if a forked child has it open too.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            try:
                yield
            finally:
                # The entry is in place by now, so a waiter on the removed file finds it too.
                with contextlib.suppress(OSError):
                    path.unlink()

    def _acquire(self, descriptor: int, name: str) -> None:
        give_up_at = time.monotonic() + self._wait_seconds
        while time.monotonic() < give_up_at:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(LOCK_POLL_SECONDS)
        raise StoreError(f"another process has held {name} for too long")

    def _prune(self, room_bytes: float) -> int:
        """Keep the entries used last that fit, and count their bytes. Other files are not ours."""
        files, kept = [], 0
        for file in list(os.scandir(self.folder)):
            if file.name.endswith((_ENTRY, _LOCK, _PARTIAL)):
                with contextlib.suppress(FileNotFoundError):
                    age, size = time.time() - file.stat().st_mtime, file.stat().st_size
                    files.append((file.name.startswith(BULKY), age, size, file.path))
        for _, age, size, path in sorted(files):
            if path.endswith(_ENTRY):
                room_bytes -= size
                unwanted = room_bytes < 0 or age >= self._ttl_seconds
                kept += 0 if unwanted else size
            else:
                unwanted = age > _ABANDONED_SECONDS
            if unwanted:
                Path(path).unlink(missing_ok=True)
        return kept

    def _create_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path(self, kernel_id: str, suffix: str) -> Path:
        return self.folder / (quote(kernel_id, safe="") + suffix)


def _is_own(descriptor: int) -> bool:
    """Whether this user owns the file, and no other can write to it."""
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
