"""What a device keeps of the kernels that it ran last."""

import collections
import threading
from typing import Generic, TypeVar

from compiler.plan import Plan

LOADED_MODULES = 512

T = TypeVar("T")


class RecentKernels(Generic[T]):
    """Something kept per kernel, for the most recently used ones. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._kept: collections.OrderedDict[str, T] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, plan: Plan) -> T | None:
        with self._lock:
            if plan.id in self._kept:
                self._kept.move_to_end(plan.id)
            return self._kept.get(plan.id)

    def keep(self, plan: Plan, value: T) -> T:
        with self._lock:
            self._kept[plan.id] = value
            if len(self._kept) > self._capacity:
                self._kept.popitem(last=False)
        return value
