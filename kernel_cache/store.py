"""What the cache asks of the tier that processes share."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

LOCK_POLL_SECONDS = 0.005


class StoreError(Exception):
    """The store is down or frozen. The cache counts this and carries on without it."""


class StoreFullError(StoreError):
    """The store has no room for a new entry, but can still be read."""


@contextlib.contextmanager
def as_store_error(*kinds: type[Exception]) -> Iterator[None]:
    kinds += (OSError,)
    try:
        yield
    except kinds as error:
        raise StoreError(str(error)) from error


class SharedTier(Protocol):
    @property
    def tier(self) -> str:
        """The store's name in metrics."""

    @property
    def is_private(self) -> bool:
        """Whether it gives only what this process's own user has written."""

    def get(self, kernel_id: str) -> bytes | None:
        """The stored value, whose expiry this renews."""

    def put(self, kernel_id: str, value: bytes) -> None: ...

    def lock(self, kernel_id: str) -> contextlib.AbstractContextManager[None]:
        """Exclude other processes. A holder that dies or hangs delays them only briefly."""
