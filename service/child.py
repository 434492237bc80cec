"""A Python subprocess that exchanges objects with its parent and can be killed at any moment.

It is started with `subprocess`, as a Celery prefork child may not start `multiprocessing`
processes, and so that it inherits no threads, locks or CUDA state.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from service.devices.base import Deadline

# The child takes the parent's import path, so that it runs the same code from any folder.
_BOOTSTRAP = """\
import importlib, sys
from multiprocessing.connection import Connection
module, function, descriptor, *sys.path[:] = sys.argv[1:]
try:
    getattr(importlib.import_module(module), function)(Connection(int(descriptor)))
except (EOFError, ConnectionError):
    pass
"""
_CANCEL_CHECK_SECONDS = 0.05


class ChildDiedError(RuntimeError):
    """The process has ended. The message says how."""


class Child:
    """Runs `main(connection)`, a module-level function, until the parent closes it or dies."""

    def __init__(self, main: Callable[[Connection], None]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [main.__module__, main.__name__, str(theirs.fileno()), *sys.path]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, which may still need the child.
            )
        self.connection = Connection(ours.detach())

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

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

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()

    @contextlib.contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            self.close()
            status = self.process.returncode
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ChildDiedError(how) from None
