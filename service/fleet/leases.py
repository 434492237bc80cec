"""A job's one key in Redis, which holds first its message and then its worker's lease.

The service writes the message, to expire with the job's deadline. One worker claims it, which
leaves a short lease that the worker renews. So a Celery task that comes twice or late does nothing,
deleting the key cancels the job, and a key that vanishes is a lost job. Only Redis's clock is read.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from service.system.deadline import Deadline

LEASED = b"@"

# Each starts with a write that frees or takes no memory, after which a full Redis lets it finish.
_CLAIM = """
local left = redis.call('PTTL', KEYS[1])
if left < 0 or redis.call('GETRANGE', KEYS[1], 0, 0) == '@' then return nil end
local message = redis.call('GETDEL', KEYS[1])
redis.call('SET', KEYS[1], '@', 'PX', ARGV[1])
return {message, left}
"""
# The lease is left to lapse: if the reply goes astray, that is how the service finds out.
_REPLY = """
if redis.call('PEXPIRE', KEYS[1], ARGV[1]) == 0 then return 0 end
redis.call('RPUSH', KEYS[2], ARGV[2])
redis.call('PEXPIRE', KEYS[2], ARGV[1])
return 1
"""


def job_key(job_id: str) -> str:
    return f"kernelmill:job:{job_id}"


def replies_key(service_id: str) -> str:
    return f"kernelmill:replies:{service_id}"


class Leases:
    """A worker's side of the jobs' keys."""

    def __init__(self, client: Any, seconds: float) -> None:
        self.seconds = seconds
        self._client = client
        self._lease_ms = round(seconds * 1000)
        # By job: its deadline, and a later one, by which its work must have noticed the first.
        self._held: dict[str, tuple[Deadline, Deadline]] = {}
        self._claim = client.register_script(_CLAIM)
        self._reply = client.register_script(_REPLY)

    def claim(self, job_id: str) -> tuple[bytes, float] | None:
        """The message and the seconds left for it, unless it is expired, cancelled or taken."""
        claimed = self._claim([job_key(job_id)], [self._lease_ms])
        return claimed and (claimed[0], claimed[1] / 1000)

    @contextlib.contextmanager
    def holding(self, job_id: str, seconds: float) -> Iterator[Deadline]:
        """The deadline of a claimed job, whose lease `renew_held` keeps meanwhile."""
        self._held[job_id] = Deadline(seconds), Deadline(seconds + self.seconds)
        try:
            yield self._held[job_id][0]
        finally:
            del self._held[job_id]

    @property
    def is_stuck(self) -> bool:
        """Whether a job is still running a whole lease after its deadline."""
        return any(last.seconds_left < 0 for _, last in self._held.copy().values())

    def renew_held(self) -> None:
        """Renew each running job's lease, and cancel the jobs that nobody waits for."""
        for job_id, (deadline, _) in self._held.copy().items():
            if not self.renew(job_id):
                deadline.cancel()

    def renew(self, job_id: str) -> bool:
        """False once nobody waits for the job."""
        return bool(self._client.pexpire(job_key(job_id), self._lease_ms))

    def reply(self, job_id: str, service_id: str, reply: bytes) -> bool:
        """False, with nothing sent, once nobody waits for the job."""
        keys = [job_key(job_id), replies_key(service_id)]
        return bool(self._reply(keys, [self._lease_ms, reply]))
