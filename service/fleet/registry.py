"""Which workers are live. Each keeps renewing its entry, by Redis's clock."""

import json
import time
from typing import Any

from service.jobs import Worker

_KEY = "kernelmill:workers"

# A lapsed entry stays a minute, so that a worker that has left differs from one that Redis forgot.
_ANNOUNCE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - 60)
redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
"""


class Listing:
    """One worker's entry. `token` tells apart workers that have the same name."""

    def __init__(self, client: Any, worker: Worker, token: str) -> None:
        self._member = json.dumps([*worker, token])
        self._announce = client.register_script(_ANNOUNCE)

    def extend(self, seconds: float) -> None:
        """Be listed for this long from now. With 0, leave."""
        self._announce([_KEY], [self._member, seconds])


class Roster:
    """The service's copy. If Redis restarts or goes quiet, each entry still lasts out its time."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._entries: dict[bytes, tuple[Worker, float]] = {}

    @property
    def live(self) -> list[Worker]:
        now = time.monotonic()
        return [worker for worker, until in self._entries.values() if until > now]

    def refresh(self) -> None:
        pipeline = self._client.pipeline(transaction=False)  # A full Redis refuses transactions.
        (seconds, microseconds), scores = (
            pipeline.time().zrange(_KEY, 0, -1, withscores=True).execute()
        )
        now = time.monotonic()
        offset = now - (seconds + microseconds / 1e6)
        entries = self._entries | {
            member: (Worker(*json.loads(member)[:3]), until + offset) for member, until in scores
        }
        self._entries = {key: entries[key] for key in sorted(entries) if entries[key][1] > now}
