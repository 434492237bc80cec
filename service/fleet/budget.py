"""The share of Redis's memory that tensors may take, over all the services that use it."""

from typing import Any

from service.errors import BusyError

_KEY = "kernelmill:budget"

# Members read "bytes:job" and are scored by their expiry, in case their service dies. A job's id
# starts with its API key's tag. An API key that holds at most a quarter of the limit may take the
# total up to a quarter past it.
_RESERVE = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
local function tag_of(member) return string.match(member, ':(.*)%a%.') end
local total, own, limit, tag = 0, 0, tonumber(ARGV[3]), tag_of(ARGV[1])
for _, member in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
    local bytes = string.match(member, '^%d+')
    total = total + bytes
    if tag_of(member) == tag then own = own + bytes end
end
if total > limit and (own > limit / 4 or total > limit * 1.25) then
    redis.call('ZREM', KEYS[1], ARGV[1])
    return 0
end
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return 1
"""


class TensorBudget:
    def __init__(self, client: Any) -> None:
        self.limit_bytes = 0  # It is set once Redis has answered, before any worker is known.
        self._client = client
        self._reserve = client.register_script(_RESERVE)

    def set_limit(self, redis_bytes: int) -> None:
        """Tensors get half of Redis. The rest is for kernels, messages and its own buffers."""
        self.limit_bytes = redis_bytes // 2

    def reserve(self, job_id: str, nbytes: int, milliseconds: int) -> None:
        if not self._reserve([_KEY], [f"{nbytes}:{job_id}", milliseconds, self.limit_bytes]):
            raise BusyError(
                f"other requests hold too much of the {self.limit_bytes:,} bytes that may be on "
                "their way to and from workers; try again soon"
            )

    def release(self, job_id: str, nbytes: int) -> None:
        self._client.zrem(_KEY, f"{nbytes}:{job_id}")
