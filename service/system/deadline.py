"""Time limits that work checks as it goes."""

import math
import time


class DeadlineError(Exception):
    """The work ran out of time or was cancelled, and has stopped."""


class Deadline:
    """When work must stop. Another thread may bring it forward with `cancel`."""

    __slots__ = ("_end", "_limit")

    def __init__(self, seconds: float = math.inf) -> None:
        self._end = self._limit = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def for_unstoppable_work(self, grace_seconds: float) -> "Deadline":
        """A little past the time limit, as if there had been no `cancel`, or else past now."""
        left = self._limit - time.monotonic()
        return Deadline(grace_seconds + (left if 0 < left < math.inf else 0))

    def cancel(self) -> None:
        self._end = min(self._end, time.monotonic())

    def check(self) -> None:
        if time.monotonic() >= self._end:
            raise DeadlineError("the execution ran past its time limit and was stopped")


NO_DEADLINE = Deadline()
