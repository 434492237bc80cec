"""A service as the holder of its own tensors, which the fleet's other services may use."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import redis

from compiler.request import HOST
from service.fleet.absence import report_back
from service.fleet.leases import Leases
from service.fleet.registry import Listing
from service.fleet.runner import Runner
from service.scheduling.jobs import Worker
from service.scheduling.store import TensorStore


class Peer:
    def __init__(self, tensors: TensorStore, client: Any, lease_seconds: float) -> None:
        name = f"{socket.gethostname()}:service{os.getpid()}"
        self._tensors = tensors
        self._client = client
        self._leases = Leases(client, lease_seconds)
        self._listing = Listing(client, Worker(name, "cpu", HOST), tensors.holder)
        self._runner = Runner(name, tensors, client, self._leases)
        # One job at a time, as in a worker. That bounds their memory, which no budget here counts.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="peer")
        self._waiting: set[str] = set()

    def accept(self, job_id: str) -> None:
        if job_id not in self._waiting:  # Its sender repeats it while it is unclaimed.
            self._waiting.add(job_id)
            self._thread.submit(self._run, job_id)

    def stay_listed(self) -> None:
        self._leases.renew_held()
        with contextlib.suppress(redis.ResponseError):  # An ACL that forbids scripts.
            report_back(self._client, self._tensors)
            self._listing.extend(self._leases.seconds)

    def leave(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(redis.RedisError):
            self._listing.extend(0)

    def _run(self, job_id: str) -> None:
        self._waiting.discard(job_id)
        self._runner.run(job_id)
