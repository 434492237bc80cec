"""What the engine asks of a device."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from compiler.plan import Plan
from compiler.request import HOST, Shape
from kernel_cache.entry import Entry
from kernel_cache.lru import Lru
from kernelmill.arrays import Array
from service.system.deadline import Deadline

DeviceKind = Literal["cpu", "gpu"]
# This gives the code of the kernels with these ids, in order, compiling what it must.
FetchCode = Callable[[Sequence[str]], Sequence[Entry]]

Module = TypeVar("Module")

LOADED_MODULES = 512


class DeviceBuffer(Protocol):
    """A tensor in a device's memory, which is freed with this handle. The CPU's are arrays."""

    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def nbytes(self) -> int: ...


class KernelTimes:
    """How often each entry point has been launched, and how long it has run in all."""

    def __init__(self) -> None:
        self.calls = collections.Counter[str]()
        self.ms = collections.defaultdict[str, float](float)

    def add(self, entry: str, calls: int, ms: float) -> None:
        if calls:
            self.calls[entry] += calls
            self.ms[entry] += ms


class Executable(Protocol):
    """A plan whose kernels are loaded and whose launches are ready to be replayed."""

    def run(self, inputs: Sequence[Any], keep: Collection[int], deadline: Deadline) -> list[Any]:
        """The outputs: buffers at the positions in `keep`, and arrays at the others.

        Each input has the plan's type, and is a dense array or one of the device's buffers.
        """

    def timed(self, times: KernelTimes) -> "Executable":
        """An executable for one thread that gives the same outputs, and adds runs to `times`."""


class Device(Protocol):
    """A place where kernels run and tensors are kept. Thread-safe."""

    @property
    def kind(self) -> DeviceKind: ...

    @property
    def target(self) -> str:
        """What to compile for: "host", or an architecture such as "sm_90"."""

    @property
    def dlpack_device(self) -> tuple[int, int]:
        """Its type and its number, as DLPack gives them."""

    @property
    def room_bytes(self) -> int:
        """How much can be kept here while leaving jobs enough to run in."""

    @property
    def generation(self) -> int:
        """A number that changes when the device fails, and all its buffers are lost."""

    def load(self, plan: Plan, fetch_code: FetchCode) -> Executable:
        """Make a plan ready to run. Only the code that the device lacks is fetched."""

    def upload(self, arrays: Sequence[Array], deadline: Deadline) -> list[Any]:
        """Buffers for dense arrays. The CPU's are the arrays themselves, which must not change."""

    def download(self, buffers: Sequence[Any], deadline: Deadline) -> list[Array]: ...

    def trimmed(self, buffer: Any, shape: Shape, is_kept: bool, deadline: Deadline) -> Any:
        """A buffer's first elements along each axis: as a buffer if kept, or else as an array."""

    def collect(self) -> None:
        """Free dropped buffers now. Otherwise that may wait for the next job."""


def modules_of(plan: Plan) -> dict[str, tuple[str, ...]]:
    """The entry points that a plan launches, by the id of the code that has them.

    A GPU plan's kernels are assembled together, and loaded as one module.
    """
    if plan.target == HOST:
        return {kernel.id: (kernel.entry,) for kernel in plan.kernels}
    return {plan.id: plan.entries} if plan.kernels else {}


def check_status(plan: Plan, word: int) -> None:
    """Raise if a kernel has set the plan's status word."""
    if word:
        raise plan.faults[word - 1].error()


def loaded_modules(
    plan: Plan,
    loaded: Lru[str, Module],
    fetch_code: FetchCode,
    load: Callable[[Entry, tuple[str, ...]], Module],
) -> list[Module]:
    """A plan's modules. Those that a device lacks are fetched together, and so in parallel."""
    entries = modules_of(plan)
    found = {key: module for key in entries if (module := loaded.get(key)) is not None}
    if missing := [key for key in entries if key not in found]:
        for key, code in zip(missing, fetch_code(missing), strict=True):
            found[key] = loaded.put(key, load(code, entries[key]))
    return list(found.values())
