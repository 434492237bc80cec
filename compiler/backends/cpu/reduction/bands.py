"""A host reduction down more columns than registers hold. Their running values wait on the stack.

Going down a few columns at a time would leap a whole row at each step, which processors prefetch
poorly. A band is read a few rows at a time instead, each from left to right.
"""

import functools
from collections.abc import Callable

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.reduction.terms import Passes, Terms, store_results, terms_of
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.accumulators import by_pass, passes
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.memory import read, write
from compiler.ir.loops import Fusion
from compiler.ir.machine import minimum
from compiler.ir.sizes import ceil_div, largest, smallest
from compiler.ir.value import Value

# This many rows are added in registers before the running values go back to the stack.
_ROWS = 8
_LEAST_BYTES, _MOST_BYTES = 2048, 16384
_TASKS_WANTED = 16


def band_vectors(fusion: Fusion, width: int, processor: Processor) -> int:
    """A band's width in registers, or 0 where the nest is not one pass over one loop."""
    nest = fusion.nest
    if sum(nest.reduced) > 1 or len(by_pass(nest)) > 1 or nest.stores_per_term:
        return 0
    task_share = ceil_div(fusion.extent(reduced=False) * fusion.splits, _TASKS_WANTED * width)
    least, most = (size // processor.vector_bytes for size in (_LEAST_BYTES, _MOST_BYTES))
    return smallest(largest(least, task_share), most)


class Band:
    """One task's range of columns, with their running values on the stack."""

    def __init__(
        self,
        body: CpuBody,
        outer: Coordinates,
        columns: tuple[Value, Value],
        lanes: Lanes,
        long: bool,
    ) -> None:
        self.body, self.out = body, body.out
        self.outer, self.columns, self.lanes = outer, columns, lanes
        (self.accumulator,) = passes(body.nest, long)
        (self.reduced,) = body.nest.loops(reduced=True)
        most = _MOST_BYTES // self.out.processor.vector_bytes * lanes.width
        self.running = [self.out.stack(x.dtype, most) for x in self.accumulator.start]

    def emit(self, split: Value | None) -> None:
        accumulator = self.accumulator
        first, end = terms_of(self.body, split)

        def some_rows(row: Value) -> None:
            self._across(functools.partial(self._add, row, minimum(row + _ROWS, end)))

        def store(cursor: Cursor) -> None:
            again = Passes(Terms(self.lanes.width, long=True), cursor, split).second_pass
            values = accumulator.finish(self._get(cursor))
            store_results(cursor, accumulator.results(self.out, values, again, cursor.mask), split)

        self._across(lambda cursor: self._put(cursor, accumulator.start))
        self.out.loop(first, end, _ROWS, some_rows)
        self._across(store, self.lanes.single)

    def _add(self, first: Value, end: Value, cursor: Cursor) -> None:
        def one_row(row: Value, *state: Value) -> State:
            at_row = cursor._replace(at={**cursor.at, self.reduced: row})
            terms = self.body.instantiate(self.accumulator.terms, at_row)
            return self.accumulator.add(state, self.out.compute(terms))

        state = self.out.loop(first, end, 1, one_row, self._get(cursor), cursor.lanes)
        self._put(cursor, self.accumulator.compensate(state))

    def _across(self, visit: Callable[[Cursor], None], lanes: Lanes | None = None) -> None:
        def at(column: Value, lanes: Lanes, mask: Value | None) -> None:
            visit(Cursor(self.body, {**self.outer, self.body.nest.rank - 1: column}, lanes, mask))

        self.out.sweep(*self.columns, lanes or self.lanes, at)

    def _place(self, cursor: Cursor) -> Value:
        return cursor.at[self.body.nest.rank - 1] - self.columns[0]

    def _get(self, cursor: Cursor) -> State:
        return [read(self.out, x, self._place(cursor), cursor.lanes)[0] for x in self.running]

    def _put(self, cursor: Cursor, state: State) -> None:
        for array, value in zip(self.running, state, strict=True):
            write(self.out, array, self._place(cursor), [value], cursor.lanes)
