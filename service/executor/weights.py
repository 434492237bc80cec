"""Models' weights, and the cache that keeps them on a device between calls."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import CompilerError
from compiler.plan import Form
from compiler.request import Shape
from kernelmill.arrays import Array
from service.devices.base import Device, DeviceBuffer
from service.devices.buffers import Arena
from service.executor.packed_weights import LEAST_BYTES, Digests, PackedWeights
from service.system.deadline import Deadline
from service.system.resources import usable_cores

_MOST_READERS, _BYTES_PER_READER = 4, 2**22


class Weight(NamedTuple):
    """An input that is named by its content, and is read only for a device that lacks it."""

    digest: str
    dtype: np.dtype[Any]
    shape: Shape
    read: Callable[[], Array]
    # Whether another process would give the same bytes this digest.
    is_lasting: bool = True

    def value(self) -> Array:
        array = np.asarray(self.read(), order="C")
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise CompilerError(f"the weight {self.digest} is not of its stated type")
        return array


class Derived(NamedTuple):
    """A set-up's result, which is made only on a device that lacks it."""

    # The set-up's key, and its weights' digests.
    digests: tuple[str, ...]
    dtype: np.dtype[Any]
    shape: Shape
    make: Callable[[], DeviceBuffer]
    is_lasting: bool


class Held:
    __slots__ = ("buffer", "last_use")

    def __init__(self, buffer: DeviceBuffer) -> None:
        self.buffer = buffer
        self.last_use = 0


class Binding(NamedTuple):
    """A form's operands for the weights with these digests, but for those at `others`."""

    digests: list[str | None]
    operands: list[Any]
    others: list[int]
    held: list[Held]


class WeightCache:
    """One device's weights. Those used longest ago make way for others, and for kept tensors.

    It takes no lock, as a model asks for hundreds on each call: threads that race for a new weight
    may each read it.
    """

    def __init__(
        self, device: Device, limit_bytes: int | None, packed: PackedWeights | None = None
    ) -> None:
        self._packed = packed
        self.limit_bytes = (
            limit_bytes or device.room_bytes
        )  # For weights and kept tensors together.
        self.kept_bytes = 0
        self._device = device
        self._generation = device.generation
        self._held: dict[tuple[object, ...], Held] = {}
        self._uses = itertools.count(1)
        self._last_touched: object = None
        self._bindings = weakref.WeakKeyDictionary[Form, Binding]()

    @property
    def nbytes(self) -> int:
        return sum(held.buffer.nbytes for held in list(self._held.values()))

    def bindings(self) -> MutableMapping[Form, Binding]:
        """What earlier calls have found here. It is replaced whenever a weight is dropped."""
        if self._generation != (generation := self._device.generation):
            self._held, self._generation = {}, generation
            self._bindings = weakref.WeakKeyDictionary()
        return self._bindings

    def touch(self, held: Iterable[Held]) -> int:
        use, self._last_touched = next(self._uses), None
        for one in held:
            one.last_use = use
        return use

    def touch_again(self, binding: Binding) -> None:
        """Weights that were the last to be used are still so, and a model has hundreds."""
        if binding.digests is not self._last_touched:
            self.touch(binding.held)
            self._last_touched = binding.digests

    def hold(self, weights: Sequence[Weight | Derived], deadline: Deadline) -> list[Held]:
        found = [self._held.get(weight[:3]) for weight in weights]
        use = self.touch(filter(None, found))
        pairs = list(zip(weights, found, strict=True))
        missing = {weight[:3]: weight for weight, held in pairs if held is None}
        made = dict(zip(missing, self._hold_all([*missing.values()], use, deadline), strict=True))
        return [held or made[weight[:3]] for weight, held in pairs]

    def _hold_all(
        self, weights: list[Weight | Derived], use: int, deadline: Deadline
    ) -> list[Held]:
        """Reading, checking and packing a weight need no GIL, so several are done at a time."""
        if not weights:
            return []
        nbytes, unsaved = sum(_nbytes(x.dtype, x.shape) for x in weights), dict[Digests, Any]()
        self.make_room(nbytes, used_before=use)
        derived = [x for x in weights if isinstance(x, Derived) and self._device.kind == "cpu"]
        arena = Arena(_nbytes(x.dtype, x.shape) for x in derived)
        hold = functools.partial(
            self._hold, use=use, deadline=deadline, unsaved=unsaved, arena=arena
        )
        if (count := min(usable_cores(), _MOST_READERS, nbytes // _BYTES_PER_READER)) < 2:
            held = list(map(hold, weights))
        else:
            with ThreadPoolExecutor(count, "weights") as threads:
                held = list(threads.map(hold, weights))
        if self._packed:
            self._packed.write_soon(unsaved, nbytes)
        return held

    def make_room(self, nbytes: int, used_before: float = np.inf) -> None:
        excess = self.nbytes + self.kept_bytes + nbytes - self.limit_bytes
        if excess <= 0:
            return
        for key, held in sorted(self._held.copy().items(), key=lambda item: item[1].last_use):
            if excess > 0 and held.last_use < used_before:
                excess -= held.buffer.nbytes
                self._drop(key)

    def forget(self, digests: Iterable[str]) -> None:
        unwanted = set(digests)
        for key in list(self._held):
            if not unwanted.isdisjoint(key[0] if isinstance(key[0], tuple) else key[:1]):
                self._drop(key)

    def _drop(self, key: tuple[object, ...]) -> None:
        self._held.pop(key, None)
        self._bindings = weakref.WeakKeyDictionary()

    def _hold(
        self,
        weight: Weight | Derived,
        use: int,
        deadline: Deadline,
        unsaved: dict[Digests, Any],
        arena: Arena,
    ) -> Held:
        if (held := self._held.get(weight[:3])) is None:
            deadline.check()
            if isinstance(weight, Derived):
                buffer = self._derived(weight, unsaved, arena)
            else:
                (buffer,) = self._device.upload([weight.value()], deadline)
            held = self._held.setdefault(weight[:3], Held(buffer))
        held.last_use = use
        return held

    def _derived(self, weight: Derived, unsaved: dict[Digests, Any], arena: Arena) -> DeviceBuffer:
        digests, dtype, shape, _, is_lasting = weight

        def make() -> DeviceBuffer:
            buffer = weight.make()
            return arena.holding(buffer) if isinstance(buffer, np.ndarray) else buffer

        if not (self._packed and is_lasting and _nbytes(dtype, shape) >= LEAST_BYTES):
            return make()
        if (found := self._packed.read(digests, dtype, shape)) is not None:
            return arena.holding(found)
        unsaved[digests] = made = make()
        return made


def _nbytes(dtype: np.dtype[Any], shape: Shape) -> int:
    return math.prod(shape) * dtype.itemsize
