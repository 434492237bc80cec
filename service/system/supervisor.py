"""A child process that exchanges objects with its parent, and that can be replaced at any time."""

import contextlib
import logging
import multiprocessing.context
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from service.system.deadline import Deadline

log = logging.getLogger(__name__)

Main = Callable[[Connection], None]

# The child takes the parent's import path, so that it runs the same code from any folder. It asks
# for SIGCONT when its parent dies (PR_SET_PDEATHSIG), so that it is never left stopped.
_BOOTSTRAP = """\
import ctypes, importlib, signal, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, signal.SIGCONT)
from multiprocessing.connection import Connection
module, function, descriptor, *sys.path[:] = sys.argv[1:]
try:
    getattr(importlib.import_module(module), function)(Connection(int(descriptor)))
except (EOFError, ConnectionError):
    pass
"""
_CANCEL_CHECK_SECONDS = 0.05
_PAUSE_CHECK_SECONDS = 0.01


class ChildDiedError(RuntimeError):
    """The process has ended. The message says how."""


class _Forked(multiprocessing.context.ForkProcess):
    """A forked process, with the methods of `subprocess.Popen` that a supervisor uses."""

    def poll(self) -> int | None:
        return self.exitcode

    def wait(self, timeout: float | None = None) -> None:
        self.join(timeout)


class Supervisor:
    """Keeps a process that runs `main(connection)`, which must be a module-level function.

    By default it is a new Python, which inherits no threads, locks or CUDA state. With `forks` it
    is a copy of this one, which has nothing to import, and `main` may be any callable.
    """

    def __init__(self, name: str, main: Main, *, forks: bool = False) -> None:
        self._name = name
        self._main = main
        self._forks = forks
        self._is_retired = False
        self._start()

    @property
    def pid(self) -> int:
        return self._process.pid or 0

    @property
    def exit_status(self) -> int | None:
        """The process's exit status, or None while it lives."""
        return self._process.poll()

    @property
    def ending(self) -> str | None:
        """How the process ended, or None while it lives."""
        if (status := self.exit_status) is None:
            return None
        return signal.strsignal(-status) if status < 0 else f"exit status {status}"

    def send(self, message: object) -> None:
        with self._noticing_death():
            self.connection.send(message)

    def receive(self, *deadlines: Deadline) -> Any:
        """The next message. Raises DeadlineError when any of the deadlines passes first."""
        with self._noticing_death():
            while not self.connection.poll(_CANCEL_CHECK_SECONDS):
                for deadline in deadlines:
                    deadline.check()
            return self.connection.recv()

    def has_answered(
        self, deadline: Deadline, may_pause: Callable[[], bool] = lambda: True
    ) -> bool:
        """Wait a moment for a message. The process is stopped for as long as its lane pauses."""
        if self.connection.poll(_PAUSE_CHECK_SECONDS):
            return True
        if deadline.should_pause() and may_pause():
            self._signal(signal.SIGSTOP)
            try:
                deadline.pause(may_pause)
            finally:
                self._signal(signal.SIGCONT)
        return False

    def replace(self, reason: object = None) -> None:
        """End the process and, unless it is retired, start another. A reason is logged."""
        self.end()
        if not self._is_retired:
            if reason:
                log.warning("replacing the process of %s: %s", self._name, reason)
            self._start()

    def retire(self, number: signal.Signals = signal.SIGKILL) -> None:
        """Signal the process, and start no other. Any thread may call this."""
        self._is_retired = True
        self._signal(number)

    def _signal(self, number: signal.Signals) -> None:
        if self.exit_status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = self._fork(theirs) if self._forks else self._spawn(theirs)
        self.connection = Connection(ours.detach())

    def _fork(self, theirs: socket.socket) -> _Forked:
        process = _Forked(target=lambda: self._main(Connection(theirs.detach())))
        process.start()
        return process

    def _spawn(self, theirs: socket.socket) -> "subprocess.Popen[bytes]":
        arguments = [self._main.__module__, self._main.__name__, str(theirs.fileno()), *sys.path]
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent, which may still need the child.
        )

    @contextlib.contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.end()
            raise ChildDiedError(self.ending) from None
