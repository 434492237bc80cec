"""Memory in front of a shared store, with one build per id across threads and processes."""

import contextlib
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from weakref import WeakSet, WeakValueDictionary

from kernel_cache.entry import DamagedEntryError, Entry
from kernel_cache.lru import Lru
from kernel_cache.store import SharedTier, StoreError, StoreFullError

MEMORY_BYTES = 64 * 2**20

log = logging.getLogger(__name__)

_caches: "WeakSet[KernelCache]" = WeakSet()


@dataclass
class Remembered:
    entry: Entry
    # The monotonic time at which to make sure again that the shared tier has the entry.
    renew_at: float


class KernelCache:
    """A thread-safe cache. Whatever goes wrong in its store counts as a miss, and never raises."""

    def __init__(
        self,
        store: SharedTier | None = None,
        *,
        private: "KernelCache | None" = None,
        memory_bytes: int = MEMORY_BYTES,
        skip_seconds: float = 2.0,
        renew_seconds: float = 30.0,
    ) -> None:
        """A store that fails is left alone for `skip_seconds`.

        An entry in use from memory is renewed in the store every `renew_seconds`, so that it
        neither expires there nor stays lost after the store restarts.

        `private` is the cache for host code. That runs inside this process, so nobody else may be
        able to write to its store.
        """
        self.store = store
        self.last_failure: str | None = None
        self.memory = Lru[str, Remembered](memory_bytes, lambda known: known.entry.nbytes)
        self._skip_seconds = skip_seconds
        self._renew_seconds = renew_seconds
        self._skip_until = -math.inf
        self._counts: Counter[tuple[str, str]] = Counter()
        self._new_locks()
        _caches.add(self)
        self.private = private or self
        if store and not (private or store.is_private):
            self.private = KernelCache(memory_bytes=memory_bytes)

    def _new_locks(self) -> None:
        self._turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def counts(self) -> Counter[tuple[str, str]]:
        """Events by tier and outcome: hit, miss, damaged, full, error or skipped."""
        with self._lock:
            own = self._counts.copy()
        return own if self.private is self else own + self.private.counts()

    def peek(self, kernel_id: str) -> Entry | None:
        """The entry if it can be had with no I/O, as an event loop needs."""
        known = self.memory.get(kernel_id)
        if known is None or known.renew_at <= time.monotonic():
            return None
        self._count("memory", "hit")
        return known.entry

    def get(self, kernel_id: str) -> Entry | None:
        return self._from_memory(kernel_id) or self._from_store(kernel_id)

    def get_or_build(self, kernel_id: str, build: Callable[[], Entry]) -> tuple[Entry, bool]:
        """The entry, and False for the one caller whose `build` made it."""
        if entry := self._from_memory(kernel_id):
            return entry, True
        with self._lock:
            turn = self._turns.setdefault(kernel_id, threading.Lock())
        # A build that fails or is cancelled costs its own caller only: the next takes its turn.
        with turn:
            return self._build_once(kernel_id, build)

    def read(self, key: str) -> bytes | None:
        """A value straight from the store. It is not kept in memory, as callers keep their own."""
        if store := self._usable_store():
            try:
                return (
                    None if (value := store.get(key)) is None else Entry.decode(key, value).binary
                )
            except DamagedEntryError:
                self._count(store.tier, "damaged")
            except StoreError as error:
                self._failed(store, error)
        return None

    def write(self, key: str, value: bytes) -> None:
        self._put(Entry(key, value, "", {}))

    def _build_once(self, kernel_id: str, build: Callable[[], Entry]) -> tuple[Entry, bool]:
        if known := self.memory.get(kernel_id):  # Another thread finished since we looked.
            return known.entry, True
        if self.store is None:
            entry = build()
            self.memory.put(kernel_id, Remembered(entry, math.inf))
            return entry, False
        if found := self._from_store(kernel_id):
            return found, True
        with self._excluding_others(kernel_id):
            if found := self._from_store(kernel_id, again=True):
                return found, True
            entry = build()
            self._publish(entry)
            return entry, False

    def _from_memory(self, kernel_id: str) -> Entry | None:
        known = self.memory.get(kernel_id)
        self._count("memory", "hit" if known else "miss")
        if known and known.renew_at <= time.monotonic():
            self._publish(known.entry)
        return known.entry if known else None

    def _from_store(self, kernel_id: str, again: bool = False) -> Entry | None:
        """`again` marks a second look for one request, whose miss has been counted already."""
        if not (store := self._usable_store(count_skip=not again)):
            return None
        entry = None
        try:
            if (value := store.get(kernel_id)) is not None:
                entry = Entry.decode(kernel_id, value)
                self.memory.put(
                    kernel_id, Remembered(entry, time.monotonic() + self._renew_seconds)
                )
            outcome = "hit" if entry else "miss"
        except DamagedEntryError:
            outcome = "damaged"
        except StoreError as error:
            self._failed(store, error)
            return None
        if entry or not again:
            self._count(store.tier, outcome)
        return entry

    def _publish(self, entry: Entry) -> None:
        known = Remembered(entry, time.monotonic() + self._skip_seconds)
        self.memory.put(entry.id, known)
        if self._put(entry):
            known.renew_at = time.monotonic() + self._renew_seconds

    def _put(self, entry: Entry) -> bool:
        """Write an entry to the store, and say whether the store answered."""
        if not (store := self._usable_store()):
            return False
        try:
            store.put(entry.id, entry.encode())
        except StoreFullError as error:
            self.last_failure = str(error)
            self._count(store.tier, "full")
        except StoreError as error:
            self._failed(store, error)
            return False
        return True

    @contextlib.contextmanager
    def _excluding_others(self, kernel_id: str) -> Iterator[None]:
        """Hold the store's lock if it can be had. Without it the worst is a second build."""
        with contextlib.ExitStack() as stack:
            if store := self._usable_store():
                try:
                    stack.enter_context(store.lock(kernel_id))
                except StoreError as error:
                    self._failed(store, error)
            yield

    def _usable_store(self, count_skip: bool = False) -> SharedTier | None:
        if self.store is None or time.monotonic() >= self._skip_until:
            return self.store
        if count_skip:
            self._count(self.store.tier, "skipped")
        return None

    def _failed(self, store: SharedTier, error: StoreError) -> None:
        self._skip_until = time.monotonic() + self._skip_seconds
        self.last_failure = str(error)
        self._count(store.tier, "error")
        log.warning(
            "going without the %s cache for %g s: %s", store.tier, self._skip_seconds, error
        )

    def _count(self, tier: str, outcome: str) -> None:
        with self._lock:
            self._counts[tier, outcome] += 1


def _after_fork() -> None:
    """Replace the locks, which may be held by threads that the child does not have."""
    for cache in _caches:
        cache._new_locks()


os.register_at_fork(after_in_child=_after_fork)
