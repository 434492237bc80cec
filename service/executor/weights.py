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
    # Whether the digest comes from the bytes, so that its packed forms can serve other processes.
    is_lasting: bool = True

    def value(self) -> Array:
        array = np.asarray(self.read(), order="C")
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise CompilerError(f"the weight {self.digest} is not of its stated type")
        return array


class DerivedWeight(NamedTuple):
    """What a set-up makes of weights, such as a packed matrix. It is made once on each device."""

    # These are the set-up's key, and then the digests of the weights that it reads.
    digests: tuple[str, ...]
    dtype: np.dtype[Any]
    shape: Shape
    make: Callable[[], DeviceBuffer]
    is_lasting: bool


class CachedWeight:
    __slots__ = ("buffer", "last_use")

    def __init__(self, buffer: DeviceBuffer) -> None:
        self.buffer = buffer
        self.last_use = 0


class Binding(NamedTuple):
    """The operands of a form's plans, with the cached buffers of one set of weights in place.

    `digests` has one item for each input, and None where that is no weight. The operands at the
    positions in `per_call` are left for each call to fill in.
    """

    digests: list[str | None]
    operands: list[Any]
    per_call: list[int]
    cached: list[CachedWeight]


class WeightCache:
    """One device's weights. Those used longest ago make way for others, and for kept tensors.

    It takes no lock, as a model asks for hundreds on each call: threads that race for a new weight
    may each read it.
    """

    def __init__(
        self, device: Device, limit_bytes: int | None, packed: PackedWeights | None = None
    ) -> None:
        self._packed = packed
        # The limit is for weights and kept tensors together.
        self.limit_bytes = limit_bytes or device.room_bytes
        self.kept_bytes = 0
        self._device = device
        self._generation = device.generation
        self._cached: dict[tuple[object, ...], CachedWeight] = {}
        self._uses = itertools.count(1)
        self._last_touched: object = None
        self._bindings = weakref.WeakKeyDictionary[Form, Binding]()

    @property
    def nbytes(self) -> int:
        return sum(cached.buffer.nbytes for cached in list(self._cached.values()))

    def bindings(self) -> MutableMapping[Form, Binding]:
        """Earlier calls' bindings. The mapping is replaced whenever a weight is dropped."""
        if self._generation != (generation := self._device.generation):
            self._cached, self._generation = {}, generation
            self._bindings = weakref.WeakKeyDictionary()
        return self._bindings

    def touch(self, cached: Iterable[CachedWeight]) -> int:
        """Mark these weights as the latest to be used, and give the number of this use."""
        use, self._last_touched = next(self._uses), None
        for one in cached:
            one.last_use = use
        return use

    def touch_again(self, binding: Binding) -> None:
        """As `touch`, but it skips a model's hundreds of weights if they are the latest already."""
        if binding.digests is not self._last_touched:
            self.touch(binding.cached)
            self._last_touched = binding.digests

    def get_or_load(
        self, weights: Sequence[Weight | DerivedWeight], deadline: Deadline
    ) -> list[CachedWeight]:
        found = [self._cached.get(_key(weight)) for weight in weights]
        use = self.touch(filter(None, found))
        pairs = list(zip(weights, found, strict=True))
        missing = {_key(weight): weight for weight, cached in pairs if cached is None}
        made = dict(zip(missing, self._load_all([*missing.values()], use, deadline), strict=True))
        return [cached or made[_key(weight)] for weight, cached in pairs]

    def _load_all(
        self, weights: list[Weight | DerivedWeight], use: int, deadline: Deadline
    ) -> list[CachedWeight]:
        """Reading, checking and packing a weight need no GIL, so threads share the work."""
        if not weights:
            return []
        nbytes, unsaved = sum(_nbytes(x.dtype, x.shape) for x in weights), dict[Digests, Any]()
        self.make_room(nbytes, used_before=use)
        derived = [
            x for x in weights if isinstance(x, DerivedWeight) and self._device.kind == "cpu"
        ]
        arena = Arena(_nbytes(x.dtype, x.shape) for x in derived)
        load = functools.partial(
            self._load_one, use=use, deadline=deadline, unsaved=unsaved, arena=arena
        )
        if (count := min(usable_cores(), _MOST_READERS, nbytes // _BYTES_PER_READER)) < 2:
            cached = list(map(load, weights))
        else:
            with ThreadPoolExecutor(count, "weights") as threads:
                cached = list(threads.map(load, weights))
        if self._packed:
            self._packed.write_soon(unsaved, nbytes)
        return cached

    def make_room(self, nbytes: int, used_before: float = np.inf) -> None:
        """Drop the least recently used weights until this many more bytes fit, if they can."""
        excess = self.nbytes + self.kept_bytes + nbytes - self.limit_bytes
        if excess <= 0:
            return
        for key, cached in sorted(self._cached.copy().items(), key=lambda item: item[1].last_use):
            if excess > 0 and cached.last_use < used_before:
                excess -= cached.buffer.nbytes
                self._drop(key)

    def forget(self, digests: Iterable[str]) -> None:
        """Drop these weights, and all that set-ups have made of them."""
        unwanted = set(digests)
        for key in list(self._cached):
            if not unwanted.isdisjoint(key[0] if isinstance(key[0], tuple) else key[:1]):
                self._drop(key)

    def _drop(self, key: tuple[object, ...]) -> None:
        self._cached.pop(key, None)
        self._bindings = weakref.WeakKeyDictionary()

    def _load_one(
        self,
        weight: Weight | DerivedWeight,
        use: int,
        deadline: Deadline,
        unsaved: dict[Digests, Any],
        arena: Arena,
    ) -> CachedWeight:
        if (cached := self._cached.get(_key(weight))) is None:
            deadline.check()
            if isinstance(weight, DerivedWeight):
                buffer = self._derived(weight, unsaved, arena)
            else:
                (buffer,) = self._device.upload([weight.value()], deadline)
            cached = self._cached.setdefault(_key(weight), CachedWeight(buffer))
        cached.last_use = use
        return cached

    def _derived(
        self, weight: DerivedWeight, unsaved: dict[Digests, Any], arena: Arena
    ) -> DeviceBuffer:
        """Read it from the cache's folder, or else make it and note it in `unsaved`."""
        digests, dtype, shape, _, is_lasting = weight

        def make() -> DeviceBuffer:
            buffer = weight.make()
            return arena.moved_in(buffer) if isinstance(buffer, np.ndarray) else buffer

        if not (self._packed and is_lasting and _nbytes(dtype, shape) >= LEAST_BYTES):
            return make()
        if (found := self._packed.read(digests, dtype, shape)) is not None:
            return arena.moved_in(found)
        unsaved[digests] = made = make()
        return made


def _key(weight: Weight | DerivedWeight) -> tuple[object, ...]:
    """Its digest or digests, its dtype and its shape."""
    return weight[:3]


def _nbytes(dtype: np.dtype[Any], shape: Shape) -> int:
    return math.prod(shape) * dtype.itemsize
