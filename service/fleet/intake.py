"""Which jobs a worker takes, and when: lanes in turn, and other lanes' jobs beside a long one."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import redis

from service.fleet.leases import Claim, Leases

log = logging.getLogger(__name__)

# Jobs are taken beside one that has run this long. Until then they may find an idle worker.
_LONG_SECONDS = 0.02
_POLL_SECONDS = 0.01
_MOST_JOBS = 8


class Intake:
    """Runs one job at a time on the caller's thread, so that a lone job changes no thread.

    While a job runs long and no worker is idle, each other lane may have one job beside it.
    """

    def __init__(
        self,
        leases: Leases,
        addresses: Sequence[str],
        run: Callable[[Claim], object],
        is_open: Callable[[], bool],
    ) -> None:
        self._leases = leases
        self._addresses = list(addresses)
        self._run = run
        self._is_open = is_open
        self._started: dict[str, float] = {}  # When each running job began, by its lane.
        self._changed = threading.Condition()
        self._threads = ThreadPoolExecutor(_MOST_JOBS - 1, thread_name_prefix="beside")
        self._watcher: threading.Thread | None = None

    def serve(self, address: str) -> bool:
        """Run the address's next job and wait for any beside it. Returns False if it has none."""
        if not (claim := self._leases.claim(address)):
            return False
        self._started[claim.lane] = time.monotonic()
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="intake", daemon=True)
            self._watcher.start()
        self._finish(claim)
        with self._changed:
            self._changed.wait_for(lambda: not self._started)
        return True

    def _finish(self, claim: Claim) -> None:
        try:
            self._run(claim)
        except Exception:
            log.exception("a job could not be handled")
        finally:
            with self._changed:
                del self._started[claim.lane]
                self._changed.notify()

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            if self._started:
                try:
                    with self._changed:
                        self._take_beside()
                except redis.RedisError:  # The heartbeat reports Redis's failures.
                    time.sleep(self._leases.seconds / 10)

    def _take_beside(self) -> None:
        if not (self._started and time.monotonic() - min(self._started.values()) > _LONG_SECONDS):
            return
        self._addresses.reverse()  # The addresses take turns at going first.
        for address in self._addresses:
            has_room = len(self._started) < _MOST_JOBS and self._is_open()
            if has_room and (claim := self._leases.claim(address, busy_lanes=list(self._started))):
                self._started[claim.lane] = time.monotonic()
                self._threads.submit(self._finish, claim)
