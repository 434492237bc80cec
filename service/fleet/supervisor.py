"""What `kernelmill worker` runs: a process for each device, replaced whenever it ends.

This process never touches CUDA, so it can fork, and a replacement has nothing to import.
"""

import contextlib
import logging
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import redis

from compiler.request import HOST
from service.devices.cuda_process import discover_gpus
from service.errors import UnavailableError, UsageError
from service.fleet.connections import open_redis
from service.fleet.registry import Listing
from service.fleet.worker import CANNOT_START, STOP_SIGNALS, Slot, work
from service.jobs import DeviceKind, Worker
from service.settings import Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
# The least time from one start to the next, and the same for a device that could not be opened.
_RESTART_SECONDS = 1.0
_RETRY_SECONDS = 15.0


def supervise(settings: Settings, device: DeviceKind) -> None:
    """Until SIGTERM or SIGINT, after which running jobs finish. A second signal ends them."""
    _check_redis(settings)
    children = [_Child(settings, slot) for slot in _slots(device)]
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    while not signals:
        for child in children:
            child.keep_running()
        wait([child.process.sentinel for child in children if child.process], _POLL_SECONDS)
    log.info("draining: running jobs finish, and no new one is taken")
    processes = [child.process for child in children if child.process]
    for process in processes:
        process.terminate()
    for process in processes:
        while process.is_alive():
            if len(signals) > 1:
                process.kill()
            process.join(_POLL_SECONDS)


class _Child:
    def __init__(self, settings: Settings, slot: Slot) -> None:
        self.process: BaseProcess | None = None
        self._settings = settings
        self._slot = slot
        self._listing = Listing(open_redis(settings), slot.worker, slot.token)
        self._next_start = 0.0

    def keep_running(self) -> None:
        if self.process and (status := self.process.exitcode) is not None:
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            log.warning(
                "replacing the process of %s, which ended (%s)", self._slot.worker.name, how
            )
            if status == CANNOT_START:
                self._next_start = time.monotonic() + _RETRY_SECONDS
            else:
                self._listing.report_failure(f"its process ended ({how})")
            self.process.close()
            self.process = None
        if self.process is None and time.monotonic() >= self._next_start:
            self._next_start = time.monotonic() + _RESTART_SECONDS
            self.process = multiprocessing.get_context("fork").Process(
                target=lambda: sys.exit(work(self._settings, self._slot))
            )
            # Held back until the child has handlers of its own, or it could miss the order to stop.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            self.process.start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _slots(device: DeviceKind) -> list[Slot]:
    host, token = socket.gethostname(), secrets.token_hex(8)
    if device == "cpu":
        return [Slot(Worker(f"{host}:cpu{os.getpid()}", "cpu", HOST), None, token)]
    try:
        gpus = discover_gpus()
    except UnavailableError as error:
        raise UnavailableError(f"{error}; for a worker with no GPU, give --device cpu") from None
    return [Slot(Worker(f"{host}:{x.ordinal}", "gpu", x.target), x.ordinal, token) for x in gpus]


def _check_redis(settings: Settings) -> None:
    """A Redis that is down may come up, but a wrong password will not come right."""
    with contextlib.closing(open_redis(settings)) as client:
        try:
            client.ping()
        except (redis.AuthenticationError, redis.ResponseError) as error:
            raise UsageError(
                f"Redis refuses the user, password or database in --redis: {error}"
            ) from None
        except redis.RedisError as error:
            log.warning("waiting for Redis: %s", error)
