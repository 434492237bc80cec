"""Local folders for work in progress. Those of a process that has died are found by their locks."""

import contextlib
import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LOCK = "lock"


@contextlib.contextmanager
def locked(folder: Path, *, waits: bool = True) -> Iterator[None]:
    """Lock a folder against other threads and processes.

    If it is locked already and this is not to wait, it raises BlockingIOError.
    """
    with (folder / _LOCK).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        yield


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        self.root.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with locked(self.root):  # No sweep may find the folder before it is locked.
                folder = Path(tempfile.mkdtemp(dir=self.root))
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                stack.enter_context(locked(folder))
            yield folder

    def sweep(self) -> None:
        """Remove the folders that no process holds."""
        if not self.root.exists():
            return
        with locked(self.root):
            for folder in filter(Path.is_dir, self.root.iterdir()):
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    if (folder / _LOCK).exists():
                        with locked(folder, waits=False):
                            pass
                    shutil.rmtree(folder, ignore_errors=True)
