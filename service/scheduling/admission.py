"""Back-pressure: work that is over a bound is refused at once. Use all this on one event loop."""

import asyncio
import collections
import contextlib
import contextvars
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from service.errors import BusyError
from service.system.lanes import Lane, current_lane

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# These extra threads serve lanes that have no call running when all the usual ones are taken.
_SPARE_THREADS = 4


class Allowance:
    """A bound that one user may fill, and that still shuts nobody else out.

    Past the limit, a user may hold up to a quarter of it, and all such users together a half.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._held: dict[Hashable, int] = {}

    def fits(self, user: Hashable, amount: int = 1) -> bool:
        if self.used + amount <= self.limit:
            return True
        share = -(-self.limit // 4)
        within_share = sum(x for x in self._held.values() if x <= share)
        return self._held.get(user, 0) + amount <= share and within_share + amount <= 2 * share

    def add(self, user: Hashable, amount: int = 1) -> None:
        """A negative amount is given back."""
        self.used += amount
        if held := self._held.pop(user, 0) + amount:
            self._held[user] = held


class WorkQueue:
    """Blocking calls on threads. One whose caller is cancelled before it starts never runs.

    A free thread goes to the lane that has fewest. A queue of one thread never runs two calls.
    """

    def __init__(self, name: str, threads: int, max_depth: int) -> None:
        self.name = name
        self._calls = Allowance(max_depth)  # It counts those that wait and those that run.
        self._usual, self._most = threads, threads + _SPARE_THREADS * (threads > 1)
        self._threads = ThreadPoolExecutor(self._most, thread_name_prefix=name)
        self._running: list[Lane] = []
        self._waiting: dict[Lane, collections.deque[asyncio.Future[None]]] = {}
        self._turns = weakref.WeakValueDictionary[Hashable, asyncio.Lock]()

    @property
    def depth(self) -> int:
        return self._calls.used

    async def run(
        self, call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        lane, context = self._admit(), contextvars.copy_context()
        pending = [lambda: context.run(call, *args, **kwargs)]
        try:
            await self._take_thread(lane)
            # A cancelled call stays in the executor's queue, and must not keep its tensors there.
            return await self._on_thread(lane, lambda: pending.pop()())
        finally:
            pending.clear()
            self._calls.add(lane, -1)

    async def run_in_turn(self, key: Hashable, call: Callable[[], Result]) -> Result:
        """Run a lane's calls that have equal keys one at a time, so that later ones hit a cache.

        They wait on the event loop, and leave the threads to other work.
        """
        lane = self._admit()
        turn = self._turns.setdefault((lane, key), asyncio.Lock())
        try:
            await turn.acquire()
        finally:
            self._calls.add(lane, -1)
        try:
            return await self.run(call)
        finally:
            turn.release()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _admit(self) -> Lane:
        if not self._calls.fits(lane := current_lane.get()):
            raise BusyError(
                f"the {self.name} queue is full, at {self._calls.limit}; try again soon"
            )
        self._calls.add(lane)
        return lane

    def _has_thread_for(self, lane: Lane) -> bool:
        return len(self._running) < (self._usual if lane in self._running else self._most)

    async def _take_thread(self, lane: Lane) -> None:
        if self._has_thread_for(lane):
            return self._running.append(lane)
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(lane, collections.deque()).append(granted)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._release_thread(lane)
            elif granted in (queue := self._waiting.get(lane, collections.deque())):
                queue.remove(granted)
            raise

    async def _on_thread(self, lane: Lane, call: Callable[[], Result]) -> Result:
        loop, future = asyncio.get_running_loop(), self._threads.submit(call)

        def release_later(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._release_thread, lane)

        try:
            return await asyncio.wrap_future(future)
        finally:
            if future.done():
                self._release_thread(lane)
            else:
                future.add_done_callback(release_later)
            del future  # Its exception would hold the call's tensors in a cycle.

    def _release_thread(self, lane: Lane) -> None:
        self._running.remove(lane)
        while lanes := [x for x in self._waiting if self._has_thread_for(x)]:
            queue = self._waiting.pop(chosen := min(lanes, key=self._running.count))
            if queue and not (granted := queue.popleft()).cancelled():
                self._running.append(chosen)
                granted.set_result(None)
            if queue:
                self._waiting[chosen] = (
                    queue  # It now follows other lanes that have as few threads.
                )


class Reservation:
    """One request's share of the memory that requests in flight may take together."""

    __slots__ = ("_budget", "_key_tag", "_nbytes")

    def __init__(self, budget: Allowance) -> None:
        self._budget = budget
        self._key_tag = current_lane.get().key_tag
        self._nbytes = 0

    def check(self, nbytes: int) -> None:
        """Raise BusyError if this many more bytes would not fit now.

        A request that is nearly alone may exceed the budget: waiting could never help it.
        """
        budget = self._budget
        others = budget.used - self._nbytes
        if others > budget.limit // 16 and not budget.fits(self._key_tag, nbytes):
            raise BusyError(
                f"other requests hold too much of the {budget.limit:,} bytes that may be "
                "in flight; try again soon"
            )

    def add(self, nbytes: int) -> None:
        self.check(nbytes)
        self._budget.add(self._key_tag, nbytes)
        self._nbytes += nbytes

    def release(self) -> None:
        self._budget.add(self._key_tag, -self._nbytes)
        self._nbytes = 0
