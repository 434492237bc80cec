"""The cache of an engine that is given none."""

import os
from pathlib import Path

from kernel_cache.cache import KernelCache
from kernel_cache.defaults import cache_in, usual_folder

_PREFIX = "KERNELMILL_CACHE_"
# A folder that cannot be written is worth one warning in a script, and then memory will do.
_SKIP_SECONDS = 3600


def default_cache() -> KernelCache:
    """A cache in the folder that a service uses, with the same limits."""
    given = {name for name, value in os.environ.items() if value and name.startswith(_PREFIX)}
    if given <= {f"{_PREFIX}DIR"}:
        folder = Path(os.path.expanduser(os.environ[f"{_PREFIX}DIR"])) if given else usual_folder()
        return cache_in(folder.absolute(), skip_seconds=_SKIP_SECONDS)
    from service.settings import Settings  # Slow to import, and often not needed.

    return Settings.load().open_cache(skip_seconds=_SKIP_SECONDS)
