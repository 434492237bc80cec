"""What has been made of a part's parameters, once they are taken as constants.

Dynamo runs one graph for every module of a class, so a part may meet many sets of parameters.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from service.pytorch.programs import Input
from service.pytorch.tensors import digest_of, host_array

T = TypeVar("T")


def stamp_of(tensor: torch.Tensor, spec: Input) -> Hashable:
    """A parameter is never checked. A buffer may be state that other code writes, so it is."""
    if isinstance(tensor, torch.nn.Parameter):
        return None
    return digest_of(host_array(tensor, spec)) if tensor.is_inference() else tensor._version


class _Entry(NamedTuple, Generic[T]):
    made: T
    # The positions of the tensors that are checked, and their stamps.
    watched: list[int]
    stamps: list[Hashable]
    # An id may be used again once its tensor has gone, so that drops the entry.
    references: list["weakref.ref[torch.Tensor]"]


class Frozen(Generic[T]):
    def __init__(self, specs: Sequence[Input], make: Callable[[Sequence[torch.Tensor]], T]) -> None:
        self._specs, self._make = specs, make
        self._entries: dict[tuple[int, ...], _Entry[T]] = {}

    def __call__(self, tensors: Sequence[torch.Tensor]) -> T:
        key, specs, entries = tuple(map(id, tensors)), self._specs, self._entries
        entry = entries.get(key)
        if entry and entry.stamps == [stamp_of(tensors[at], specs[at]) for at in entry.watched]:
            return entry.made
        stamps = dict(enumerate(map(stamp_of, tensors, specs)))
        stamps = {at: stamp for at, stamp in stamps.items() if stamp is not None}
        references = [weakref.ref(x, lambda _: entries.pop(key, None)) for x in tensors]
        entry = entries[key] = _Entry(
            self._make(tensors), [*stamps], [*stamps.values()], references
        )
        return entry.made

    def forget(self) -> None:
        self._entries.clear()
