"""A worker's proof that Redis lets it take and answer jobs, which an ACL may not."""

import contextlib
import secrets
from typing import Any

import redis

from service.devices.base import DeviceKind
from service.fleet.connections import queue_name
from service.fleet.leases import Leases, job_key, replies_key, waiting_key


def rehearse(client: Any, leases: Leases, device: DeviceKind) -> None:
    """Use each command and each kind of key that a job does. Raises what Redis says."""
    name = f"rehearsal:{secrets.token_hex(8)}"
    job, replies, chunk = job_key(name), replies_key(name), f"kernelmill:tensor:{name}"
    client.llen(queue_name(device))
    with contextlib.suppress(redis.OutOfMemoryError):  # A full Redis fails jobs, not the worker.
        client.set(job, b"job", px=round(leases.seconds * 1000))
        client.zadd(waiting_key(name), {name: 0})
        leases.claim(name)
        leases.reply(name, name, b"reply")
        client.brpop([replies], 0.01)
        client.pipeline().rpush(chunk, b"chunk").pexpire(chunk, 1000).execute()
        client.blpop([chunk], 0.01)
    client.unlink(job, replies, chunk, waiting_key(name))
