"""Time limits that work checks as it goes."""

import math
import time


class DeadlineError(Exception):
    """The work ran out of time or was cancelled, and has stopped."""


class Deadline:
    """When work must stop. Another thread may bring it forward with `cancel`."""

    __slots__ = ("_end",)

    def __init__(self, seconds: float = math.inf) -> None:
        self._end = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def cancel(self) -> None:
        self._end = min(self._end, time.monotonic())

    def check(self) -> None:
        if time.monotonic() >= self._end:
            raise DeadlineError("the execution ran past its time limit and was stopped")
