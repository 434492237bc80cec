"""A service as the holder of its own tensors, which the fleet's other services may use."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import redis

from compiler.request import HOST
from service.fleet.absence import drop_given_up
from service.fleet.intake import Intake
from service.fleet.leases import Leases
from service.fleet.registry import Listing
from service.fleet.runner import JobRunner
from service.scheduling.jobs import Worker
from service.scheduling.tensor_store import TensorStore


class Peer:
    def __init__(self, tensors: TensorStore, client: Any, lease_seconds: float) -> None:
        name = f"{socket.gethostname()}:service{os.getpid()}"
        self._tensors = tensors
        self._client = client
        self._leases = Leases(client, lease_seconds, is_worker=False)
        self._listing = Listing(client, Worker(name, "cpu", HOST), tensors.holder)
        runner = JobRunner(name, tensors, client, self._leases)
        # As in a worker, few jobs run at a time. That bounds their memory, which no budget counts.
        self._intake = Intake(self._leases, [tensors.holder], runner.run, lambda: self._is_open)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="peer")
        self._is_open, self._is_due = True, False

    def wake(self) -> None:
        """Serve the jobs that wait. A sender wakes us again for as long as its job is unclaimed."""
        if not self._is_due:
            self._is_due = True
            self._thread.submit(self._serve)

    def stay_listed(self) -> None:
        self._leases.renew_held()
        with contextlib.suppress(redis.ResponseError):  # An ACL may forbid scripts.
            drop_given_up(self._client, self._tensors)
            self._listing.extend(self._leases.seconds)

    def leave(self) -> None:
        self._is_open = False
        self._thread.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(redis.RedisError):
            self._listing.extend(0)

    def _serve(self) -> None:
        self._is_due = False
        with contextlib.suppress(redis.RedisError):  # The dispatcher's next poll reports it.
            while self._is_open and self._intake.serve(self._tensors.holder):
                pass
