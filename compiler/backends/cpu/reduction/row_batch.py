"""A host reduction of as many short rows at once as a register has lanes.

Each pass goes over all the rows, which are independent, so the processor overlaps them. Their lanes
are then merged together, with one step for each row where a row alone needs log2(lanes).
"""

from collections.abc import Callable

from compiler.backends.cpu.reduction.terms import Passes, Terms, worth_saving
from compiler.backends.cpu.vectors.cursor import Cursor
from compiler.codegen.accumulators import Accumulator, passes
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT64
from compiler.ir.machine import minimum
from compiler.ir.value import Value, const


class RowBatch:
    def __init__(self, schedule: Terms, results: Cursor) -> None:
        self.schedule, self.results, self.lanes = schedule, results, results.lanes
        self.body, self.out, self.nest = results.body, results.body.out, results.body.nest
        self.pitch = schedule.row_vectors * schedule.width
        self.by_row: dict[Value, Pointer] = {}
        self.saved: dict[Value, Pointer] = {}

    def emit(self) -> None:
        out, width, anchors = self.out, self.lanes.width, dict[Value, Value]()
        accumulators = passes(self.nest, long=False)
        for accumulator in accumulators:
            for term in (
                worth_saving(self.nest, accumulator) if accumulator is accumulators[-1] else ()
            ):
                self.saved[term] = out.stack(term.dtype, width * self.pitch)
            results = accumulator.results(
                out, self._accumulate(accumulator), self._accumulate, self.results.mask
            )
            for anchor, value in results.items():
                anchors[anchor], self.by_row[anchor] = value, out.stack(value.dtype, width)
                write(out, self.by_row[anchor], const(0, INT64), [value], self.lanes)
        self.results.store(self.nest.stores_per_result, anchors)
        if self.nest.stores_per_term:
            self._each_row(lambda _, row: row.store_terms())

    def _each_row(self, visit: Callable[[Value, Passes], None]) -> None:
        def one(number: Value) -> None:
            at, along = self.results.at, self.nest.rank - 2
            row = Passes(self.schedule, Cursor(self.body, {**at, along: at[along] + number}))
            row.anchors = {x: read(self.out, at, number)[0] for x, at in self.by_row.items()}
            row.saved, row.saved_at = self.saved, number * self.pitch
            visit(number, row)

        assert self.results.mask is not None
        rows = minimum(self.out.mask_counts[self.results.mask], self.lanes.width)
        self.out.loop(0, rows, 1, one)

    def _accumulate(self, accumulator: Accumulator) -> Parts:
        """One pass's results, with a row in each lane.

        The rows' registers wait in a queue on the stack. Each pair of them is merged into one that
        joins the queue's end, and has half as many lanes for each of twice as many rows.
        """
        out, width = self.out, self.lanes.width
        queues = [out.stack(term.dtype, 2 * width * width) for term in accumulator.terms]

        def put(place: Value, values: Parts) -> None:
            for queue, value in zip(queues, values, strict=True):
                write(out, queue, place * width, [value], self.lanes)

        def get(place: Value, lanes: Lanes) -> Parts:
            return [read(out, queue, place * width, lanes)[0] for queue in queues]

        def merge_pair(pair: Value) -> None:
            both = get(2 * pair, Lanes(width, 2))
            evens, odds = ([out.column(x, Lanes(width, 2), side) for x in both] for side in (0, 1))
            put(pair + width, accumulator.merge(evens, odds))

        self._each_row(lambda number, row: put(number, row.accumulate(accumulator)))
        out.loop(const(0, INT64), width - 1, 1, merge_pair)
        return get(const(2 * width - 2, INT64), self.lanes)
