"""Reductions on the host.

When the innermost loop is reduced, lanes hold the terms of one result; when it is not, each lane
holds a result of its own. The order of additions depends on the shapes alone, never on threads.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.emitter import State
from compiler.backends.folds import LONGEST_RUN, Fold, pairwise, passes
from compiler.backends.function import Lanes
from compiler.backends.host.processor import Processor
from compiler.backends.host.tasks import (
    TASK_ELEMENTS,
    Cursor,
    HostBody,
    block,
    each_task,
    interleaved,
    launching,
    streams,
    vector_width,
)
from compiler.backends.kernel import (
    Coordinates,
    Launching,
    ceil_div,
    power_of_two_above,
    widest_element,
)
from compiler.backends.memory import Parts, Pointer, read, write
from compiler.dtypes import INT64
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import minimum
from compiler.ir.rewrite import walk
from compiler.ir.value import Value, const

_LONGEST_ROW = 1 << 16
_LONGEST_COLUMN = 1 << 10
_LEAST_WIDTH = 4
# The other half of a run's allowance goes on merging copies and lanes, and on a second launch.
_RUN = LONGEST_RUN // 2
_ROW_BYTES = 128 * 1024
# A term of fewer values than this is quicker to compute again than to save.
_CHEAP = 12


def splits_for(results: int, terms: int, along_rows: bool) -> int:
    """Split few long reductions for the threads to share, and any that would hold one too long."""
    longest = _LONGEST_ROW if along_rows else _LONGEST_COLUMN
    is_shared = results >= (8 if along_rows else 512)
    if terms <= longest * (16 if is_shared else 2):
        return 1
    return min(ceil_div(terms, longest), max(64, ceil_div(terms, 64 * longest)))


def schedule(fusion: Fusion, processor: Processor) -> Launching:
    nest, inner = fusion.nest, fusion.extents[-1]
    width = min(vector_width(nest, processor), max(_LEAST_WIDTH, power_of_two_above(inner)))
    results, terms = fusion.extent(reduced=False), fusion.extent(reduced=True)
    chunk = ceil_div(terms, fusion.splits)
    one_range = fusion.splits == 1 and sum(nest.reduced) == 1
    chosen = Reduce(width, split=fusion.splits > 1)
    full_width = vector_width(nest, processor)
    is_short = terms * terms <= 4 * full_width <= 4 * results and processor.has_avx512
    if nest.reduced == (False, True) and is_short and not nest.stores_per_term:
        task_results = TASK_ELEMENTS
        blocks = tasks = ceil_div(results, task_results)
        chosen = chosen._replace(width=full_width, transposes=True)
    elif nest.reduced[-1]:
        task_results = min(results, max(1, TASK_ELEMENTS // chunk))
        blocks = tasks = ceil_div(results, task_results)
        row_bytes = terms * widest_element(nest, stored_only=False)
        chosen = chosen._replace(
            long=not one_range or terms > _RUN * width,
            has_whole_vectors=inner > 2 * width,
            revisits_row=bool(nest.stores_per_term)
            and one_range
            and 256 <= row_bytes <= _ROW_BYTES,
            streaming=streams(fusion, width),
        )
    else:
        copies = min(processor.vector_registers // 4, power_of_two_above(ceil_div(inner, width)))
        task_results = width * copies
        blocks = ceil_div(inner, task_results)
        tasks = results // inner * blocks
        chosen = chosen._replace(copies=copies, long=not one_range or terms > _RUN)
    sizes = {"results": results, "terms": terms, "chunk": chunk, "task_results": task_results}
    sizes |= {"blocks": blocks, "split_tasks": tasks}
    return launching(chosen, fusion, tasks * fusion.splits, task_results * chunk, **sizes)


class Reduce(NamedTuple):
    width: int
    split: bool
    copies: int = 1
    # Whether the terms come in more than one run, between which float sums are settled.
    long: bool = False
    has_whole_vectors: bool = False
    # Whether a row is passed over again for the stores, and stays in the cache meanwhile.
    revisits_row: bool = False
    streaming: bool = False
    # Whether rows are so short that each lane takes a row of its own.
    transposes: bool = False

    def emit(self, body: HostBody) -> None:
        each_task(body, lambda task: self._task(body, task), self.streaming)

    def _task(self, body: HostBody, task: Value) -> None:
        out, kept = body.out, body.nest.loops(reduced=False)
        split = const(0, INT64)
        if self.split:
            split, task = out.divide(task, "split_tasks")

        def row(result: Value) -> None:
            _Results(self, Cursor(body, body.coordinates(result, kept)), split).emit()

        def rows(first: Value, lanes: Lanes, mask: Value | None) -> None:
            _Results(self, Cursor(body, {0: first}, lanes, mask, along=0), split).emit()

        if body.nest.reduced[-1]:
            start, stop = block(task, body["task_results"], body["results"])
            if self.transposes:
                out.sweep(start, stop, Lanes(self.width), rows)
            else:
                out.loop(start, stop, 1, row)
            return
        outer, column_block = out.divide(task, "blocks")
        start, stop = block(column_block, body["task_results"], body.extent(kept[-1]))
        lanes = Lanes(self.width, min(self.copies, 2 * interleaved(body, self.width).copies))

        def columns(column: Value) -> None:
            at = body.coordinates(outer, kept[:-1]) | {kept[-1]: column}
            _Results(
                self, Cursor(body, at, lanes, out.first_lanes(stop - column, lanes)), split
            ).emit()

        out.loop(start, stop, lanes.total, columns)


class _Results:
    """Every pass over the terms of the results at a cursor, then the stores."""

    def __init__(self, schedule: Reduce, results: Cursor, split: Value) -> None:
        self.schedule, self.results, self.split = schedule, results, split
        self.body, self.out, self.nest = results.body, results.body.out, results.body.nest
        self.along_rows = self.nest.reduced[-1] and not schedule.transposes
        self.anchors: dict[Value, Value] = {}
        self.saved: dict[Value, Pointer] = {}

    def emit(self) -> None:
        folds = passes(self.nest, self.schedule.long)
        for fold in folds:
            self.anchors |= fold.results(self._fold(fold, is_last=fold is folds[-1]))
        skip = self.split * self.body["results"] if self.schedule.split else None

        def write_result(access: Access, values: Parts) -> None:
            self.results.write(access, values, skip)

        def store_terms(cursor: Cursor) -> None:
            column = cursor.at[self.nest.rank - 1]
            saved = {
                x: read(self.out, row, column, cursor.lanes)[0] for x, row in self.saved.items()
            }
            cursor = cursor._replace(streaming=self.schedule.streaming)
            cursor.store(self.nest.stores_per_term, self.anchors | saved)

        self.body.store(self.nest.stores_per_result, self.results.read, write_result, self.anchors)
        if self.nest.stores_per_term:
            self._over_terms(store_terms)

    def _fold(self, fold: Fold, is_last: bool) -> Parts:
        out, looks_ahead = self.out, is_last and self.schedule.revisits_row
        if looks_ahead:
            self._save_costly(fold.terms)

        def add(cursor: Cursor, *state: Value) -> State:
            load = cursor.read_ahead(self.body["terms"]) if looks_ahead else cursor.read
            values = out.compute(self.body.instantiate(fold.terms, load, self.anchors))
            for term, value in zip(fold.terms, values, strict=True):
                if term in self.saved:
                    write(
                        out, self.saved[term], cursor.at[self.nest.rank - 1], [value], cursor.lanes
                    )
            if self.along_rows:
                pieces = [out.pieces(x, cursor.lanes) for x in fold.masked(values, cursor.mask)]
                values = pairwise(list(zip(*pieces, strict=True)), fold.merge)
            return fold.add(state, values)

        values = fold.finish(self._over_terms(add, fold))
        return self._across_lanes(fold, values) if self.along_rows else values

    def _save_costly(self, terms: Parts) -> None:
        """Terms that the stores need again, such as softmax's exponentials, wait on the stack."""
        stored = [value for store in self.nest.stores_per_term for value in store.values]
        needed = set(walk(stored, self.nest.find("reduce")))
        for term in terms:
            if term in needed and len(walk([term], self.anchors)) > _CHEAP and not self.saved:
                elements = _ROW_BYTES // term.dtype.itemsize + self.schedule.width
                self.saved[term] = self.out.stack(term.dtype, elements)

    def _across_lanes(self, fold: Fold, values: Parts) -> Parts:
        width = self.schedule.width
        for distance in [width >> step for step in range(1, width.bit_length())]:
            lanes = range(max(distance, min(width, _LEAST_WIDTH)))
            halves = (lanes, [lane ^ distance for lane in lanes])
            values = fold.merge(
                *([self.out.pick(x, width, half) for x in values] for half in halves)
            )
            width = len(lanes)
        return [self.out.pick(value, width, [0]) for value in values]

    def _over_terms(self, visit: Callable[..., State | None], fold: Fold | None = None) -> State:
        """`state = visit(cursor, *state)` for the terms, in runs that a sum can add plainly."""
        body, out, results, width = self.body, self.out, self.results, self.schedule.width
        reduced = self.nest.loops(reduced=True)
        inner = reduced[-1]
        lanes = interleaved(body, width) if self.schedule.has_whole_vectors else Lanes(width)
        state_lanes = lanes.single if self.along_rows else results.lanes
        longest = _RUN * (lanes.total if self.along_rows else 1)
        first, end = block(self.split, body["chunk"], body["terms"])

        def run(at: Coordinates, start: Value, stop: Value, state: State) -> State:
            def step(index: Value, lanes: Lanes, mask: Value | None, *state: Value) -> State | None:
                point = {**results.at, **at, inner: index}
                return visit(results._replace(at=point, lanes=lanes, mask=mask), *state)

            def row(index: Value, *state: Value) -> State | None:
                return step(index, results.lanes, results.mask, *state)

            if self.along_rows:
                return out.sweep(start, stop, lanes, step, state)
            return out.loop(start, stop, 1, row, state, state_lanes)

        def settled_run(position: Value, *state: Value) -> State:
            at = body.coordinates(position, reduced)
            length = minimum(minimum(body.extent(inner) - at[inner], end - position), longest)
            after = run(at, at[inner], at[inner] + length, state)
            return [position + length, *(fold.settle(after) if fold else ())]

        initial = fold.start if fold else []
        if not self.schedule.long:
            return run({}, const(0, INT64), body["terms"], initial)
        return out.repeat(first, lambda at, *_: at < end, settled_run, initial, state_lanes)
