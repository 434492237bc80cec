"""Measuring and ending processes, by way of Linux's /proc."""

import collections
import contextlib
import os
import signal
from collections.abc import Iterable
from pathlib import Path


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the command's name, which may hold spaces."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def cpu_seconds(pid: int) -> float:
    user, system = _stat(pid)[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def descendants(pid: int) -> list[int]:
    """A process's children and theirs, in whichever process group or session they are."""
    children = collections.defaultdict[int, list[int]](list)
    for other in (int(folder.name) for folder in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError, IndexError):  # The process has just ended.
            children[int(_stat(other)[1])].append(other)
    found = children[pid]
    for child in found:
        found += children[child]
    return found


def kill_all(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
