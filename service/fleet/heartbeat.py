"""The thread that shows a worker to be alive, and that notices when its job should stop."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

import redis

from service.devices.base import Deadline
from service.fleet.registry import Listing
from service.fleet.tickets import Leases

log = logging.getLogger(__name__)

_BEATS_PER_LEASE = 10


class _Running(NamedTuple):
    job_id: str
    deadline: Deadline
    stuck_after: Deadline


class Heartbeat:
    def __init__(self, listing: Listing, leases: Leases) -> None:
        self.is_draining = False
        self._listing = listing
        self._leases = leases
        self._running: _Running | None = None
        self._supervisor = os.getppid()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, *, is_replaced: bool) -> None:
        """A worker that is being replaced stays listed, so that jobs wait for its successor."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        with contextlib.suppress(redis.RedisError):
            self._listing.extend(2 * self._leases.seconds if is_replaced else 0)

    @contextlib.contextmanager
    def running(self, job_id: str, seconds: float) -> Iterator[Deadline]:
        deadline = Deadline(seconds)
        self._running = _Running(job_id, deadline, Deadline(seconds + self._leases.seconds))
        try:
            yield deadline
        finally:
            self._running = None

    def _beat(self) -> None:
        while True:
            running = self._running
            if running and running.stuck_after.seconds_left < 0:
                log.error("ending this process, which is stuck long past its job's deadline")
                os._exit(1)
            if os.getppid() != self._supervisor:
                log.error("ending this process, as the command that started it was killed")
                os._exit(1)
            with contextlib.suppress(redis.RedisError):  # Celery reports it, and reconnects.
                if running and not self._leases.renew(running.job_id):
                    running.deadline.cancel()
                self._listing.extend(0 if self.is_draining else self._leases.seconds)
            if self._stopped.wait(self._leases.seconds / _BEATS_PER_LEASE):
                return
