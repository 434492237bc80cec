"""Reductions on the host: which results a task has, and which of them share a register.

When the innermost loop is reduced, lanes hold the terms of one result; when it is not, each lane
holds a result of its own. The order of additions depends on the shapes alone, never on threads.
"""

from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.reduction.bands import Band, band_vectors
from compiler.backends.cpu.reduction.row_batch import RowBatch
from compiler.backends.cpu.reduction.terms import ROW_BYTES, RUN, Passes, Terms
from compiler.backends.cpu.tasks import (
    MOST_TASK_COST,
    block_range,
    bypasses_cache,
    each_run,
    each_task,
    interleaved,
    launch_config,
    task_elements,
    vector_width,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import LEAST_WIDTH
from compiler.codegen.body import Coordinates
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig, widest_element
from compiler.ir.loops import Fusion
from compiler.ir.sizes import (
    ceil_div,
    is_from_data,
    largest,
    power_of_two_for,
    smallest,
    surely_at_most,
)
from compiler.ir.value import Value
from compiler.passes.scalar.cost import work_per_element

# A split has about this many terms: along a row, down a column, and down a band of columns.
_LONGEST_ROW = 1 << 16
_LONGEST_COLUMN = 1 << 10
_LONGEST_BAND = 1 << 8
# A short row is written out in at most this many steps, and this many instructions.
_MOST_STEPS = 8
_MOST_UNROLLED = 2000
# A task down columns keeps at most this many registers of results.
_MOST_COPIES = 8
# A task down columns has at least a register of them.
_COLUMNS_TOGETHER = 16
_SHORTEST_SPLIT = 16


def splits_for(results: int, terms: int, along_rows: bool, work: int) -> int:
    """Split few long reductions for the threads to share, and any that would hold one too long."""
    affordable = MOST_TASK_COST // (work * (1 if along_rows else _COLUMNS_TOGETHER))
    by_cost = ceil_div(terms, max(_SHORTEST_SPLIT, affordable))
    if is_from_data(terms):
        # One formula serves all lengths, where the tests below would each make another plan.
        if along_rows and not surely_at_most(results, 7):
            return by_cost
        ranges = ceil_div(terms, _LONGEST_ROW if along_rows else _LONGEST_COLUMN)
        return largest(2, by_cost, smallest(ranges, 64))
    if terms <= 2 * (_LONGEST_ROW if along_rows else _LONGEST_BAND):
        return by_cost  # Whatever the number of results, which then needs no guard.
    is_shared = results >= (8 if along_rows else 1 << 16)
    is_band = results >= 512 and not is_shared
    longest = _LONGEST_ROW if along_rows else _LONGEST_BAND if is_band else _LONGEST_COLUMN
    if terms <= longest * (16 if is_shared else 2):
        return by_cost
    return largest(
        by_cost, smallest(ceil_div(terms, longest), largest(64, ceil_div(terms, 64 * longest)))
    )


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    nest, inner = fusion.nest, fusion.extents[-1]
    full_width = vector_width(nest, processor)
    width = power_of_two_for(inner, LEAST_WIDTH, full_width)
    results, terms = fusion.extent(reduced=False), fusion.extent(reduced=True)
    chunk, is_split = ceil_div(terms, fusion.splits), fusion.splits > 1
    one_range = not is_split and sum(nest.reduced) == 1
    if unrolled := _short_rows(fusion, width, full_width):
        task_results = ceil_div(task_elements(fusion), terms * full_width) * full_width
        blocks = tasks = ceil_div(results, task_results)
        chosen = Reduce(unrolled, one_by_one=_has_few_rows(fusion, full_width))
    elif nest.reduced[-1]:
        task_results = smallest(results, largest(1, task_elements(fusion) // chunk))
        blocks = tasks = ceil_div(results, task_results)
        row_bytes = terms * widest_element(nest, stored_only=False)
        revisits_row = bool(nest.stores_per_term) and one_range
        along_row = Terms(
            width,
            long=not one_range or not surely_at_most(terms, RUN * width),
            has_whole_vectors=not surely_at_most(inner, 2 * width),
            revisits_row=revisits_row
            and not surely_at_most(row_bytes, 255)
            and row_bytes <= ROW_BYTES,
            streaming=bypasses_cache(fusion, width),
        )
        chosen = Reduce(along_row, is_split)
    else:
        affordable = largest(1, MOST_TASK_COST // (chunk * width * work_per_element(nest)))
        copies = power_of_two_for(smallest(ceil_div(inner, width), affordable), 1, _MOST_COPIES)
        band = smallest(band_vectors(fusion, width, processor), affordable)
        in_bands = not surely_at_most(smallest(inner // width, band), copies)
        task_results = width * (band if in_bands else copies)
        blocks = ceil_div(inner, task_results)
        tasks = results // inner * blocks
        # A batch of short columns is wide enough for bands, and must be summed as one row's are.
        is_plain = one_range and (fusion.has_rows or not in_bands) and surely_at_most(terms, RUN)
        down_column = Terms(width, long=not is_plain)
        chosen = Reduce(down_column, is_split, copies, in_bands)
    sizes = {"results": results, "terms": terms, "chunk": chunk, "task_results": task_results}
    sizes |= {"blocks": blocks, "split_tasks": tasks}
    return launch_config(chosen, fusion, tasks * fusion.splits, task_results * chunk, **sizes)


def _short_rows(fusion: Fusion, width: int, full_width: int) -> Terms | None:
    """How to visit many short rows, a register's worth at a time. None if they are not such."""
    nest, terms = fusion.nest, fusion.extents[-1]
    most_steps = min(_MOST_STEPS, _MOST_UNROLLED // work_per_element(nest))
    if not nest.reduced[-1] or sum(nest.reduced) > 1 or fusion.splits > 1:
        return None
    if nest.rank == 1 and not fusion.has_rows:
        return None
    if not surely_at_most(terms, most_steps * width):
        return None
    if not _has_few_rows(fusion, full_width) and surely_at_most(
        fusion.extents[-2], full_width // 2
    ):
        return None
    gathers = nest.rank > 2 and any(x.strided and x.step(-2) is None for x in nest.accesses)
    if terms <= most_steps and not nest.stores_per_term and not gathers:
        return Terms(full_width, row_length=int(terms))
    return Terms(width, row_vectors=int(ceil_div(terms, width)))


def _has_few_rows(fusion: Fusion, full_width: int) -> bool:
    """Whether the rows are taken one at a time, though summed in the order of a batch's."""
    return fusion.has_rows and surely_at_most(fusion.extent(reduced=False), full_width // 2)


class Reduce(NamedTuple):
    terms: Terms
    # Whether the terms are cut into ranges, whose results a second launch merges.
    split: bool = False
    copies: int = 1
    # Whether the running values wait on the stack, as there are too many columns for registers.
    in_bands: bool = False
    # Whether short rows are too few to go a register's worth at a time.
    one_by_one: bool = False

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: self._task(body, task), self.terms.streaming)

    def _task(self, body: CpuBody, task: Value) -> None:
        split = None
        if self.split:
            split, task = body.out.divide(task, "split_tasks")
        (self._rows if body.nest.reduced[-1] else self._columns)(body, task, split)

    def _rows(self, body: CpuBody, task: Value, split: Value | None) -> None:
        def one(result: Value) -> None:
            at = body.coordinates(result, body.nest.loops(reduced=False))
            Passes(self.terms, Cursor(body, at), split).emit()

        def run(at: Coordinates, _distance: Value, length: Value) -> None:
            along, row_length = body.nest.rank - 2, self.terms.row_length

            def several(first: Value, lanes: Lanes, mask: Value | None) -> None:
                point = {**at, along: first}
                results = Cursor(body, point, lanes, mask, along=along, row_length=row_length)
                (RowBatch if self.terms.row_vectors else Passes)(self.terms, results).emit()

            body.out.sweep(at[along], at[along] + length, Lanes(self.terms.width), several)

        start, stop = block_range(task, body["task_results"], body["results"])
        if (self.terms.row_vectors or self.terms.row_length) and not self.one_by_one:
            each_run(body, body.nest.loops(reduced=False), start, stop, run)
        else:
            body.out.loop(start, stop, 1, one)

    def _columns(self, body: CpuBody, task: Value, split: Value | None) -> None:
        out, kept, width = body.out, body.nest.loops(reduced=False), self.terms.width
        outer, column_block = out.divide(task, "blocks")
        start, stop = block_range(column_block, body["task_results"], body.extent(kept[-1]))
        if self.in_bands:
            at = body.coordinates(outer, kept[:-1])
            Band(body, at, (start, stop), interleaved(body, width), self.terms.long).emit(split)
            return
        lanes = Lanes(width, min(self.copies, 2 * interleaved(body, width).copies))

        def columns(column: Value) -> None:
            at = body.coordinates(outer, kept[:-1]) | {kept[-1]: column}
            mask = out.first_lanes(stop - column, lanes)
            Passes(self.terms, Cursor(body, at, lanes, mask), split).emit()

        out.loop(start, stop, lanes.total, columns)
