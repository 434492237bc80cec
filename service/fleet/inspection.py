"""What a Redis says of its own configuration. An ACL may forbid each of these questions."""

import contextlib
import logging
from typing import Any

import redis

log = logging.getLogger(__name__)

_ASSUMED_MAXMEMORY = 2**30


def memory_bytes(client: Any) -> int:
    """How much Redis may hold: its maxmemory, or else half of its machine's memory."""
    try:
        memory = client.info("memory")
    except redis.ResponseError:
        return _ASSUMED_MAXMEMORY
    limit = memory.get("maxmemory") or memory.get("total_system_memory", 0) // 2
    return int(limit or _ASSUMED_MAXMEMORY)


def warn_of_risks(client: Any) -> None:
    try:
        memory = client.info("memory")
        if memory.get("maxmemory") and memory.get("maxmemory_policy") != "noeviction":
            log.warning("Redis may evict jobs and kernels; set its maxmemory-policy to noeviction")
    except redis.ResponseError:
        log.warning("Redis forbids INFO, so it is taken to hold %d MiB", _ASSUMED_MAXMEMORY >> 20)
    saves = False
    with contextlib.suppress(redis.ResponseError):
        saves = bool(client.info("persistence").get("aof_enabled"))
    with contextlib.suppress(redis.ResponseError):
        saves |= bool(client.config_get("save").get("save"))
    if saves:
        log.warning(
            "Redis saves to its disk, where tensors on their way to workers would end up; "
            'start it with --save "" --appendonly no'
        )
