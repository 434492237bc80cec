"""What a schedule is, and the nest as a schedule sees it while it writes the loops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from compiler.codegen.emitter import Emitter
from compiler.codegen.memory import Parts, Pointer
from compiler.dtypes import DType
from compiler.ir.loops import ANCHORS, Access, Nest, Store
from compiler.ir.rewrite import rewrite, substitute, walk
from compiler.ir.value import Value, const
from compiler.plan import Scalar

Out = TypeVar("Out", bound=Emitter)
Coordinates = Mapping[int, Value]
Reader = Callable[[Access], Parts]


class KernelBody(Generic[Out]):
    """A `scalar` nest, bound to the function that is being written for it."""

    def __init__(self, out: Out, nest: Nest, pointers: Sequence[Pointer]) -> None:
        legal = iter(rewrite([*nest.results, *nest.anchors], out.legal))
        stores = tuple(
            Store(access, tuple(next(legal) for _ in parts)) for access, parts in nest.stores
        )
        self.out = out
        self.nest = nest._replace(stores=stores, anchors=tuple(legal))
        self.pointers = pointers

    def __getitem__(self, argument: str) -> Value:
        return self.out.arguments[argument]

    def extent(self, loop: int) -> Value:
        return self[f"extent{loop}"]

    def coordinates(self, flat: Value, loops: Sequence[int]) -> dict[int, Value]:
        """A row-major index over `loops`, as an index along each."""
        found = {}
        for loop in reversed(loops[1:]):
            flat, found[loop] = self.out.divide(flat, f"extent{loop}")
        return found | dict.fromkeys(loops[:1], flat)

    def offset(self, access: Access, at: Coordinates, dtype: DType) -> Value:
        """Where an element is in its buffer. Loops that `at` leaves out do not count."""
        offset = None
        for loop, varies in enumerate(access.varies):
            if varies and loop in at:
                offset = at[loop] if offset is None else offset * self.extent(loop) + at[loop]
        return const(0, dtype) if offset is None else offset

    def instantiate(
        self, values: Sequence[Value], read: Reader, anchors: Mapping[Value, Value] | None = None
    ) -> list[Value]:
        """`values` for the elements that `read` loads, given the results of the anchors."""
        known = dict(anchors or {})
        loaded: dict[Access, Parts] = {}
        for value in walk(values, known):
            if value.op == "load":
                access, part = value.attr.of, value.attr.part
                if access not in loaded:
                    loaded[access] = read(access)
                known[value] = loaded[access][part]
            elif value.op == "count":
                known[value] = self[f"count{value.attr}"]
        return substitute(values, known)

    def store(
        self,
        stores: Sequence[Store],
        read: Reader,
        write: Callable[[Access, Parts], None],
        anchors: Mapping[Value, Value] | None = None,
    ) -> None:
        values = [value for store in stores for value in store.values]
        results = iter(self.out.compute(self.instantiate(values, read, anchors)))
        for access, parts in stores:
            write(access, [next(results) for _ in parts])


class Schedule(Protocol):
    """The size classes that a kernel is compiled for. Its repr is part of the kernel's id."""

    def emit(self, body: KernelBody) -> None: ...  # type: ignore[type-arg]


class LaunchConfig(NamedTuple):
    """A schedule, and how to launch it for the sizes of one request."""

    schedule: Schedule
    scalars: dict[str, Scalar]
    grid: tuple[int, int, int]
    block: int = 1
    task_cost: int = 0


class Kernel(NamedTuple):
    """An entry point: buffers first, then the named scalars."""

    name: str
    nest: Nest
    schedule: Schedule
    scalars: tuple[tuple[str, DType], ...]
    block: int

    def is_read_only(self, slot: int) -> bool:
        return all(store.access.slot != slot for store in self.nest.stores)


def widest_element(nest: Nest, stored_only: bool) -> int:
    """The bytes of the widest element that varies along a loop, which sets a vector's length."""
    varying: set[Value] = set()
    widest = max(nest.buffers[store.access.slot].itemsize for store in nest.stores)
    for value in walk(nest.results):
        is_source = value.op in ANCHORS or (value.op == "load" and any(value.attr.of.varies))
        if is_source or not varying.isdisjoint(value.args):
            varying.add(value)
            if value.op == "load" or not stored_only:
                widest = max(widest, value.dtype.itemsize)
    return widest


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two_above(number: int) -> int:
    """The lowest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()
