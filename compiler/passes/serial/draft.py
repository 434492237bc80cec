"""A serial nest while it is being written: its variables, buffers, arguments and statements."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, INT64, UINT8, DType
from compiler.errors import Fault
from compiler.ir.loops import Part
from compiler.ir.machine import convert
from compiler.ir.serial import Element, Statement, Write
from compiler.ir.sizes import power_of_two_for
from compiler.ir.value import Value, const, node
from compiler.passes.serial.rules import SerialRules, Sweep
from compiler.request import Shape

# An int64 expression for each axis of a tensor.
Position = tuple[Value, ...]

ZERO = const(0, INT64)

# Sizes up to this are constants, which saves registers. Larger ones are arguments.
_LARGEST_CONSTANT = 16
# When vectors are chosen, any longer loop counts as this long.
_LONG = 256


class Touch(NamedTuple):
    """A load or a store, without the axes of size 1."""

    slot: int
    shape: Shape
    at: Position
    is_write: bool


class Draft:
    def __init__(self, buffers: Sequence[DType], rules: SerialRules) -> None:
        self.buffers, self.rules = list(buffers), rules
        self.temporaries: list[int] = []
        self.sizes: dict[tuple[int, Hashable], int] = {}
        self.faults: dict[Fault, int] = {}
        self.statements: list[Statement] = []
        self.touches: list[Touch] = []
        self.variables = 0
        # For each counter, the most trips that it makes, if any bound is known.
        self.most: dict[Value, int | None] = {}
        # For each counter, about how far it goes: a power of two, so that few sizes differ in it.
        self.trips: dict[Value, int] = {}
        self.sweeps: list[Sweep] = []
        self.shareable: list[int | None] = []

    def variable(self, dtype: DType) -> Value:
        self.variables += 1
        return node("variable", dtype, (), Part(self.variables - 1))

    def counter(self, most: int | None) -> Value:
        counter = self.variable(INT64)
        self.most[counter] = most
        self.trips[counter] = _LONG if most is None else power_of_two_for(most, 1, _LONG)
        return counter

    def argument(self, size: int, purpose: Hashable = None) -> Value:
        """Equal sizes share an argument, unless they are given different purposes."""
        key = size, purpose
        self.sizes.setdefault(key, len(self.sizes))
        return node("count", INT64, (), f"size{self.sizes[key]}")

    def size(self, size: int) -> Value:
        is_small = isinstance(size, int) and abs(size) <= _LARGEST_CONSTANT
        return const(size, INT64) if is_small else self.argument(size)

    def fault(self, fault: Fault) -> str:
        return f"fault{self.faults.setdefault(fault, len(self.faults))}"

    def temporary(self, like: Value) -> int:
        self.buffers.append(like.dtype)
        self.temporaries.append(like.size)
        return len(self.buffers) - 1

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        """Collects the statements of a body."""
        outer, self.statements = self.statements, []
        yield self.statements
        self.statements = outer

    def load(self, slot: int, shape: Shape, at: Position, may_stray: bool = False) -> Value:
        limit = self.argument(math.prod(shape)).attr if may_stray else None
        position = self._touched(slot, shape, at, is_write=False)
        return node("load", self.buffers[slot], (position,), Part(Element(slot, limit)))

    def write(self, slot: int, shape: Shape, at: Position, value: Value) -> None:
        value = convert(value, UINT8) if value.dtype is BOOLEAN else value
        self.statements.append(Write(slot, self._touched(slot, shape, at, True), (value,)))

    def _touched(self, slot: int, shape: Shape, at: Position, is_write: bool) -> Value:
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        shape, at = tuple(shape[x] for x in axes), tuple(at[x] for x in axes)
        self.touches.append(Touch(slot, shape, at, is_write))
        return self.flat(shape, at)

    def flat(self, shape: Shape, at: Position) -> Value:
        """A row-major index."""
        strides = [self.size(math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        return total([scaled(*pair) for pair in zip(at, strides, strict=True)])


def scaled(x: Value, factor: Value | int) -> Value:
    factor = const(factor, INT64) if isinstance(factor, int) else factor
    return x if x is ZERO or factor is const(1, INT64) else x * factor


def total(terms: Sequence[Value]) -> Value:
    first, *others = [x for x in terms if x is not ZERO] or [ZERO]
    return sum(others, first)
