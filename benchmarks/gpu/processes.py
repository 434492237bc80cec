"""Ending a process that hangs, with all that it has started."""

import collections
import contextlib
import os
import signal
from collections.abc import Iterable
from pathlib import Path


def descendants(pid: int) -> list[int]:
    """Its children and theirs, in whichever process group or session they are."""
    children = collections.defaultdict[int, list[int]](list)
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # The process has just ended.
            parent = (stat / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(stat.name))
    found = children[pid]
    for child in found:
        found += children[child]
    return found


def kill_all(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
