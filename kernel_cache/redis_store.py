"""The shared tier in Redis, for a fleet."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, cast

import redis
from redis.backoff import NoBackoff
from redis.lock import Lock
from redis.retry import Retry

from kernel_cache.entry import FORMAT
from kernel_cache.store import LOCK_POLL_SECONDS, StoreError, StoreFullError, as_store_error

# Redis evicts nothing, so kernels must leave room for jobs and their tensors.
_USABLE_SHARE = 0.75
_ROOM_CHECK_SECONDS = 0.25


def key_of(kernel_id: str) -> str:
    return f"kernelmill:{FORMAT}:{kernel_id}"


class _LeavesReplicas:
    """Drops a connection to a replica.

    After a failover the old primary keeps its connections, but its name leads to the new primary.
    """

    def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().read_response(*arguments, **options)  # type: ignore[misc]
        except redis.ResponseError as error:
            # Inside a script, Redis 6 gives the error's code only as a part of its text.
            if isinstance(error, redis.ReadOnlyError) or "READONLY" in str(error):
                self.disconnect()  # type: ignore[attr-defined]
                raise redis.ConnectionError("this Redis is a read-only replica") from error
            raise


def connect(url: str, timeout_seconds: float, **options: Any) -> redis.Redis:
    """A thread-safe client, which connects on first use and never waits for ever."""
    client = redis.Redis.from_url(
        url,
        protocol=2,
        socket_timeout=timeout_seconds,
        socket_connect_timeout=timeout_seconds,
        # One retry replaces a connection that a restart closed. A timeout is not retried.
        retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
        **options,
    )
    pool = client.connection_pool
    pool.connection_class = type("Connection", (_LeavesReplicas, pool.connection_class), {})
    return client


class RedisStore:
    tier = "redis"
    is_private = False

    def __init__(
        self,
        url: str,
        *,
        ttl_seconds: float,
        wait_seconds: float,
        timeout_seconds: float = 1.0,
        lease_seconds: float = 5.0,
    ) -> None:
        """The store connects on first use, and waits for a lock for up to `wait_seconds`.

        A lock's holder keeps renewing a short lease, so one that dies delays the others by no more.
        """
        self._redis = connect(url, timeout_seconds, max_connections=1024)
        # This connects to nothing, but raises now for an unknown option in the URL.
        self._redis.connection_pool.make_connection()
        self._ttl_ms = round(ttl_seconds * 1000)
        self._room_until = 0.0
        self._wait_seconds = wait_seconds
        self._lease_seconds = lease_seconds

    def get(self, kernel_id: str) -> bytes | None:
        with as_store_error(redis.RedisError):
            return cast(bytes | None, self._redis.getex(key_of(kernel_id), px=self._ttl_ms))

    def put(self, kernel_id: str, value: bytes) -> None:
        with as_store_error(redis.RedisError):
            key = key_of(kernel_id)
            if self._has_room():
                self._redis.set(key, value, px=self._ttl_ms)
            elif not self._redis.pexpire(key, self._ttl_ms):
                raise StoreFullError(f"Redis has used over {_USABLE_SHARE:.0%} of its maxmemory")

    @contextlib.contextmanager
    def lock(self, kernel_id: str) -> Iterator[None]:
        lock = self._redis.lock(
            f"kernelmill:lock:{kernel_id}",
            timeout=self._lease_seconds,
            sleep=LOCK_POLL_SECONDS,
            blocking_timeout=self._wait_seconds,
            thread_local=False,
        )
        with as_store_error(redis.RedisError):
            if not lock.acquire():
                raise StoreError(f"another process has held {kernel_id} for too long")
        done = threading.Event()
        threading.Thread(target=self._hold, args=(lock, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _has_room(self) -> bool:
        if time.monotonic() >= self._room_until:
            with contextlib.suppress(redis.ResponseError):  # An ACL may forbid INFO.
                memory = cast(dict[str, int], self._redis.info("memory"))
                if 0 < memory.get("maxmemory", 0) * _USABLE_SHARE < memory["used_memory"]:
                    return False
            self._room_until = time.monotonic() + _ROOM_CHECK_SECONDS
        return True

    def _hold(self, lock: Lock, done: threading.Event) -> None:
        """Renew the lock and then release it, on a thread of its own so that no caller waits."""
        with contextlib.suppress(redis.RedisError, OSError):  # The lease runs out by itself.
            while not done.wait(self._lease_seconds / 4):
                lock.reacquire()
            lock.release()
