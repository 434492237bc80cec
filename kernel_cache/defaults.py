"""The cache that a process has unless it is told otherwise."""

import functools
from pathlib import Path

import platformdirs

from kernel_cache.cache import MEMORY_BYTES, KernelCache
from kernel_cache.folder_store import FolderStore
from kernel_cache.store import SharedTier

DISK_BYTES = 2**30
TTL_SECONDS = 30 * 24 * 3600


def usual_folder() -> Path:
    return platformdirs.user_cache_path("kernelmill")


def cache_in(
    folder: Path,
    shared: SharedTier | None = None,
    *,
    memory_bytes: int = MEMORY_BYTES,
    disk_bytes: int = DISK_BYTES,
    ttl_seconds: float = TTL_SECONDS,
    wait_seconds: float = 60,
    skip_seconds: float = 2,
) -> KernelCache:
    """A cache with host code in the folder. All else goes to `shared` if given, or there too."""
    store = functools.partial(
        FolderStore,
        folder,
        limit_bytes=disk_bytes,
        ttl_seconds=ttl_seconds,
        wait_seconds=wait_seconds,
    )
    cache = functools.partial(KernelCache, memory_bytes=memory_bytes, skip_seconds=skip_seconds)
    return cache(shared or store(), private=cache(store(is_private=True)))
