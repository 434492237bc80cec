"""Time limits that work checks as it goes."""

import contextlib
import math
import time
from collections.abc import Callable

from service.system.lanes import current_lane

_NAP_SECONDS = 0.005
# Work pauses for no longer than this and the time that it has run, so small requests stay quick.
_FREE_PAUSE_SECONDS = 0.15


class DeadlineError(Exception):
    """The work ran out of time or was cancelled, and has stopped."""


class Deadline:
    """When work must stop, and whose it is. Another thread may bring it forward with `cancel`."""

    __slots__ = ("_end", "_limit", "_pause_from", "goes_elsewhere", "lane")

    def __init__(self, seconds: float = math.inf) -> None:
        now = time.monotonic()
        self._end = self._limit = now + seconds
        # The work may pause for as long as has passed since this time, which each pause advances.
        self._pause_from = now - _FREE_PAUSE_SECONDS
        self.lane = current_lane.get()
        # Work that could run elsewhere sets this. A device calls it with whether another lane holds
        # the work up, and gives the work back if it answers true.
        self.goes_elsewhere: Callable[[bool], bool] | None = None

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def for_unstoppable_work(self, grace_seconds: float) -> "Deadline":
        """A deadline that ends this long after the time limit, even if there was a `cancel`.

        If the limit has passed, or there is none, it ends this long from now.
        """
        left = self._limit - time.monotonic()
        return Deadline(grace_seconds + (left if 0 < left < math.inf else 0))

    def cancel(self) -> None:
        self._end = min(self._end, time.monotonic())

    def check(self) -> None:
        if time.monotonic() >= self._end:
            raise DeadlineError("the execution ran past its time limit and was stopped")

    def give_way(self) -> None:
        """As `check`, after any pause for less busy lanes."""
        if self.should_pause():
            self.pause()
        self.check()

    def should_pause(self) -> bool:
        return self.lane.should_pause() and time.monotonic() - self._pause_from > _NAP_SECONDS

    def pause(self, may_pause: Callable[[], bool] = lambda: True) -> None:
        """Sleep while a less busy lane has work, unless this thread runs an event loop."""
        import asyncio  # Slow to import, and an engine on its own never pauses.

        with contextlib.suppress(RuntimeError):
            if asyncio.get_running_loop():  # The other lanes need the loop too.
                return
        with self.lane.paused():
            while self.seconds_left > 0 and self.should_pause() and may_pause():
                before, started = self._pause_from, time.monotonic()
                time.sleep(_NAP_SECONDS)
                # Several threads may share a deadline, and their naps count once.
                self._pause_from = max(self._pause_from, before + 2 * (time.monotonic() - started))


NO_DEADLINE = Deadline()
