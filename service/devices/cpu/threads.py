"""The threads that share a CPU launch."""

import ctypes
import os
import threading
from collections.abc import Callable
from ctypes import addressof, c_int64, c_void_p

from compiler.backends.cpu.processor import detect
from compiler.backends.cpu.team import PATIENCE, team_module, team_words
from compiler.codegen.llvm import TOOLCHAIN_LOCK
from service.devices.cpu.driver import driver
from service.devices.cpu.native import load_functions

# These count the words of the driver's `Team` before its bells, and the words of each `Bell`.
_TEAM_WORDS, _BELL_WORDS = 3, 2

_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


class ThreadTeam:
    """A calling thread's helpers, laid out as the driver's `Team`. They keep this object alive."""

    def __init__(self, size: int) -> None:
        self._library = load_functions(team_module(detect()), ["lead", "help"])
        self._state = (c_int64 * team_words(size))()
        bells = [word for _ in range(size) for word in (0, _new_lock())]
        words = [0, self._library["lead"], addressof(self._state), *bells]
        self.words = (c_int64 * len(words))(*words)
        serve = driver().serve
        for seat in range(1, size):
            threading.Thread(
                target=self._help, args=[serve, seat], name="kernel", daemon=True
            ).start()

    def _help(self, serve: Callable[..., None], seat: int) -> None:
        bell = addressof(self.words) + 8 * (_TEAM_WORDS + _BELL_WORDS * seat)
        serve(self._library["help"], self._state, seat, bell, PATIENCE)


_teams: dict[int, ThreadTeam] = {}
os.register_at_fork(after_in_child=_teams.clear)  # Threads do not survive a fork.


def team_of(size: int) -> ThreadTeam:
    if size not in _teams:
        with TOOLCHAIN_LOCK:
            _teams[size] = _teams.get(size) or ThreadTeam(size)
    return _teams[size]
