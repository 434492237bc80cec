"""What the host's schedules share: vector widths, task sizes, and access to adjacent elements."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from compiler.backends.cpu.emitter import CpuEmitter
from compiler.backends.cpu.processor import Processor
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import (
    Coordinates,
    KernelBody,
    LaunchConfig,
    Reader,
    Schedule,
    widest_element,
)
from compiler.codegen.memory import Parts, read, write
from compiler.dtypes import INT64
from compiler.ir.loops import Access, Fusion, Nest, Store
from compiler.ir.machine import minimum
from compiler.ir.value import Value
from compiler.passes.scalarise import work_per_element
from compiler.plan import Scalar

CpuBody = KernelBody[CpuEmitter]

# Large enough to hide a task's own set-up, small enough to share evenly.
_TASK_ELEMENTS = 8192
_LEAST_TASK_ELEMENTS = 64
# In instructions, counted for each lane. The deadline is checked only between tasks, and this many
# take under a second even on subnormals, which slow a processor a hundredfold.
MOST_TASK_COST = 1 << 27
_PREFETCH_BYTES = 2048

# Results this large would only push the inputs out of the cache, so they are written past it.
_STREAMING_BYTES = 32 * 1024 * 1024


def task_elements(nest: Nest) -> int:
    """How many elements a task should have: a power of two, so that tasks start aligned."""
    affordable = max(_LEAST_TASK_ELEMENTS, MOST_TASK_COST // work_per_element(nest))
    return min(_TASK_ELEMENTS, 1 << affordable.bit_length() - 1)


def streams(fusion: Fusion, width: int, flat_loops: int = 1) -> bool:
    """Whether the stores that fill the whole nest bypass the cache.

    That needs aligned runs, each of which covers the innermost `flat_loops`.
    """
    nest = fusion.nest
    sizes = [nest.buffers[access.slot].itemsize for access, _ in nest.stores if all(access.varies)]
    is_aligned = nest.rank == flat_loops or math.prod(fusion.extents[-flat_loops:]) % width == 0
    return is_aligned and fusion.size * sum(sizes) >= _STREAMING_BYTES


def vector_width(nest: Nest, processor: Processor) -> int:
    widest = widest_element(nest, stored_only=False)
    is_complex = any(dtype.kind == "complex" and dtype.itemsize == widest for dtype in nest.buffers)
    return processor.vector_bytes // min(8, widest // 2 if is_complex else widest)


def interleaved(body: CpuBody, width: int) -> Lanes:
    """Independent copies hide the latency of math's long chains; a huge body has work enough."""
    size = body.out.usual_size(body.nest.results)
    return Lanes(width, 4 if size <= 400 else 2 if size <= 1500 else 1)


def launch_config(
    schedule: Schedule, fusion: Fusion, tasks: int, elements: int, steps: int = 0, **sizes: int
) -> LaunchConfig:
    """A task has `elements`, each of which takes the body and `steps` more instructions."""
    extents = {f"extent{loop}": extent for loop, extent in enumerate(fusion.extents)}
    scalars = {name: Scalar(INT64, size) for name, size in (extents | sizes).items()}
    cost = elements * (work_per_element(fusion.nest) + steps)
    return LaunchConfig(schedule, scalars, (tasks, 1, 1), task_cost=cost)


def each_task(body: CpuBody, run: Callable[[Value], None], streaming: bool = False) -> None:
    body.out.loop(body["first_task"], body["end_task"], 1, run)
    if streaming:
        body.out.do("fence seq_cst")  # Other threads see such stores only after a fence.


def block(number: Value, length: Value | int, extent: Value) -> tuple[Value, Value]:
    """The range that a block covers; the last one is shorter."""
    start = number * length
    return start, minimum(start + length, extent)


class Cursor(NamedTuple):
    """Successive elements along one loop, the innermost by default, from the point `at`."""

    body: CpuBody
    at: Coordinates
    lanes: Lanes = UNIFORM
    mask: Value | None = None
    streaming: bool = False
    along: int = -1
    row_length: int = 0

    def read(self, access: Access) -> Parts:
        out, pointer = self.body.out, self.body.pointers[access.slot]
        index = self.body.offset(access, self.at, INT64)
        if not access.varies[self.along]:
            return read(out, pointer, index)
        if self.along == 0 and access.varies[1]:
            return self._read_column(access)
        self._fetch_ahead(access, index)
        return read(out, pointer, index, self.lanes, self.mask)

    def _fetch_ahead(self, access: Access, index: Value) -> None:
        """Processors prefetch poorly for masked accesses, which is all that short rows have."""
        pointer = self.body.pointers[access.slot]
        if self.mask is not None and self.lanes.copies == 1 and all(access.varies):
            ahead = index + _PREFETCH_BYTES // pointer.dtype.itemsize
            self.body.out.prefetch(pointer, ahead, self.lanes.width)

    def _read_column(self, access: Access) -> Parts:
        """One element of each of some short rows, picked from the registers that hold them."""
        out, rows = self.body.out, Lanes(self.lanes.width, self.row_length)
        assert self.mask is not None
        mask = out.first_lanes(out.mask_counts[self.mask] * self.row_length, rows)
        first, pointer = self.at[0] * self.row_length, self.body.pointers[access.slot]
        column = int(self.at[1].number)
        if column == 0:
            out.prefetch(pointer, first + _PREFETCH_BYTES // pointer.dtype.itemsize, rows.total)
        return [out.column(part, rows, column) for part in read(out, pointer, first, rows, mask)]

    def read_ahead(self, distance: Value) -> Reader:
        """`read`, which also starts fetching the dense operands' elements `distance` further on."""

        def load(access: Access) -> Parts:
            pointer = self.body.pointers[access.slot]
            if all(access.varies):
                later = self.body.offset(access, self.at, INT64) + distance
                self.body.out.prefetch(pointer, later, self.lanes.total)
            return self.read(access)

        return load

    def write(self, access: Access, values: Parts, skip: Value | None = None) -> None:
        index = self.body.offset(access, self.at, INT64)
        index = index if skip is None else index + skip
        pointer = self.body.pointers[access.slot]
        self._fetch_ahead(access, index)
        write(self.body.out, pointer, index, values, self.lanes, self.mask, self.streaming)

    def store(self, stores: Sequence[Store], anchors: Mapping[Value, Value] | None = None) -> None:
        self.body.store(stores, self.read, self.write, anchors)
