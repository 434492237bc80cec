"""What `kernelmill worker` runs: a process for each device, replaced whenever it ends.

This process never touches CUDA, so it can fork, and a replacement has nothing to import.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator

import redis

from compiler.request import HOST
from service.devices.base import DeviceKind
from service.devices.cuda.process import discover_gpus
from service.errors import UnavailableError, UsageError
from service.fleet.connections import open_redis
from service.fleet.registry import Listing
from service.fleet.worker import CANNOT_START, STOP_SIGNALS, EngineOpener, Slot, work
from service.scheduling.jobs import Worker
from service.scheduling.references import new_holder
from service.settings import Settings
from service.system.supervisor import Supervisor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# This is the least time from one start of a process to the next.
_RESTART_SECONDS = 1.0
# A device that could not be opened is tried again after this long.
_RETRY_SECONDS = 15.0


def run_workers(settings: Settings, device: DeviceKind, open_engine: EngineOpener) -> None:
    """Run until SIGTERM or SIGINT, and then let running jobs finish. A second signal ends them."""
    _check_redis(settings)
    slots = _slots(device)
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    workers = [_WorkerProcess(settings, slot, open_engine) for slot in slots]
    while not signals:
        for worker in workers:
            worker.keep_running()
        time.sleep(_POLL_SECONDS)
    log.info("draining: running jobs finish, and no new one is taken")
    for worker in workers:
        worker.retire(signal.SIGTERM)
    while len(signals) == 1 and not all(worker.ending for worker in workers):
        time.sleep(_POLL_SECONDS)
    for worker in workers:
        worker.end()


class _WorkerProcess(Supervisor):
    def __init__(self, settings: Settings, slot: Slot, open_engine: EngineOpener) -> None:
        self._listing = Listing(open_redis(settings), slot.worker, slot.holder)
        self._has_ended = False
        self._next_start = time.monotonic() + _RESTART_SECONDS
        with _stop_signals_held():
            super().__init__(
                slot.worker.name, lambda _: sys.exit(work(settings, slot, open_engine)), forks=True
            )

    def keep_running(self) -> None:
        if self.ending and not self._has_ended:
            self._has_ended = True
            if self.exit_status == CANNOT_START:
                self._next_start = time.monotonic() + _RETRY_SECONDS
            else:
                self._listing.report_failure(f"its process ended ({self.ending})")
        if self._has_ended and time.monotonic() >= self._next_start:
            self._has_ended, self._next_start = False, time.monotonic() + _RESTART_SECONDS
            with _stop_signals_held():
                self.replace(f"it ended ({self.ending})")


@contextlib.contextmanager
def _stop_signals_held() -> Iterator[None]:
    """Block the stop signals, so that a child forked meanwhile has handlers before it gets one."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _slots(device: DeviceKind) -> list[Slot]:
    host = socket.gethostname()
    if device == "cpu":
        return [
            Slot(Worker(f"{host}:cpu{os.getpid()}", "cpu", HOST), None, new_holder(is_worker=True))
        ]
    try:
        gpus = discover_gpus()
    except UnavailableError as error:
        raise UnavailableError(f"{error}; for a worker with no GPU, give --device cpu") from None
    return [
        Slot(Worker(f"{host}:{x.ordinal}", "gpu", x.target), x.ordinal, new_holder(is_worker=True))
        for x in gpus
    ]


def _check_redis(settings: Settings) -> None:
    """Fail at once on a wrong password, but not on a Redis that is down, which may come up."""
    with contextlib.closing(open_redis(settings)) as client:
        try:
            client.ping()
        except (redis.AuthenticationError, redis.ResponseError) as error:
            raise UsageError(
                f"Redis refuses the user, password or database in --redis: {error}"
            ) from None
        except redis.RedisError as error:
            log.warning("waiting for Redis: %s", error)
