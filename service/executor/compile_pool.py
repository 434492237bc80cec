"""Code generation in pre-warmed subprocesses, because LLVM may abort, leak or take too long."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar, cast

from compiler.errors import CompilerError
from service.system.compile_child import serve
from service.system.deadline import Deadline, DeadlineError
from service.system.lanes import Lane
from service.system.resources import usable_cores
from service.system.supervisor import ChildDiedError, Supervisor

Result = TypeVar("Result")


class Named(Protocol):
    @property
    def id(self) -> str:
        """The name by which a message about a failure refers to it."""


Subject = TypeVar("Subject", bound=Named)

_START_SECONDS = 120.0
# A cancelled compile may run this long: finishing it is cheaper than replacing the process.
_GRACE_SECONDS = 0.5
# Peak memory can hide a leak, as a process starts with its parent's, so uses are counted too.
_MOST_USES = 2000
# A helper process is started for each such stretch of compiling that is still to come. It takes
# about half of that to start, and slows the others meanwhile.
_SECONDS_PER_HELPER = 1.0
_MOST_HELPERS = 7
# A spare process is started once all the others have been in use for this long.
_SPARE_AFTER_SECONDS = 0.5


class _Process(Supervisor):
    def __init__(self) -> None:
        super().__init__("the compiler", serve)
        self.warm_bytes: int | None = None
        self.uses = 0

    def wait_until_warm(self, deadline: Deadline) -> int:
        """Wait for the process's first compile, and give its memory in bytes after that."""
        if self.warm_bytes is None:
            self.warm_bytes = self.receive(deadline, Deadline(_START_SECONDS))
        return self.warm_bytes

    def replace(self, reason: object = None) -> None:
        self.warm_bytes, self.uses = None, 0
        super().replace(reason)


class CompilePool:
    """Thread-safe. A process that dies, overruns or grows too large is replaced at once."""

    def __init__(
        self,
        size: int,
        *,
        time_limit_seconds: float = 30.0,
        growth_bytes: int = 128 * 2**20,
        takes_helpers: bool = False,
        spares: int = 0,
    ) -> None:
        """With `takes_helpers`, more processes are started for as long as a large program needs.

        Up to `spares` more are started under load, each for a lane that has no process.
        """
        self._size, self._most = size, size + spares
        # This has a lane for each process that is in use.
        self._users: list[Lane] = []
        # These lanes wait for their first process. They go first, and nothing pauses meanwhile.
        self._starved: list[Lane] = []
        self._asked_at = 0.0
        self._is_growing = False
        self._takes_helpers = takes_helpers
        self.time_limit_seconds = time_limit_seconds
        self._growth_bytes = growth_bytes
        self._all = [_Process() for _ in range(size)]
        # Taken from the right, so the process used last, whose caches are hot, goes first.
        self._idle = collections.deque(self._all)
        self._changed = threading.Condition()
        self._closed = False

    @property
    def process_ids(self) -> list[int]:
        return [process.pid for process in self._all]

    def call(
        self, step: Callable[[Subject], Result], subject: Subject, deadline: Deadline
    ) -> Result:
        deadline.give_way()
        process = self._take(deadline)
        reusable = True
        try:
            warm_bytes = process.wait_until_warm(deadline)
            reusable = False
            result, peak_bytes = self._ask(process, (step, subject), deadline)
            process.uses += 1
            reusable = peak_bytes - warm_bytes < self._growth_bytes and process.uses < _MOST_USES
        except ChildDiedError as error:
            reusable = False
            raise CompilerError(f"the compiler's process ended ({error}) on {subject.id}") from None
        finally:
            self._give_back(process, deadline.lane, reusable)
        if isinstance(result, Exception):
            raise result
        return cast(Result, result)

    def share_out(self, work: Callable[["CompilePool"], None], waiting: Sized) -> None:
        if self._takes_helpers:
            return work_with_helpers(work, self, waiting, self.time_limit_seconds)
        work_on_threads(work, self, min(self._size, len(waiting)))

    def wait_until_warm(self, deadline: Deadline) -> None:
        """Wait for all the processes. Call it only before anything has used the pool."""
        for process in self._all:
            process.wait_until_warm(deadline)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for process in self._all:
                process.retire()
            while self._idle:
                self._idle.pop().end()
            self._changed.notify_all()

    def _ask(self, child: Supervisor, question: object, deadline: Deadline) -> tuple[object, int]:
        time_limit, grace = Deadline(self.time_limit_seconds), Deadline(_GRACE_SECONDS)
        child.send(question)
        self._asked_at = time.monotonic()
        try:
            while not child.has_answered(deadline, lambda: not self._starved):
                time_limit.check()
                if grace.seconds_left < 0:
                    deadline.check()
                if time.monotonic() - self._asked_at > _SPARE_AFTER_SECONDS:
                    self._grow()
            return cast(tuple[object, int], child.receive())
        except DeadlineError:
            deadline.check()
            raise DeadlineError(
                f"the compile ran past its limit of {self.time_limit_seconds:g} s and was "
                "stopped; split the program into smaller ones, or raise COMPILE_SECONDS"
            ) from None

    def _take(self, deadline: Deadline) -> _Process:
        lane, has_backlog = deadline.lane, False
        with self._changed:
            while not self._closed:
                deadline.check()
                has_no_process = lane not in self._users
                has_room = len(self._users) < self._size and not self._starved
                if self._idle and (has_no_process or has_room):
                    # A lane with a backlog takes the coldest, and leaves the ready one to others.
                    end = 0 if has_backlog else -1
                    if self._idle[end].ending:  # It died while idle, which must fail no request.
                        self._idle[end].replace()
                    self._users.append(lane)
                    return self._idle.popleft() if has_backlog else self._idle.pop()
                if has_no_process or len(self._all) == self._size:
                    self._grow()
                has_backlog |= not has_no_process
                self._starved += [lane] * has_no_process
                self._changed.wait(0.1)
                if has_no_process:
                    self._starved.remove(lane)
        raise CompilerError("the compile pool is closed")

    def _grow(self) -> None:
        if not self._idle:
            self.start_spare()

    def start_spare(self) -> None:
        """Start a spare process if the limit allows. It is used only once it is warm."""
        with self._changed:
            if not (self._is_growing or self._closed) and len(self._all) < self._most:
                self._is_growing = True
                threading.Thread(target=self._add_spare, name="spare", daemon=True).start()

    def _add_spare(self) -> None:
        try:
            spare = _Process()
            with self._changed:
                self._all.append(spare)
            # If it fails to start, its first user replaces it.
            with contextlib.suppress(ChildDiedError, DeadlineError):
                spare.wait_until_warm(Deadline())
            with self._changed:
                if self._closed:
                    spare.end()
                else:
                    self._idle.append(spare)
                self._changed.notify_all()
        except OSError:
            self._most = len(self._all)
        finally:
            self._is_growing = False

    def _give_back(self, process: _Process, lane: Lane, reusable: bool) -> None:
        with self._changed:
            self._users.remove(lane)
            if self._closed:
                process.end()
            elif reusable:
                self._idle.append(process)
            else:
                try:
                    process.replace()
                finally:
                    self._idle.appendleft(process)
            self._changed.notify_all()


def work_on_threads(work: Callable[[Any], None], compiler: object, count: int) -> None:
    """Call `work(compiler)` on that many threads. One is the caller's, so that Ctrl-C works."""
    if count <= 1:
        return work(compiler)
    with ThreadPoolExecutor(count - 1) as threads:
        others = [threads.submit(work, compiler) for _ in range(count - 1)]
        work(compiler)
    for future in others:
        future.result()


def work_with_helpers(
    work: Callable[[Any], None],
    own: object,
    waiting: Sized,
    time_limit_seconds: float = math.inf,
    threads: int = 1,
) -> None:
    """Call `work(own)`, and if that is slow to empty `waiting`, `work` on new processes too."""
    kernels, started, own_threads = len(waiting), time.monotonic(), min(threads, usable_cores())
    if kernels < 3 or not (helpers := min(usable_cores() - own_threads, _MOST_HELPERS)):
        return work_on_threads(work, own, min(own_threads, kernels))
    wanted, finished = Deadline(), threading.Event()

    def seconds_to_go() -> float:
        return len(waiting) * (time.monotonic() - started) / max(1, kernels - len(waiting))

    def help_out(number: int) -> None:
        while not finished.wait(0.1) and seconds_to_go() < number * _SECONDS_PER_HELPER:
            pass
        if finished.is_set():
            return
        with contextlib.ExitStack() as stack:
            try:
                pool = CompilePool(1, time_limit_seconds=time_limit_seconds)
                stack.enter_context(contextlib.closing(pool)).wait_until_warm(wanted)
            except (OSError, ChildDiedError, DeadlineError):
                return
            work(pool)

    with ThreadPoolExecutor(helpers) as watchers:
        helping = [watchers.submit(help_out, number + 1) for number in range(helpers)]
        try:
            work_on_threads(work, own, own_threads)
        finally:
            finished.set()
            wanted.cancel()
    for future in helping:
        future.result()
