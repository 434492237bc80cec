"""A job's key in Redis, which holds first its message and then its worker's lease.

The service writes the message, to expire with the job's deadline. One worker claims it, which
leaves a short lease that the worker renews. So a job runs once, deleting the key cancels the job,
and a key that vanishes is a lost job. Only Redis's clock is read.

A job is sent to an *address*: a kind of device, or the id of a holder of tensors. The ids of the
jobs that wait at an address are in a sorted set. An id starts with its lane's name and then the
time, so the set holds each lane's jobs together and in order.
"""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from service.fleet.connections import queue_name
from service.system.deadline import Deadline
from service.system.lanes import FREEING, Lane

LEASED = b"@"

# Each script's first write needs no memory, after which a full Redis lets the script finish.
# A claim looks at the lane that frees memory, then at the lanes after the last one served, and then
# at all. A busy worker claims only if a message lies in Celery's queue, which shows that no worker
# is idle, and it takes that message with the job.
_CLAIM = """
local lease_ms, prefix, last, freeing, needs_message = unpack(ARGV, 1, 5)
if needs_message == '1' and redis.call('LLEN', KEYS[2]) == 0 then return nil end
local is_running = {}
for i = 6, #ARGV do is_running[ARGV[i]] = true end
local function first(from, to)
    return redis.call('ZRANGEBYLEX', KEYS[1], from, to, 'LIMIT', 0, 1)[1]
end
for _, range in ipairs({{'-', '(' .. freeing .. '/'}, {'(' .. last .. '/', '+'}, {'-', '+'}}) do
    local id = first(range[1], range[2])
    while id do
        local lane, key = string.match(id, '^[^.]*'), prefix .. id
        if is_running[lane] then
            id = lane .. '/'
        else
            redis.call('ZREM', KEYS[1], id)
            local left = redis.call('PTTL', key)
            if left >= 0 and redis.call('GETRANGE', key, 0, 0) ~= '@' then
                local message = redis.call('GETDEL', key)
                redis.call('SET', key, '@', 'PX', lease_ms)
                if needs_message == '1' then redis.call('RPOP', KEYS[2]) end
                return {id, message, left}
            end
        end
        id = first('(' .. id, range[2])
    end
end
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


def new_job_id(lane: Lane, redis_seconds: float) -> str:
    return f"{lane.name}.{round(redis_seconds * 1e6):014x}{secrets.token_hex(8)}"


def waiting_key(address: str) -> str:
    return f"{queue_name(address)}:waiting"


def replies_key(service_id: str) -> str:
    return f"kernelmill:replies:{service_id}"


class Claim(NamedTuple):
    job_id: str
    message: bytes
    seconds_left: float

    @property
    def lane(self) -> str:
        return self.job_id.partition(".")[0]


class Leases:
    """A worker's side of the jobs' keys."""

    def __init__(self, client: Any, seconds: float, *, is_worker: bool = True) -> None:
        self._is_worker = is_worker
        self.seconds = seconds
        self._client = client
        self._lease_ms = round(seconds * 1000)
        # Each running job's deadline, and a later one by which the job must have stopped.
        self._held: dict[str, tuple[Deadline, Deadline]] = {}
        self._last_lanes: dict[str, str] = {}
        self._claim = client.register_script(_CLAIM)
        self._reply = client.register_script(_REPLY)

    def claim(self, address: str, busy_lanes: Sequence[str] = ()) -> Claim | None:
        """Claim the oldest job of the lane whose turn it is, passing over the `busy_lanes`."""
        last, needs_message = self._last_lanes.get(address, ""), busy_lanes and self._is_worker
        arguments = [self._lease_ms, job_key(""), last, FREEING.name, int(bool(needs_message))]
        found = self._claim([waiting_key(address), queue_name(address)], [*arguments, *busy_lanes])
        if not found:
            return None
        claim = Claim(found[0].decode(), found[1], found[2] / 1000)
        if claim.lane != FREEING.name:
            self._last_lanes[address] = claim.lane
        return claim

    @contextlib.contextmanager
    def holding(self, job_id: str, seconds: float) -> Iterator[Deadline]:
        """Give a claimed job its deadline, and have `renew_held` keep its lease meanwhile."""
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
        """Extend a job's lease. Returns False once nobody waits for the job."""
        return bool(self._client.pexpire(job_key(job_id), self._lease_ms))

    def reply(self, job_id: str, service_id: str, reply: bytes) -> bool:
        """Send a reply. Returns False, and sends nothing, once nobody waits for the job."""
        keys = [job_key(job_id), replies_key(service_id)]
        return bool(self._reply(keys, [self._lease_ms, reply]))
