"""The thread that lists a worker while it takes jobs, and notices when its job should stop."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable

import redis

from service.fleet.leases import Leases
from service.fleet.registry import Listing

log = logging.getLogger(__name__)

_BEATS_PER_LEASE = 10
_UNLISTED_BEAT_SECONDS = 0.1
# A worker is listed once it has consumed for this long. Redis would have refused it by then.
_PROBATION_SECONDS = 0.05


class Heartbeat:
    def __init__(self, listing: Listing, leases: Leases, rehearse: Callable[[], None]) -> None:
        """`rehearse` raises a RedisError unless Redis would let the worker do a job."""
        self.is_draining = False
        self.can_work = False  # Whether a rehearsal has passed since the last failure.
        self._listing = listing
        self._leases = leases
        self._rehearse = rehearse
        self._consuming_since = math.inf
        self._is_listed = self._was_ever_listed = False
        self._logged_failure = ""
        self._supervisor = os.getppid()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def start(self, drop_given_up: Callable[[], None]) -> None:
        """`drop_given_up` is called before each renewal of the worker's listing."""
        self._drop_given_up = drop_given_up
        self._thread.start()

    def stop(self, *, is_replaced: bool) -> None:
        """End the beats. A worker that `is_replaced` stays listed, so that jobs wait for it."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        with contextlib.suppress(redis.RedisError):
            self._listing.extend(2 * self._leases.seconds if is_replaced else 0)

    def note_consuming(self, is_consuming: bool) -> None:
        self._consuming_since = time.monotonic() if is_consuming else math.inf

    def note_failure(self, error: Exception) -> None:
        """Stop taking jobs. The listing is left to lapse, so that jobs wait out a short outage."""
        self.can_work = self._is_listed = False
        if str(error) != self._logged_failure:
            self._logged_failure = str(error)
            log.error("%s cannot take jobs: %s", self._listing.worker.name, error)
        if isinstance(error, redis.ResponseError):
            self._listing.report_failure(f"Redis refuses it: {error}")

    def _beat(self) -> None:
        while True:
            if self._leases.is_stuck:
                log.error("ending this process, which is stuck long past its job's deadline")
                os._exit(1)
            if os.getppid() != self._supervisor:
                log.error("ending this process, as the command that started it was killed")
                os._exit(1)
            try:
                self._leases.renew_held()
                self._update_listing()
            except redis.RedisError as error:
                self.note_failure(error)
            beat_seconds = self._leases.seconds / _BEATS_PER_LEASE
            if self._stopped.wait(beat_seconds if self._is_listed else _UNLISTED_BEAT_SECONDS):
                return

    def _update_listing(self) -> None:
        if not self.can_work:
            self._rehearse()
            self.can_work = True
        if self.is_draining:
            self._listing.extend(0)
        elif time.monotonic() - self._consuming_since > _PROBATION_SECONDS:
            self._drop_given_up()
            self._listing.extend(self._leases.seconds)
            name, _, target = self._listing.worker
            if not self._was_ever_listed:
                log.info("%s takes jobs for %s, as process %d", name, target, os.getpid())
            elif not self._is_listed:
                log.info("%s takes jobs again", name)
            self._is_listed = self._was_ever_listed = True
            self._logged_failure = ""
