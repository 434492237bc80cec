"""What the cache asks of the tier that processes share."""

from contextlib import AbstractContextManager
from typing import Protocol


class StoreError(Exception):
    """The store is down, full or frozen. The cache counts this and carries on without it."""


class Store(Protocol):
    @property
    def tier(self) -> str:
        """The store's name in metrics."""

    def get(self, kernel_id: str) -> bytes | None:
        """The stored value, whose expiry this renews."""

    def put(self, kernel_id: str, value: bytes) -> None: ...

    def lock(self, kernel_id: str) -> AbstractContextManager[None]:
        """Exclude other processes. A holder that dies or hangs holds the rest up only briefly."""
