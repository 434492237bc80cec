"""Kept tensors that grow in place, as a decoder's keys and values do.

Such a tensor is a *prefix*: the start of a *storage*, which is a buffer with spare room along one
axis. A model's storages grow together, and its prefixes of one length are a *stage*. A step writes
only past the end of a stage, so no kept tensor ever changes. That room is free only while no later
stage is alive, so a second continuation of one past gets a copy.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.request import Shape
from kernelmill.arrays import Array
from service.devices.base import DeviceBuffer

# This evaluates an expression on a device. Its inputs are the buffer `x` and an empty array `size`,
# whose shape carries a number: `len(size.T)`.
Evaluate = Callable[[str, DeviceBuffer, Array], DeviceBuffer]

# A short tensor has room for this many more positions, or for as many as take these bytes.
_LEAST_SPARE, _LEAST_SPARE_BYTES = 256, 2**20

_claiming = threading.Lock()
# A forked child must not inherit the lock while another thread holds it.
os.register_at_fork(after_in_child=lambda: globals().update(_claiming=threading.Lock()))


class Stage:
    """One length of a model's storages. It lives while any of its prefixes does."""

    __slots__ = ("__weakref__", "_stages", "evaluate", "length", "made_by", "room")

    def __init__(
        self, length: int, room: int, evaluate: Evaluate, stages: list[weakref.ref["Stage"]]
    ) -> None:
        """`stages` are those of the same storages, from the shortest to the longest."""
        self.length, self.room, self.evaluate, self._stages = length, room, evaluate, stages
        # This is the `LastStep` that made it, from which the next step can be prepared quickly.
        self.made_by: Any = None
        stages.append(weakref.ref(self))

    def claim(self, length: int) -> "Stage | None":
        """The stage that follows in the same storages, unless they lack room or another has it."""
        with _claiming:
            alive = self._stages
            alive[:] = [stage for stage in alive if stage() is not None]
            is_free = length < self.room and alive[-1]() is self
            return Stage(length, self.room, self.evaluate, alive) if is_free else None


class Prefix(NamedTuple):
    """The start of a storage. A kept tensor holds it in place of a device's buffer."""

    storage: DeviceBuffer
    stage: Stage
    # This is its position among the stage's prefixes, and the axis along which it grows.
    place: tuple[int, int]
    dtype: np.dtype[Any]
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def stage_of(pasts: Sequence[Any], places: list[tuple[int, int]]) -> Stage | None:
    """The stage whose prefixes these are, each in its own place."""
    if type(first := pasts[0]) is not Prefix:
        return None
    found = [x.place for x in pasts if type(x) is Prefix and x.stage is first.stage]
    return first.stage if found == places else None


def prefixes_of(
    stage: Stage, storages: Sequence[DeviceBuffer], places: list[tuple[int, int]]
) -> list[Prefix]:
    """It skips the named tuple's constructor, which a step would call for every layer."""
    new, length, found = tuple.__new__, stage.length, list[Prefix]()
    for storage, place in zip(storages, places, strict=True):
        shape = list(storage.shape)
        shape[place[1]] = length
        found.append(new(Prefix, (storage, stage, place, storage.dtype, tuple(shape))))
    return found


def storage_for(x: DeviceBuffer, axis: int, room: int, evaluate: Evaluate) -> DeviceBuffer:
    """A new buffer with this room, which starts with the elements of `x`."""
    fits = type(x) is Prefix and x.place[1] == axis and x.stage.room <= room
    after = f"(0, len(size.T) - x.shape[{axis}])"
    widths = "".join(f"{after if at == axis else (0, 0)}, " for at in range(len(x.shape)))
    source = x.storage if fits and type(x) is Prefix else dense(x)
    return evaluate(f"pad(x, ({widths}))", source, _as_size(room))


def dense(x: DeviceBuffer) -> DeviceBuffer:
    """The buffer itself, or for a prefix a dense copy on the same device."""
    if type(x) is not Prefix:
        return x
    index = f"x[{':, ' * x.place[1]}: len(size.T)]"
    return x.stage.evaluate(index, x.storage, _as_size(x.stage.length))


def room_for(pasts: Sequence[DeviceBuffer], past_length: int, length: int) -> int:
    """The room of the pasts' storages if this length fits in it, and otherwise a larger room."""
    if type(first := pasts[0]) is Prefix and length < first.stage.room:
        return first.stage.room
    step_bytes = max(x.nbytes for x in pasts) // past_length
    return length + max(length // 2, min(_LEAST_SPARE, _LEAST_SPARE_BYTES // step_bytes), 1)


def _as_size(size: int) -> Array:
    """As part of a shape, a size needs no plan or kernel of its own."""
    return np.empty((0, size), np.bool_)
