"""Scans on the host. The order of the steps depends on the shapes alone, never on threads.

Along rows a register is scanned in log2(width) shifts. Down columns each lane has a column of its
own, and a band of them is carried on the stack, so that memory is read along its rows.
"""

from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    MOST_TASK_COST,
    block_range,
    each_task,
    interleaved,
    launch_config,
    task_elements,
    vector_width,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import LEAST_WIDTH
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read, shuffle, write
from compiler.codegen.scans import Carry, LaneScan, carries, first_state, states_of
from compiler.ir.hlo.ordering import range_length
from compiler.ir.loops import Fusion
from compiler.ir.machine import minimum
from compiler.ir.sizes import (
    ceil_div,
    largest,
    power_of_two_for,
    round_up,
    smallest,
    surely_at_most,
)
from compiler.ir.value import Value
from compiler.passes.scalar.cost import work_per_element

# Scanning adds this many instructions to the body's, for each element.
_STEPS = 8
# A split has at least the first number of terms, and usually the second number of elements.
_SHORTEST_RANGE, _RANGE_ELEMENTS = 16, 1 << 16
# Splitting reads the terms twice, which pays only if the threads would otherwise be idle.
_LEAST_SPLIT_ELEMENTS, _ENOUGH_ROWS, _ENOUGH_COLUMNS = 1 << 19, 4, 256
# A band's width in columns lies between the first two. The third is how many are wanted.
_NARROWEST_BAND, _WIDEST_BAND, _BANDS = 64, 1024, 4


def splits_for(results: int, terms: int, along_rows: bool, work: int) -> int:
    """Into how many ranges a scan is cut: enough to bound a task, and to occupy the threads."""
    together = 1 if along_rows else _NARROWEST_BAND
    by_cost = ceil_div(terms, max(_SHORTEST_RANGE, MOST_TASK_COST // ((work + _STEPS) * together)))
    enough = _ENOUGH_ROWS if along_rows else _ENOUGH_COLUMNS
    if terms * enough < _LEAST_SPLIT_ELEMENTS or results >= enough:
        return by_cost
    if terms * results < _LEAST_SPLIT_ELEMENTS:
        return by_cost
    return largest(by_cost, terms * results // _RANGE_ELEMENTS)


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    nest, inner = fusion.nest, fusion.extents[-1]
    width = power_of_two_for(inner, LEAST_WIDTH, vector_width(nest, processor))
    results, terms = fusion.extent(reduced=False), fusion.extent(reduced=True)
    chunk = smallest(terms, range_length(terms, fusion.splits))
    if nest.reduced[-1]:
        task_results = smallest(results, largest(1, task_elements(fusion) // chunk))
        blocks = tasks = ceil_div(results, task_results)
    else:
        affordable = MOST_TASK_COST // (chunk * (work_per_element(nest) + _STEPS))
        band = smallest(ceil_div(inner, _BANDS), affordable, _WIDEST_BAND)
        task_results = round_up(largest(1, band), _NARROWEST_BAND)
        blocks = ceil_div(inner, task_results)
        tasks = results // inner * blocks
    sizes = {"results": results, "terms": terms, "chunk": chunk, "task_results": task_results}
    sizes |= {"blocks": blocks, "split_tasks": tasks}
    chosen = Scan(width, has_whole_vectors=not surely_at_most(inner, 4 * width - 1))
    elements = smallest(task_results, results) * chunk
    return launch_config(chosen, fusion, tasks * fusion.splits, elements, _STEPS, **sizes)


class Scan(NamedTuple):
    width: int
    has_whole_vectors: bool

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Task(body, self, task).emit())


class _Task:
    def __init__(self, body: CpuBody, schedule: Scan, task: Value) -> None:
        self.body, self.out, self.scans = body, body.out, carries(body.nest)
        self.kept, self.scanned = body.nest.loops(reduced=False), body.nest.loops(reduced=True)
        self.single = Lanes(schedule.width)
        self.lanes = (
            interleaved(body, schedule.width) if schedule.has_whole_vectors else self.single
        )
        split, self.task = self.out.divide(task, "split_tasks")
        self.first, self.end = block_range(split, body["chunk"], body["terms"])

    def emit(self) -> None:
        body = self.body
        if body.nest.reduced[-1]:
            self.out.loop(
                *block_range(self.task, body["task_results"], body["results"]), 1, self._row
            )
        else:
            self._band()

    def _row(self, result: Value) -> None:
        body, out, inner = self.body, self.out, self.scanned[-1]
        row = body.coordinates(result, self.kept)

        def run(position: Value, *state: Value) -> State:
            at = row | body.coordinates(position, self.scanned)

            def visit(index: Value, lanes: Lanes, mask: Value | None, *state: Value) -> State:
                cursor = Cursor(body, at | {inner: index}, lanes, mask)
                return self._step(cursor, state, self._across_lanes)

            length = minimum(body.extent(inner) - at[inner], self.end - position)
            after = out.sweep(at[inner], at[inner] + length, self.lanes, visit, state)
            return [position + length, *after]

        start = Cursor(body, row | body.coordinates(self.first, self.scanned))
        state = first_state(body, self.scans, start)
        if len(self.scanned) == 1:
            run(self.first, *state)
        else:
            out.repeat(self.first, lambda at, *_: at < self.end, run, state, self.single)

    def _band(self) -> None:
        body, out, inner = self.body, self.out, self.kept[-1]
        outer, column_block = out.divide(self.task, "blocks")
        start, stop = block_range(column_block, body["task_results"], body.extent(inner))
        plane = body.coordinates(outer, self.kept[:-1])
        kinds = [x.dtype for one in self.scans for x in (*one.terms, *one.losses)]
        carried = [out.stack(dtype, _WIDEST_BAND) for dtype in kinds]

        def over_columns(position: Value, is_first: bool) -> None:
            at = plane | body.coordinates(position, self.scanned)

            def visit(column: Value, lanes: Lanes, mask: Value | None) -> None:
                cursor = Cursor(body, at | {inner: column}, lanes, mask)
                if is_first:
                    state: State = first_state(body, self.scans, cursor)
                else:
                    before = [read(out, x, column - start, lanes)[0] for x in carried]
                    state = self._step(cursor, before, None)
                for pointer, value in zip(carried, state, strict=True):
                    write(out, pointer, column - start, [value], lanes)

            out.sweep(start, stop, self.single if is_first else self.lanes, visit)

        over_columns(self.first, is_first=True)
        out.loop(self.first, self.end, 1, lambda position: over_columns(position, is_first=False))

    def _step(self, cursor: Cursor, state: State, across: LaneScan | None) -> State:
        """Store the results at a cursor, and give the state after them."""
        out, anchors, following = self.out, dict[Value, Value](), list[Value]()
        for scan, own in zip(self.scans, states_of(self.scans, state), strict=True):
            terms = out.compute(self.body.instantiate(scan.terms, cursor, anchors))
            if across is None:
                (result,), after = scan.advance(own, [terms], lambda _, x: (x, x))
            else:
                pieces = [out.pieces(x, cursor.lanes) for x in scan.masked(terms, cursor.mask)]
                results, after = scan.advance(own, list(zip(*pieces, strict=True)), across)
                result = [out.join(part, self.single) for part in zip(*results, strict=True)]
            anchors |= scan.named(result)
            following += after
        cursor.store(self.body.nest.stores, anchors)
        return following

    def _across_lanes(self, scan: Carry, terms: Parts) -> tuple[Parts, Parts]:
        out, width = self.out, self.single.width

        def shifted(x: Value, fill: Value, distance: int) -> Value:
            names = [out.names(value, self.single)[0] for value in (fill, x)]
            picks = range(width - distance, 2 * width - distance)
            return out.register(x.dtype, [shuffle(out, x.dtype, width, names, picks)], width)

        for distance in [1 << step for step in range(width.bit_length() - 1)]:
            pairs = zip(terms, scan.identity, strict=True)
            terms = scan.merge([shifted(x, fill, distance) for x, fill in pairs], terms)
        return terms, [out.pick(x, width, [width - 1] * width) for x in terms]
