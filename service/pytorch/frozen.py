"""What has been made of a part's parameters, once they are taken as constants.

Dynamo runs one graph for every module of a class, so a part may meet many sets of parameters.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Frozen(Generic[T]):
    def __init__(self, make: Callable[[Sequence[torch.Tensor]], T]) -> None:
        self._make = make
        self._entries: dict[tuple[int, ...], tuple[T, object]] = {}

    def __call__(self, tensors: Sequence[torch.Tensor]) -> T:
        key, entries = tuple(map(id, tensors)), self._entries
        if (entry := entries.get(key)) is None:
            # An id may be used again once its tensor has gone, so that drops the entry.
            watches = [weakref.ref(x, lambda _: entries.pop(key, None)) for x in tensors]
            entry = entries[key] = self._make(tensors), watches
        return entry[0]

    def forget(self) -> None:
        self._entries.clear()
