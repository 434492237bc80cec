"""A least-recently-used cache that threads share and that survives a fork."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import cachetools

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")

_caches: "weakref.WeakSet[Lru[Any, Any]]" = weakref.WeakSet()


class Lru(Generic[Key, Item]):
    """The items used last whose sizes fit `capacity`. The newest stays whatever its size."""

    def __init__(self, capacity: int, size_of: Callable[[Item], int] = lambda _: 1) -> None:
        self.capacity = capacity
        self._items = cachetools.LRUCache[Key, Item](
            capacity, lambda item: min(size_of(item), capacity)
        )
        self._lock = threading.Lock()
        _caches.add(self)

    @property
    def size(self) -> int:
        return int(self._items.currsize)

    def get(self, key: Key) -> Item | None:
        with self._lock:
            try:
                return self._items[key]
            except KeyError:
                return None

    def put(self, key: Key, item: Item) -> Item:
        with self._lock:
            self._items[key] = item
        return item

    def clear(self) -> None:
        with self._lock:
            self._items.clear()

    def _recover_from_fork(self) -> None:
        # A thread that the child lacks may have been half way through a change.
        if self._lock.locked():
            self._lock = threading.Lock()
            self._items = cachetools.LRUCache(self.capacity, self._items.getsizeof)


def _after_fork() -> None:
    for cache in _caches:
        cache._recover_from_fork()


os.register_at_fork(after_in_child=_after_fork)
