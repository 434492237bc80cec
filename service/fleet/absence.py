"""What becomes of the tensors of a worker or a service that is no longer listed.

One that is frozen or busy still has its connections to Redis, and its tensors may come back. One
with no connection has died or is cut off, and nothing tells which. So before a service calls a
tensor lost it gives the tensor up, and a holder that returns drops those before it is listed again.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import redis

from service.scheduling.tensor_store import TensorStore


def _key(holder: str) -> str:
    return f"kernelmill:given-up:{holder}"


def drop_given_up(client: Any, tensors: TensorStore) -> None:
    """Drop the tensors that were given up meanwhile. Call it before each renewal of a listing.

    It also names the connection after the holder, which is what `is_connected` looks for.
    """
    pipeline = client.pipeline(transaction=False)
    pipeline.client_setname(tensors.holder).zrange(_key(tensors.holder), 0, -1)
    _, given_up = pipeline.execute(raise_on_error=False)  # Redis may not let it name a connection.
    if isinstance(given_up, redis.RedisError):
        raise given_up
    if given_up:
        ids = [tensor_id.decode() for tensor_id in given_up]
        tensors.free(ids, "was lost while the process that kept it was out of reach")
        client.zrem(_key(tensors.holder), *given_up)


def is_connected(client: Any, holder: str) -> bool:
    """Whether the holder has a connection. It is False too if Redis forbids CLIENT LIST."""
    with contextlib.suppress(redis.ResponseError):
        return any(one.get("name") == holder for one in client.client_list())
    return False


def give_up(client: Any, holder: str, ids: Sequence[str], idle_seconds: float) -> None:
    """Record that these tensors are lost, for as long as they could still exist."""
    pipeline = client.pipeline(transaction=False).zadd(_key(holder), dict.fromkeys(ids, 0))
    pipeline.pexpire(_key(holder), round(idle_seconds * 1000)).execute()
