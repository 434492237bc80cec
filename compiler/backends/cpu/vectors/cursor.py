"""Loads and stores at a vector's worth of points, each in the quickest way that it allows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compiler.backends.cpu.vectors.emitter import CpuEmitter
from compiler.backends.cpu.vectors.gathers import gather, read_spaced
from compiler.codegen.body import Coordinates, KernelBody, Reader
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.dtypes import INT64, DType
from compiler.ir.loops import Access, Store
from compiler.ir.machine import convert
from compiler.ir.value import Value, const

CpuBody = KernelBody[CpuEmitter]

_PREFETCH_BYTES = 2048


class Cursor(NamedTuple):
    """Successive points along one loop, the innermost by default, from the point `at`.

    With no loop to go `along`, the coordinates in `at` have a value for each lane.
    """

    body: CpuBody
    at: Coordinates
    lanes: Lanes = UNIFORM
    mask: Value | None = None
    streaming: bool = False
    along: int | None = -1
    # If each lane is a short row, along the last loop but one, this is their length. Otherwise it
    # is 0.
    row_length: int = 0

    def coordinate(self, loop: int, dtype: DType) -> Value:
        first = convert(self.at[loop], dtype)
        is_along = self.along is not None and loop == self.along % self.body.nest.rank
        if is_along and self.lanes.width > 1:
            return first + self.body.out.lane_numbers(self.lanes, dtype)
        return first

    def read(self, access: Access, displacement: Value | None = None) -> Parts:
        out, pointer = self.body.out, self.body.pointers[access.slot]
        step = None if self.along is None else access.step(self.along)
        step = 0 if self.lanes.width == 1 or not any(access.varies) else step
        if step is None and self.row_length and access.strided is None:
            return self._read_column(access)
        if step is None:
            at = {loop: self.coordinate(loop, INT64) for loop in self.at}
            return gather(
                out, pointer, self.body.offset(access, at, INT64, displacement), self.lanes
            )
        index = self.body.offset(access, self.at, INT64, displacement)
        may_stray = access.strided is not None and access.strided.limit is not None
        if step == 0:
            return read(out, pointer, out.within(pointer, index) if may_stray else index)
        if step != 1:
            return read_spaced(out, pointer, index, step, self.lanes)
        if may_stray:
            return out.read_anywhere(pointer, index, self.lanes)
        self._prefetch_ahead(access, index)
        return read(out, pointer, index, self.lanes, self.mask)

    def _prefetch_ahead(self, access: Access, index: Value) -> None:
        """Prefetch for a masked access, as processors do so poorly and short rows have no other."""
        pointer = self.body.pointers[access.slot]
        if self.mask is not None and self.lanes.copies == 1 and access.is_flat:
            ahead = index + _PREFETCH_BYTES // pointer.dtype.itemsize
            self.body.out.prefetch(pointer, ahead, self.lanes.width)

    def _read_column(self, access: Access) -> Parts:
        """One element of each of some short rows, picked from the registers that hold them."""
        out, rows = self.body.out, Lanes(self.lanes.width, self.row_length)
        assert self.mask is not None
        mask = out.first_lanes(out.mask_counts[self.mask] * self.row_length, rows)
        last, pointer = self.body.nest.rank - 1, self.body.pointers[access.slot]
        first = self.body.offset(access, {**self.at, last: const(0, INT64)}, INT64)
        column = int(self.at[last].number)
        if column == 0 and access.is_flat:
            out.prefetch(pointer, first + _PREFETCH_BYTES // pointer.dtype.itemsize, rows.total)
        return [out.column(part, rows, column) for part in read(out, pointer, first, rows, mask)]

    def read_ahead(self, distance: Value) -> Reader:
        """A reader that also prefetches the dense operands' elements `distance` further on."""

        def load(access: Access, displacement: Value | None) -> Parts:
            pointer = self.body.pointers[access.slot]
            if access.is_flat:
                later = self.body.offset(access, self.at, INT64) + distance
                self.body.out.prefetch(pointer, later, self.lanes.total)
            return self.read(access, displacement)

        return load

    def prefetch(self, accesses: Iterable[Access], loop: int, distance: Value | int) -> None:
        """Prefetch these lanes' elements, further along a loop."""
        later = {**self.at, loop: self.at[loop] + distance}
        for access in accesses:
            if access.varies[loop] and self.along is not None and access.step(self.along) == 1:
                index = self.body.offset(access, later, INT64)
                self.body.out.prefetch(self.body.pointers[access.slot], index, self.lanes.total)

    def write(self, access: Access, values: Parts, skip: Value | None = None) -> None:
        index = self.body.offset(access, self.at, INT64)
        index = index if skip is None else index + skip
        pointer = self.body.pointers[access.slot]
        self._prefetch_ahead(access, index)
        write(self.body.out, pointer, index, values, self.lanes, self.mask, self.streaming)

    def store(self, stores: Sequence[Store], anchors: Mapping[Value, Value] | None = None) -> None:
        self.body.store(stores, self, self.write, anchors)
