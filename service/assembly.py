"""The cache and the engine that a set of settings describes."""

import contextlib
from collections.abc import Iterator

from kernel_cache.cache import KernelCache
from kernel_cache.folder_store import FolderStore
from kernel_cache.store import Store
from service.compile_pool import CompilePool
from service.devices.base import Device
from service.devices.cpu import CpuDevice
from service.engine import Compiler, Engine
from service.errors import UsageError
from service.settings import Settings


def open_cache(settings: Settings) -> KernelCache:
    ttl_seconds = settings.cache_ttl_seconds
    # Long enough for the holder to queue for a compile process and then use its whole limit.
    wait_seconds = 2 * settings.compile_seconds
    store: Store
    if settings.redis:
        from kernel_cache.redis_store import RedisStore  # Slow to import, and often not needed.

        url = settings.redis.get_secret_value()
        try:
            store = RedisStore(url, ttl_seconds=ttl_seconds, wait_seconds=wait_seconds)
        except (TypeError, ValueError):
            raise UsageError("the Redis URL has an option that is unknown or malformed") from None
    else:
        store = FolderStore(
            settings.cache_dir,
            limit_bytes=settings.cache_disk_bytes,
            ttl_seconds=ttl_seconds,
            wait_seconds=wait_seconds,
        )
    return KernelCache(store, memory_bytes=settings.cache_memory_bytes)


def make_engine(
    settings: Settings, *, gpu: Device | None = None, compiler: Compiler | None = None
) -> Engine:
    """An engine on the shared cache. With no `compiler` it compiles in this process."""
    return Engine(
        gpu=gpu,
        cpu=CpuDevice(settings.cpu_threads),
        cache=open_cache(settings),
        compiler=compiler,
        limits=settings.limits,
        max_output_bytes=settings.max_output_bytes,
    )


@contextlib.contextmanager
def pooled_engine(settings: Settings) -> Iterator[Engine]:
    """An engine that compiles in subprocesses, which warm up while the caller goes on."""
    pool = CompilePool(settings.compile_processes, time_limit_seconds=settings.compile_seconds)
    with contextlib.closing(pool):
        yield make_engine(settings, compiler=pool)
