"""What the planner and a backend exchange: a schedule, its launch, and a kernel's definition."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from compiler.codegen.body import KernelBody, Out, SerialBody
from compiler.codegen.pointer import Pointer
from compiler.dtypes import FLOAT, DType
from compiler.ir.kinds import ANCHORS
from compiler.ir.loops import Nest
from compiler.ir.rewrite import walk
from compiler.ir.serial import SerialNest
from compiler.ir.value import Value
from compiler.steps import Scalar


class Schedule(Protocol):
    """The size classes that a kernel is compiled for. Its repr is part of the kernel's id."""

    def emit(self, body: Any) -> None: ...


@runtime_checkable
class FlatSchedule(Schedule, Protocol):
    """A GPU schedule whose grid follows from the number of elements alone."""

    @property
    def elements_per_block(self) -> int: ...


class LaunchConfig(NamedTuple):
    """A schedule, and how to launch it for the sizes of one request."""

    schedule: Schedule
    scalars: dict[str, Scalar]
    grid: tuple[int, int, int]
    block: int = 1
    task_cost: int = 0
    # On a GPU: the shared memory that the kernel's tiles take, if the schedule states it.
    shared_bytes: int = 0
    # On a GPU: how many blocks must fit on a multiprocessor, which limits a thread's registers.
    resident_blocks: int = 1


class Definition(NamedTuple):
    """An entry point: buffers first, then the named scalars."""

    name: str
    nest: Nest | SerialNest
    schedule: Schedule
    scalars: tuple[tuple[str, DType], ...]
    block: int
    # The shared memory that each launch asks for, as the kernel could not declare so much.
    shared_bytes: int = 0
    resident_blocks: int = 1
    # On a GPU: further nests that share the launch. The grid's z axis counts this one and those.
    siblings: tuple["Definition", ...] = ()

    @property
    def members(self) -> tuple["Definition", ...]:
        """Each nest, as if it had a kernel of its own."""
        return (self._replace(name="", siblings=()), *self.siblings)

    def is_read_only(self, slot: int) -> bool:
        return slot < self.nest.read_only

    def body(self, out: Out, pointers: Sequence[Pointer]) -> "KernelBody[Out] | SerialBody[Out]":
        if isinstance(self.nest, SerialNest):
            return SerialBody(out, self.nest, pointers)
        return KernelBody(out, self.nest, pointers)


def widest_element(nest: Nest, stored_only: bool) -> int:
    """The bytes of the widest element that varies along a loop, which sets a vector's length.

    Indices do not count: it is better to hold them in several registers than to narrow the rest.
    """
    varying: set[Value] = set()
    positions: set[Value] = set()
    widest = max(nest.buffers[store.access.slot].itemsize for store in nest.stores)
    for value in walk(nest.results, children=_data_operands):
        is_load = value.op == "load" and any(value.attr.of.varies)
        is_position = value.op == "coordinate" or not positions.isdisjoint(value.args)
        is_source = is_load or value.op in ANCHORS or value.op == "carried"
        if (
            is_source
            or not varying.isdisjoint(value.args)
            or (is_position and value.dtype in FLOAT)
        ):
            varying.add(value)
            if is_load or not stored_only:
                widest = max(widest, value.dtype.itemsize)
        elif is_position:
            positions.add(value)
    return widest


def _data_operands(value: Value) -> Sequence[Value]:
    return () if value.op == "load" else value.args[:1] if value.op == "check" else value.args
