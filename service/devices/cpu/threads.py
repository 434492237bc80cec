"""The threads that share a CPU launch."""

import ctypes
import functools
import os
import queue
import threading
from ctypes import c_char_p, c_int64, c_void_p
from typing import Any

from compiler.backends.cpu.processor import detect
from compiler.backends.cpu.team import team_object, team_words
from compiler.codegen.llvm import TOOLCHAIN_LOCK
from service.devices.cpu.native import Library, load_object

# A helper looks this many times for more work, about 0.2 ms in all, before it sleeps.
_PATIENCE = 1000
_CLAIMS_PER_THREAD = 16


@functools.cache
def _library() -> Library:
    """Never unloaded, as helpers may still be inside it while the interpreter exits."""
    return load_object(team_object(detect()), ["lead", "help"])


@functools.cache
def _native() -> tuple[Any, Any]:
    library = _library()
    lead = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_char_p, *[c_int64] * 4)
    help_with = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_int64)
    return lead(library["lead"]), help_with(library["help"])


class _Helper:
    def __init__(self, state: Any, seat: int) -> None:
        self.asleep = True
        self.alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=(state, seat), name="kernel", daemon=True).start()

    def _serve(self, state: Any, seat: int) -> None:
        _, help_with = _native()
        while True:
            self.alarm.get()
            help_with(state, seat, _PATIENCE)
            self.asleep = True


class ThreadTeam:
    """The calling thread and its helpers. It works on one launch at a time."""

    def __init__(self, size: int) -> None:
        self._lead, _ = _native()
        self._state = (c_int64 * team_words(size))()
        self._helpers = [_Helper(self._state, seat) for seat in range(1, size)]
        self._busy = threading.Lock()

    def try_run(self, kernel: int, arguments: bytes, first: int, end: int, threads: int) -> bool:
        """Run tasks `first` to `end`, unless another launch has the team: then give False."""
        if not self._busy.acquire(blocking=False):
            return False
        try:
            for helper in self._helpers[: threads - 1]:
                if helper.asleep:
                    helper.asleep = False
                    helper.alarm.put(None)
            grain = max(1, (end - first) // (threads * _CLAIMS_PER_THREAD))
            self._lead(self._state, kernel, arguments, first, end, threads, grain)
        finally:
            self._busy.release()
        return True


_teams: dict[int, ThreadTeam] = {}
os.register_at_fork(after_in_child=_teams.clear)  # Threads do not survive a fork.


def team_of(size: int) -> ThreadTeam:
    if size not in _teams:
        # Racing threads would each load the library, and all copies but one be unloaded in use.
        with TOOLCHAIN_LOCK:
            _teams[size] = _teams.get(size) or ThreadTeam(size)
    return _teams[size]
