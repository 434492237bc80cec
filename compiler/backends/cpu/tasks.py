"""What the host's schedules share: vector widths, and the sizes and ranges of tasks."""

import math
from collections.abc import Callable, Sequence

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM, Lanes
from compiler.codegen.kernel import LaunchConfig, Schedule, widest_element
from compiler.dtypes import INT64
from compiler.ir.loops import Fusion, Nest
from compiler.ir.machine import minimum
from compiler.ir.sizes import ceil_div, surely_at_most, surely_multiple
from compiler.ir.value import Value, const
from compiler.passes.scalar.cost import work_per_element
from compiler.steps import Scalar

# A task of this size is large enough to hide its own set-up, and small enough to share evenly.
_TASK_ELEMENTS = 8192
_LEAST_TASK_ELEMENTS = 64
# A task takes at most this many instructions, counted for each lane. The deadline is checked only
# between tasks, and this many take under a second even on subnormals, which slow a processor a
# hundredfold.
MOST_TASK_COST = 1 << 27
# Counted loops can make a few elements worth sharing among the threads.
_LOOP_TASK_COST = 1 << 22

# Results this large would only push the inputs out of the cache, so they are written past it.
_STREAMING_BYTES = 32 * 1024 * 1024
# Tensors of more elements than this are unlikely to stay in the caches from one launch to the next.
_CACHED_ELEMENTS = 3 << 19


def outgrows_caches(elements: int) -> bool:
    """Whether a tensor may be too large for the caches, so that prefetching it pays."""
    return not surely_at_most(elements, _CACHED_ELEMENTS)


def task_elements(fusion: Fusion) -> int:
    """How many elements a task should have: a power of two, so that tasks start aligned."""
    cost = MOST_TASK_COST if fusion.trips == 1 else _LOOP_TASK_COST
    work, elements = work_per_element(fusion.nest) * fusion.trips, _TASK_ELEMENTS
    while elements > _LEAST_TASK_ELEMENTS and elements * work > cost:
        elements //= 2
    return elements


def even_share(total: int, most: int) -> int:
    """The length of each part, if `total` is cut evenly into the fewest parts of at most `most`."""
    return ceil_div(total, ceil_div(total, most))


def bypasses_cache(fusion: Fusion, width: int, flat_loops: int = 1) -> bool:
    """Whether the stores that fill the whole nest bypass the cache.

    That needs aligned runs, each of which covers the innermost `flat_loops`.
    """
    nest = fusion.nest
    sizes = [nest.buffers[access.slot].itemsize for access, _ in nest.stores if all(access.varies)]
    run = math.prod(fusion.extents[-flat_loops:])
    is_aligned = nest.rank == flat_loops or surely_multiple(run, width)
    return is_aligned and fusion.size * sum(sizes) >= _STREAMING_BYTES


def vector_width(nest: Nest, processor: Processor) -> int:
    """How many of the nest's widest elements, or of their parts, fit a register."""
    widest = widest_element(nest, stored_only=False)
    is_complex = any(dtype.kind == "complex" and dtype.itemsize == widest for dtype in nest.buffers)
    return processor.vector_bytes // min(8, widest // 2 if is_complex else widest)


def interleaved(body: CpuBody, width: int) -> Lanes:
    """The lanes of a loop's trip. Several copies hide latency, unless the body is huge."""
    size = body.out.usual_size(body.nest.results)
    return Lanes(width, 4 if size <= 400 else 2 if size <= 1500 else 1)


def launch_config(
    schedule: Schedule, fusion: Fusion, tasks: int, elements: int, steps: int = 0, **sizes: int
) -> LaunchConfig:
    """The launch of `tasks` tasks, with the extents and `sizes` as its arguments.

    A task has `elements`, each of which takes the body and `steps` more instructions.
    """
    extents = {f"extent{loop}": extent for loop, extent in enumerate(fusion.extents)}
    scalars = {name: Scalar(INT64, size) for name, size in (extents | sizes).items()}
    cost = elements * (work_per_element(fusion.nest) * fusion.trips + steps)
    return LaunchConfig(schedule, scalars, (tasks, 1, 1), task_cost=cost)


def each_task(body: CpuBody, run: Callable[[Value], None], streaming: bool = False) -> None:
    """Write the loop over the tasks that this call of the kernel has been given."""
    body.out.loop(body["first_task"], body["end_task"], 1, run)
    if streaming:
        body.out.do("fence seq_cst")  # Other threads see such stores only after a fence.


def block_range(number: Value, length: Value | int, extent: Value) -> tuple[Value, Value]:
    """The range that a block covers; the last one is shorter."""
    start = number * length
    return start, minimum(start + length, extent)


def each_run(
    body: CpuBody,
    loops: Sequence[int],
    start: Value,
    stop: Value,
    visit: Callable[..., State | None],
    state: State = (),
    lanes: Lanes = UNIFORM,
) -> State:
    """Visit a range of a flat index over `loops`, in runs along the last of them.

    `visit` gets a run's first point, its distance from `start`, its length, and the state.
    """
    if len(loops) == 1:
        return visit({loops[0]: start}, const(0, INT64), stop - start, *state) or ()

    def run(position: Value, *state: Value) -> list[Value]:
        at = body.coordinates(position, loops)
        length = minimum(body.extent(loops[-1]) - at[loops[-1]], stop - position)
        return [position + length, *(visit(at, position - start, length, *state) or ())]

    return body.out.repeat(start, lambda position, *_: position < stop, run, state, lanes)


def each_vector(
    body: CpuBody,
    loops: Sequence[int],
    start: Value,
    stop: Value,
    lanes: Lanes,
    visit: Callable[[Cursor, Value], None],
) -> None:
    """Visit a range of a flat index over `loops` in vectors, with their distances from `start`."""

    def run(first: Coordinates, done: Value, length: Value) -> None:
        def vector(step: Value, lanes: Lanes, mask: Value | None) -> None:
            at = {**first, loops[-1]: first[loops[-1]] + step}
            visit(Cursor(body, at, lanes, mask), done + step)

        body.out.sweep(const(0, INT64), length, lanes, vector)

    each_run(body, loops, start, stop, run)
