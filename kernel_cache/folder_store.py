"""The shared tier in a local folder, for one machine without Redis."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from kernel_cache.entry import FORMAT
from kernel_cache.store import LOCK_POLL_SECONDS, StoreError, as_store_error

_ENTRY, _LOCK, _PARTIAL = ".kernel", ".lock", ".partial"
_ABANDONED_SECONDS = 3600
# Pruning lists the whole folder, so it waits until this share of the cap has been written.
_PRUNE_SHARE = 1 / 16


class FolderStore:
    """One file per kernel. Its modification time is its last use."""

    tier = "disk"

    def __init__(
        self, folder: Path, *, limit_bytes: int, ttl_seconds: float, wait_seconds: float
    ) -> None:
        self.folder = folder / f"kernels-{FORMAT}"
        self._limit_bytes = limit_bytes
        self._ttl_seconds = ttl_seconds
        self._wait_seconds = wait_seconds
        self._bytes_until_prune = 0.0

    def get(self, kernel_id: str) -> bytes | None:
        path = self._path(kernel_id, _ENTRY)
        with as_store_error(), contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime < self._ttl_seconds:
                with contextlib.suppress(OSError):  # A read-only folder still gives hits.
                    os.utime(path)
                return path.read_bytes()
        return None

    def put(self, kernel_id: str, value: bytes) -> None:
        with as_store_error():
            self._create_folder()
            descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(value)
                os.replace(partial, self._path(kernel_id, _ENTRY))
            finally:
                Path(partial).unlink(missing_ok=True)
            self._bytes_until_prune -= len(value)
            if self._bytes_until_prune <= 0:
                self._bytes_until_prune = self._limit_bytes * _PRUNE_SHARE
                self._prune(self._limit_bytes - self._bytes_until_prune)

    @contextlib.contextmanager
    def lock(self, kernel_id: str) -> Iterator[None]:
        """The system releases the lock of a process that dies."""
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

    def _acquire(self, descriptor: int, kernel_id: str) -> None:
        give_up_at = time.monotonic() + self._wait_seconds
        while time.monotonic() < give_up_at:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(LOCK_POLL_SECONDS)
        raise StoreError(f"another process has held {kernel_id} for too long")

    def _prune(self, room_bytes: float) -> None:
        """Keep the entries used last that fit. Files of other kinds are not ours to remove."""
        files = []
        for file in list(os.scandir(self.folder)):
            if file.name.endswith((_ENTRY, _LOCK, _PARTIAL)):
                with contextlib.suppress(FileNotFoundError):
                    files.append(
                        (time.time() - file.stat().st_mtime, file.stat().st_size, file.path)
                    )
        for age, size, path in sorted(files):
            if path.endswith(_ENTRY):
                room_bytes -= size
                unwanted = room_bytes < 0 or age >= self._ttl_seconds
            else:
                unwanted = age > _ABANDONED_SECONDS
            if unwanted:
                Path(path).unlink(missing_ok=True)

    def _create_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path(self, kernel_id: str, suffix: str) -> Path:
        return self.folder / (quote(kernel_id, safe="") + suffix)
