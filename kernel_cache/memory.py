"""The first tier: the entries used last, up to a size."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from kernel_cache.entry import Entry


@dataclass
class Held:
    entry: Entry
    # The monotonic time at which to make sure again that the shared tier has the entry.
    renew_at: float


class MemoryTier:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.nbytes = 0
        self._held: OrderedDict[str, Held] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, kernel_id: str) -> Held | None:
        with self._lock:
            if held := self._held.get(kernel_id):
                self._held.move_to_end(kernel_id)
            return held

    def put(self, held: Held) -> None:
        with self._lock:
            if replaced := self._held.pop(held.entry.id, None):
                self.nbytes -= replaced.entry.nbytes
            self._held[held.entry.id] = held
            self.nbytes += held.entry.nbytes
            # The newest entry stays whatever its size: its artifacts are about to be fetched.
            while self.nbytes > self.limit_bytes and len(self._held) > 1:
                self.nbytes -= self._held.popitem(last=False)[1].entry.nbytes
