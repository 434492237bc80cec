"""Reductions on the host.

When the innermost loop is reduced, lanes hold the terms of one result; when it is not, each lane
holds a result of its own. The order of additions depends on the shapes alone, never on threads.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.emitter import State
from compiler.backends.folds import LONGEST_RUN, Fold, pairwise, passes
from compiler.backends.function import UNIFORM, Lanes
from compiler.backends.host.processor import Processor
from compiler.backends.host.tasks import (
    TASK_ELEMENTS,
    Cursor,
    HostBody,
    block,
    each_task,
    interleaved,
    launching,
    vector_width,
)
from compiler.backends.kernel import Coordinates, Launching, ceil_div, power_of_two_above
from compiler.backends.memory import Parts
from compiler.dtypes import INT64
from compiler.ir.loops import Fusion
from compiler.ir.machine import minimum
from compiler.ir.value import Value, const

_LONGEST_ROW = 1 << 16
_LONGEST_COLUMN = 1 << 10


def splits_for(results: int, terms: int, along_rows: bool) -> int:
    """Split few long reductions for the threads to share, and any that would hold one too long."""
    longest = _LONGEST_ROW if along_rows else _LONGEST_COLUMN
    is_shared = results >= (8 if along_rows else 512)
    if terms <= longest * (16 if is_shared else 2):
        return 1
    return min(ceil_div(terms, longest), max(64, ceil_div(terms, 64 * longest)))


def schedule(fusion: Fusion, processor: Processor) -> Launching:
    nest, inner = fusion.nest, fusion.extents[-1]
    width = min(vector_width(nest, processor), max(4, power_of_two_above(inner)))
    results, terms = fusion.extent(reduced=False), fusion.extent(reduced=True)
    chunk = ceil_div(terms, fusion.splits)
    one_range = fusion.splits == 1 and sum(nest.reduced) == 1
    if nest.reduced[-1]:
        long = not one_range or terms > LONGEST_RUN // 2 * width
        task_results = min(results, max(1, TASK_ELEMENTS // chunk))
        blocks = tasks = ceil_div(results, task_results)
        chosen = Reduce(width, 1, long, fusion.splits > 1, has_whole_vectors=inner > 2 * width)
    else:
        long = not one_range or terms > LONGEST_RUN // 2
        copies = min(processor.vector_registers // 4, power_of_two_above(ceil_div(inner, width)))
        task_results = width * copies
        blocks = ceil_div(inner, task_results)
        tasks = results // inner * blocks
        chosen = Reduce(width, copies, long, fusion.splits > 1, has_whole_vectors=False)
    sizes = {"results": results, "terms": terms, "chunk": chunk, "task_results": task_results}
    return launching(
        chosen,
        fusion,
        tasks * fusion.splits,
        task_results * chunk,
        blocks=blocks,
        split_tasks=tasks,
        **sizes,
    )


class Reduce(NamedTuple):
    width: int
    copies: int
    long: bool
    split: bool
    has_whole_vectors: bool

    def emit(self, body: HostBody) -> None:
        each_task(body, lambda task: self._task(body, task))

    def _task(self, body: HostBody, task: Value) -> None:
        out, kept = body.out, body.nest.loops(reduced=False)
        split = const(0, INT64)
        if self.split:
            split, task = out.divide(task, "split_tasks")
        if body.nest.reduced[-1]:
            start, stop = block(task, body["task_results"], body["results"])
            out.loop(
                start,
                stop,
                1,
                lambda i: self._results(Cursor(body, body.coordinates(i, kept)), split),
            )
        else:
            outer, column_block = out.divide(task, "blocks")
            lanes = Lanes(self.width, self.copies if out.size(body.nest.results) < 400 else 1)

            def visit(column: Value) -> None:
                at = body.coordinates(outer, kept[:-1]) | {kept[-1]: column}
                self._results(Cursor(body, at, lanes, out.first_lanes(stop - column, lanes)), split)

            start, stop = block(column_block, body["task_results"], body.extent(kept[-1]))
            out.loop(start, stop, lanes.total, visit)

    def _results(self, results: Cursor, split: Value) -> None:
        """Every pass over the terms of the results at the cursor, then the stores."""
        body = results.body
        terms = block(split, body["chunk"], body["terms"])
        anchors: dict[Value, Value] = {}
        for fold in passes(body.nest, self.long):
            anchors |= fold.results(self._fold(results, terms, fold, anchors))
        first_reduced = body.nest.loops(reduced=True)[0]
        per_term = [store for store in body.nest.stores if store.access.varies[first_reduced]]
        per_result = [store for store in body.nest.stores if store not in per_term]
        skip = split * body["results"] if self.split else None
        body.store(
            per_result, results.read, lambda access, x: results.write(access, x, skip), anchors
        )
        if per_term:
            self._over_terms(results, terms, lambda cursor: cursor.store(per_term, anchors))

    def _fold(
        self, results: Cursor, terms: tuple[Value, Value], fold: Fold, anchors: dict[Value, Value]
    ) -> Parts:
        body = results.body
        out, along_rows = body.out, body.nest.reduced[-1]

        def add(cursor: Cursor, *state: Value) -> State:
            values = out.compute(body.instantiate(fold.terms, cursor.read, anchors))
            if along_rows:
                pieces = [out.pieces(x, cursor.lanes) for x in fold.masked(values, cursor.mask)]
                values = pairwise(list(zip(*pieces, strict=True)), fold.merge)
            return fold.add(state, values)

        values = fold.finish(self._over_terms(results, terms, add, fold))
        width = self.width if along_rows else 1
        while width > 1:
            halves = (range(width // 2), range(width // 2, width))
            values = fold.merge(*([out.pick(x, width, half) for x in values] for half in halves))
            width //= 2
        return values

    def _over_terms(
        self,
        results: Cursor,
        terms: tuple[Value, Value],
        visit: Callable[..., State | None],
        fold: Fold | None = None,
    ) -> State:
        """`state = visit(cursor, *state)` for the terms, in runs that a sum can add plainly."""
        body = results.body
        out, reduced = body.out, body.nest.loops(reduced=True)
        inner, along_rows = reduced[-1], body.nest.reduced[-1]
        lanes = interleaved(body, self.width) if self.has_whole_vectors else Lanes(self.width)
        state_lanes = lanes.single if along_rows else results.lanes
        longest = LONGEST_RUN // 2 * (lanes if along_rows else UNIFORM).total

        def run(at: Coordinates, start: Value, stop: Value, state: State) -> State:
            def step(index: Value, lanes: Lanes, mask: Value | None, *state: Value) -> State | None:
                return visit(Cursor(body, {**results.at, **at, inner: index}, lanes, mask), *state)

            if along_rows:
                return out.sweep(start, stop, lanes, step, state)
            return out.loop(
                start,
                stop,
                1,
                lambda i, *s: step(i, results.lanes, results.mask, *s),
                state,
                state_lanes,
            )

        def settled_run(position: Value, *state: Value) -> State:
            at = body.coordinates(position, reduced)
            length = minimum(minimum(body.extent(inner) - at[inner], terms[1] - position), longest)
            after = run(at, at[inner], at[inner] + length, state)
            return [position + length, *(fold.settle(after) if fold else ())]

        initial = fold.start if fold else []
        if not self.long:
            return run({}, const(0, INT64), body["terms"], initial)
        return out.repeat(terms[0], lambda at, *_: at < terms[1], settled_run, initial, state_lanes)
