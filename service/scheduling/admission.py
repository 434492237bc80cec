"""Back-pressure: what is over a bound is refused at once. All of it belongs to one event loop."""

import asyncio
import contextvars
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from service.errors import BusyError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class WorkQueue:
    """Blocking calls on threads. One whose caller is cancelled before it starts never runs."""

    def __init__(self, name: str, threads: int, max_depth: int) -> None:
        self.name = name
        self.depth = 0  # Calls that are waiting or running.
        self._max_depth = max_depth
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._turns = weakref.WeakValueDictionary[Hashable, asyncio.Lock]()

    async def run(
        self, call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        self._check_depth()
        context = contextvars.copy_context()
        pending = [lambda: context.run(call, *args, **kwargs)]
        self.depth += 1
        try:
            # A cancelled call stays in the executor's queue, and must not keep its tensors there.
            return await asyncio.wrap_future(self._threads.submit(lambda: pending.pop()()))
        finally:
            pending.clear()
            self.depth -= 1

    async def run_in_turn(self, key: Hashable, call: Callable[[], Result]) -> Result:
        """Calls with equal keys run one at a time, so that all but the first can find it cached.

        They wait on the event loop, and leave the threads to other work.
        """
        self._check_depth()
        turn = self._turns.setdefault(key, asyncio.Lock())
        self.depth += 1
        try:
            await turn.acquire()
        finally:
            self.depth -= 1
        try:
            return await self.run(call)
        finally:
            turn.release()

    def _check_depth(self) -> None:
        if self.depth >= self._max_depth:
            raise BusyError(f"the {self.name} queue is full, at {self._max_depth}; try again soon")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class ByteBudget:
    """The memory that requests in flight may take together."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0


class Reservation:
    """One request's share of a budget."""

    __slots__ = ("_budget", "_nbytes")

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._nbytes = 0

    def check(self, nbytes: int) -> None:
        """Raise BusyError if this many more bytes would not fit now.

        A request that is nearly alone may exceed the budget: waiting could never help it.
        """
        budget = self._budget
        others = budget.used_bytes - self._nbytes
        if budget.used_bytes + nbytes > budget.limit_bytes and others > budget.limit_bytes // 16:
            raise BusyError(
                f"other requests hold too much of the {budget.limit_bytes:,} bytes that may be "
                "in flight; try again soon"
            )

    def add(self, nbytes: int) -> None:
        self.check(nbytes)
        self._budget.used_bytes += nbytes
        self._nbytes += nbytes

    def release(self) -> None:
        self._budget.used_bytes -= self._nbytes
        self._nbytes = 0
