"""Where a task of a `window` nest lies: the nest's loops, and the task's range along each."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.function import Lanes
from compiler.dtypes import INT64, UINT64
from compiler.ir.machine import bitcast, maximum, minimum
from compiler.ir.value import Value, const

ZERO = const(0, INT64)


class WindowLoops(NamedTuple):
    """The loop of each axis of the result and of the image. An axis of one element has none."""

    batch: int | None
    positions: tuple[int | None, ...]
    pixels: tuple[int | None, ...]
    channels: int | None
    results: int | None

    @classmethod
    def of(cls, has_loop: Sequence[bool]) -> "WindowLoops":
        numbers = itertools.count()
        batch, *spatial, channels, results = (next(numbers) if x else None for x in has_loop)
        rank = len(spatial) // 2
        return cls(batch, tuple(spatial[:rank]), tuple(spatial[rank:]), channels, results)


class Range(NamedTuple):
    """A task's part of one axis: `length` results from `first`, and their pixels from `pixel`."""

    first: Value
    spacing: Value
    length: Value
    pixel: Value
    dilation: Value
    size: Value


def quotient(index: Value, divisor: int | Value) -> Value:
    """Divide an index that is not negative, as an unsigned number since that is quicker."""
    divisor = bitcast(divisor, UINT64) if isinstance(divisor, Value) else divisor
    return bitcast(bitcast(index, UINT64) / divisor, INT64)


def divided(index: Value, divisor: int) -> tuple[Value, Value]:
    if divisor == 1:
        return index, ZERO
    whole = quotient(index, divisor)
    return whole, index - whole * divisor


class Patch:
    """The pixels of one image that a task computes."""

    def __init__(self, body: CpuBody, number: Value, loops: WindowLoops, is_plain: bool) -> None:
        """`is_plain` says that the last axis has no dilation."""
        self.body, self.loops = body, loops
        self.ranges: list[Range] = []
        for axis in reversed(range(len(loops.positions))):
            spacing = dilation = ZERO + 1
            phase = ZERO
            if self.ranges or not is_plain:
                spacing, dilation = body[f"spacing{axis}"], body[f"dilation{axis}"]
                number, phase = body.out.divide(number, f"phases{axis}")
            number, place = body.out.divide(number, f"patches{axis}")
            first = place * body[f"length{axis}"] * spacing + phase
            remaining = maximum(self.extent(loops.positions[axis]) - first, 0)
            length = minimum(quotient(remaining + spacing - 1, spacing), body[f"length{axis}"])
            pixel = first * body[f"stride{axis}"] - body[f"before{axis}"]
            size = self.extent(loops.pixels[axis])
            self.ranges.insert(0, Range(first, spacing, length, pixel, dilation, size))
        self.batch = number

    def extent(self, loop: int | None) -> Value:
        return ZERO + 1 if loop is None else self.body.extent(loop)

    def in_image(self, at: Sequence[Value], lanes: Lanes, axis: int = -1) -> Cursor:
        """At a pixel and a channel, with its lanes along one of those axes."""
        return self._cursor([*self.loops.pixels, self.loops.channels], at, lanes, axis)

    def in_result(self, at: Sequence[Value], lanes: Lanes) -> Cursor:
        return self._cursor([*self.loops.positions, self.loops.results], at, lanes, -1)

    def _cursor(
        self, loops: Sequence[int | None], at: Sequence[Value], lanes: Lanes, axis: int
    ) -> Cursor:
        pairs = zip([self.loops.batch, *loops], [self.batch, *at], strict=True)
        point = {loop: index for loop, index in pairs if loop is not None}
        return Cursor(self.body, point, lanes, along=loops[axis])
