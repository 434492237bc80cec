"""Which workers are live, and which are failing. Each renews its entries, by Redis's clock."""

import contextlib
import json
import time
from typing import Any, NamedTuple

import redis

from service.scheduling.jobs import Worker
from service.scheduling.references import is_worker

_LIVE = "kernelmill:workers"
_FAILING = "kernelmill:failing"

# A failure is listed for longer than `kernelmill worker` waits before it tries a device again.
FAILURE_SECONDS = 30

# A lapsed entry stays a minute, so that a worker that has left differs from one that Redis forgot.
_ANNOUNCE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - 60)
redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
"""


class Failure(NamedTuple):
    name: str
    device: str
    reason: str


class Listing:
    """The entry of a worker, or of a service, which is listed as a holder of tensors alone."""

    def __init__(self, client: Any, worker: Worker, holder: str) -> None:
        self.worker = worker
        self._client = client
        self._member = json.dumps([*worker, holder])
        self._announce = client.register_script(_ANNOUNCE)

    def extend(self, seconds: float) -> None:
        """Stay listed for this long from now. With 0, the listing ends at once."""
        self._announce([_LIVE], [self._member, seconds])

    def report_failure(self, reason: str) -> None:
        """Tell the services, if Redis lets us. It uses no script, as scripts may be what fails."""
        member = json.dumps(Failure(self.worker.name, self.worker.device, reason))
        with contextlib.suppress(redis.RedisError):
            self._client.zadd(_FAILING, {member: self._client.time()[0] + FAILURE_SECONDS})
            self._client.pexpire(_FAILING, FAILURE_SECONDS * 1000)


class WorkerRegistry:
    """A service's copy of the listings. Each lasts out its time even if Redis loses it."""

    def __init__(self, client: Any) -> None:
        self.failures: set[Failure] = set()
        self._client = client
        self._entries: dict[str, tuple[Worker, float]] = {}
        self._redis_seconds = 0
        self._offset = 0.0

    @property
    def redis_seconds(self) -> float:
        """The time by Redis's clock, with no I/O."""
        return time.monotonic() - self._offset

    @property
    def live(self) -> list[Worker]:
        return sorted(self._live_workers().values())

    def _live_workers(self) -> dict[str, Worker]:
        now = time.monotonic()
        entries = self._entries.items()
        return {holder: x for holder, (x, until) in entries if until > now and is_worker(holder)}

    def worker_holders(self, device: str) -> list[str]:
        return [holder for holder, one in self._live_workers().items() if one.device == device]

    @property
    def holders(self) -> list[str]:
        now = time.monotonic()
        return [holder for holder, (_, until) in self._entries.items() if until > now]

    def refresh(self) -> None:
        pipeline = self._client.pipeline(transaction=False)  # A full Redis refuses transactions.
        pipeline.time().zrange(_LIVE, 0, -1, withscores=True).zrange(_FAILING, 0, -1)
        # Being a write, this also finds out when our Redis has become a replica.
        pipeline.zremrangebyscore(_FAILING, "-inf", self._redis_seconds)
        (self._redis_seconds, microseconds), scores, failures, _ = pipeline.execute()
        now = time.monotonic()
        self._offset = now - (self._redis_seconds + microseconds / 1e6)
        entries = self._entries.copy()
        for member, until in scores:
            *worker, holder = json.loads(member)
            entries[holder] = Worker(*worker), until + self._offset
        self._entries = {holder: entry for holder, entry in entries.items() if entry[1] > now}
        self.failures = {Failure(*json.loads(member)) for member in failures}
