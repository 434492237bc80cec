"""Whose work this is, and which work pauses for which.

A lane is a caller's share of a service. Each API key has two: one for work that is known to be
long, and one for the rest. Queues and devices are shared out between lanes, so what waits in one
lane holds up no other. A lane's busy seconds rise while it works, and fall while it does not.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

# This is the tag of every caller where there are no keys, and on the paths that need none.
NO_KEY = "0"

_LONG, _ORDINARY = "l", "o"
# A lane that has been busy for less than this never pauses.
_LEAST_BUSY_SECONDS = 0.1
# A lane's busy seconds rise no further than this. A pause lasts for at most a third of it.
_MOST_BUSY_SECONDS = 10.0
_RECHECK_SECONDS = 0.001

_lock = threading.Lock()
# This counts each lane's requests and jobs in this process.
_present: dict["Lane", int] = {}


class Lane:
    """Thread-safe. `lane_named` gives the only one of each name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.key_tag = name[:-1]
        self._is_long = name.endswith(_LONG)
        self._paused_threads = 0
        # These are its busy seconds at some time, that time, and their rate of change: 1 or -1.
        self._busy = 0.0, 0.0, -1
        self._next_check = self._booked_until = 0.0

    @property
    def long(self) -> "Lane":
        return lane_named(self.key_tag + _LONG)

    @property
    def is_present(self) -> bool:
        """Whether the lane has work here. It never has outside a service or a worker."""
        return self in _present

    def book(self, seconds: float) -> float:
        """Reserve the lane's next turn of this length, and give the time at which it starts."""
        with _lock:
            start = max(time.monotonic(), self._booked_until)
            self._booked_until = start + seconds
        return start

    def enter(self) -> None:
        """Make this the current lane, which has work here until `leave`."""
        current_lane.set(self)
        with _lock:
            _present[self] = _present.get(self, 0) + 1
            self._settle()

    def leave(self) -> None:
        with _lock:
            _present[self] -= 1
            if not _present[self]:
                del _present[self]
            self._settle()

    def should_pause(self) -> bool:
        """Whether a lane that has been less than half as busy has work. It is cheap to ask.

        Only a long lane pauses for a long one.
        """
        if len(_present) < 2 or (now := time.monotonic()) < self._next_check:
            return False
        own = self._busy_seconds(now)
        others = [x for x in [*_present] if self._is_long or not x._is_long]
        if own > _LEAST_BUSY_SECONDS and any(x._busy_seconds(now) < own / 2 for x in others):
            return True
        self._next_check = now + _RECHECK_SECONDS
        return False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A pause uses up busy seconds, so that no lane pauses for longer than it has worked."""
        self._count_paused(1)
        try:
            yield
        finally:
            self._count_paused(-1)

    def _count_paused(self, change: int) -> None:
        with _lock:
            self._paused_threads += change
            self._settle()

    def _busy_seconds(self, now: float) -> float:
        seconds, since, rate = self._busy
        return max(0, min(seconds + rate * (now - since), _MOST_BUSY_SECONDS))

    def _settle(self) -> None:
        now, is_working = time.monotonic(), self in _present and not self._paused_threads
        self._busy = self._busy_seconds(now), now, 1 if is_working else -1


_lanes: dict[str, Lane] = {}


def lane_named(name: str) -> Lane:
    return _lanes.get(name) or _lanes.setdefault(name, Lane(name))


def lane_of(key_tag: str) -> Lane:
    """The lane in which a key's requests start."""
    return lane_named(key_tag + _ORDINARY)


current_lane = ContextVar("lane", default=lane_of(NO_KEY))  # noqa: B039 (it is shared on purpose)
# Jobs that give memory back use this lane. They go before all others, as its name sorts first.
FREEING = lane_of("!")
