"""A host reduction's passes over the terms of one result, or of one in each lane."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from compiler.backends.cpu.tasks import block_range, interleaved
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.codegen.accumulators import LONGEST_RUN, Accumulator, pairwise, passes
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT64
from compiler.ir.loops import Access, Nest
from compiler.ir.machine import minimum
from compiler.ir.rewrite import walk
from compiler.ir.value import Value, const

# A lane adds this many terms plainly. The other half of the roundings that the error bound allows
# go to merging copies and lanes, and to a second launch.
RUN = LONGEST_RUN // 2
# A row of up to this size stays in the cache between its passes.
ROW_BYTES = 128 * 1024
# A term of fewer values than this is quicker to compute again than to save.
_CHEAP = 12


class Terms(NamedTuple):
    """How the terms are visited."""

    width: int
    # Whether they come in more than one run, between which float sums are compensated.
    long: bool = False
    has_whole_vectors: bool = False
    # Whether a row is passed over again for the stores, and stays in the cache meanwhile.
    revisits_row: bool = False
    streaming: bool = False
    # The row's length if it is so short that each lane takes a row of its own, or else 0.
    row_length: int = 0
    # The row's registers if they are few enough to need no loop, or else 0.
    row_vectors: int = 0


def worth_saving(nest: Nest, accumulator: Accumulator) -> list[Value]:
    """A costly term that the stores need again, such as softmax's exponential, if there is one."""
    anchors = nest.find("reduce")
    needed = set(walk([x for store in nest.stores_per_term for x in store.values], anchors))
    return [x for x in accumulator.terms if x in needed and len(walk([x], anchors)) > _CHEAP][:1]


def terms_of(body: CpuBody, split: Value | None) -> tuple[Value, Value]:
    """The range of terms that a split covers."""
    return block_range(const(0, INT64) if split is None else split, body["chunk"], body["terms"])


def store_results(cursor: Cursor, anchors: dict[Value, Value], split: Value | None) -> None:
    """Store the results at a cursor. Each split's results follow those of the one before."""
    body = cursor.body
    skip = None if split is None else split * body["results"]

    def write_result(access: Access, values: Parts) -> None:
        cursor.write(access, values, skip)

    body.store(body.nest.stores_per_result, cursor, write_result, anchors)


class Passes:
    """Every pass over the terms of the results at a cursor, then the stores."""

    def __init__(self, schedule: Terms, results: Cursor, split: Value | None = None) -> None:
        self.schedule, self.results, self.split = schedule, results, split
        self.body, self.out, self.nest = results.body, results.body.out, results.body.nest
        self.along_rows = self.nest.reduced[-1] and not schedule.row_length
        self.anchors: dict[Value, Value] = {}
        # Terms that wait on the stack for the stores, from the place `saved_at` on.
        self.saved: dict[Value, Pointer] = {}
        self.saved_at = const(0, INT64)

    def emit(self) -> None:
        accumulators = passes(self.nest, self.schedule.long)
        for accumulator in accumulators:
            is_revisited = self.schedule.revisits_row and accumulator is accumulators[-1]
            may_save = is_revisited or (self.schedule.revisits_row and not self.saved)
            for term in worth_saving(self.nest, accumulator) if may_save else ():
                elements = ROW_BYTES // term.dtype.itemsize + self.schedule.width
                self.saved[term] = self.out.stack(term.dtype, elements)
            values = self._across_lanes(
                accumulator, self.accumulate(accumulator, looks_ahead=is_revisited)
            )
            self.anchors |= accumulator.results(
                self.out, values, self.second_pass, self.results.mask
            )
        store_results(self.results, self.anchors, self.split)
        if self.nest.stores_per_term:
            self.store_terms()

    def second_pass(self, accumulator: Accumulator) -> Parts:
        """Pass over the terms again. As that is rare, it takes the least code: one register."""
        again = Passes(self.schedule._replace(has_whole_vectors=False), self.results, self.split)
        again.anchors = self.anchors
        return self._across_lanes(accumulator, again.accumulate(accumulator))

    def accumulate(self, accumulator: Accumulator, looks_ahead: bool = False) -> Parts:
        """Each lane's share of the reductions."""
        out = self.out

        def add(cursor: Cursor, *state: Value) -> State:
            load = cursor.read_ahead(self.body["terms"]) if looks_ahead else None
            earlier = [x for x in self.saved if x not in accumulator.terms]
            known = self.anchors | self._read_saved(earlier, cursor)
            values = out.compute(self.body.instantiate(accumulator.terms, cursor, known, load))
            for term, value in zip(accumulator.terms, values, strict=True):
                if term in self.saved:
                    write(out, self.saved[term], self._saved_place(cursor), [value], cursor.lanes)
            if self.along_rows:
                pieces = [
                    out.pieces(x, cursor.lanes) for x in accumulator.masked(values, cursor.mask)
                ]
                values = pairwise(list(zip(*pieces, strict=True)), accumulator.merge)
            return accumulator.add(state, values)

        return accumulator.finish(self._over_terms(add, accumulator))

    def store_terms(self) -> None:
        def store(cursor: Cursor) -> None:
            saved = self._read_saved(self.saved, cursor)
            cursor = cursor._replace(streaming=self.schedule.streaming)
            cursor.store(self.nest.stores_per_term, self.anchors | saved)

        self._over_terms(store)

    def _read_saved(self, terms: Iterable[Value], cursor: Cursor) -> dict[Value, Value]:
        return {
            x: read(self.out, self.saved[x], self._saved_place(cursor), cursor.lanes)[0]
            for x in terms
        }

    def _saved_place(self, cursor: Cursor) -> Value:
        return self.saved_at + cursor.at[self.nest.rank - 1]

    def _across_lanes(self, accumulator: Accumulator, values: Parts) -> Parts:
        if not self.along_rows:
            return values
        out, width = self.out, self.schedule.width
        if not self.schedule.row_vectors:
            return out.merged_lanes(values, width, accumulator.merge)
        for bit in range(width.bit_length() - 1):  # Neighbours go first, as in a `RowBatch`.
            partners = [lane ^ 1 << bit for lane in range(width)]
            values = accumulator.merge(values, [out.pick(x, width, partners) for x in values])
        return [out.pick(x, width, [0]) for x in values]

    def _over_terms(
        self, visit: Callable[..., State | None], accumulator: Accumulator | None = None
    ) -> State:
        """Write `state = visit(cursor, *state)` over the terms, in runs that add up plainly."""
        body, out, results, width = self.body, self.out, self.results, self.schedule.width
        reduced = self.nest.loops(reduced=True)
        inner = reduced[-1]
        lanes = interleaved(body, width) if self.schedule.has_whole_vectors else Lanes(width)
        state_lanes = lanes.single if self.along_rows else results.lanes
        longest = RUN * (lanes.total if self.along_rows else 1)
        first, end = terms_of(body, self.split)

        def run(at: Coordinates, start: Value, stop: Value, state: State) -> State:
            def step(index: Value, lanes: Lanes, mask: Value | None, *state: Value) -> State | None:
                point = {**results.at, **at, inner: index}
                return visit(results._replace(at=point, lanes=lanes, mask=mask), *state)

            def row(index: Value, *state: Value) -> State | None:
                return step(index, results.lanes, results.mask, *state)

            if self.schedule.row_vectors:
                whole, last = Lanes(width, self.schedule.row_vectors - 1), Lanes(width)
                if whole.copies:
                    state = step(start, whole, None, *state) or ()
                mask = out.first_lanes(stop - whole.total, last)
                return step(const(whole.total, INT64), last, mask, *state) or ()
            if self.along_rows:
                return out.sweep(start, stop, lanes, step, state)
            if not self.schedule.row_length:
                return out.loop(start, stop, 1, row, state, state_lanes)
            for index in range(self.schedule.row_length):
                state = row(const(index, INT64), *state) or ()
            return state

        def compensated_run(position: Value, *state: Value) -> State:
            at = body.coordinates(position, reduced)
            length = minimum(minimum(body.extent(inner) - at[inner], end - position), longest)
            after = run(at, at[inner], at[inner] + length, state)
            return [position + length, *(accumulator.compensate(after) if accumulator else ())]

        initial = accumulator.start if accumulator else []
        if not self.schedule.long:
            return run({}, const(0, INT64), body["terms"], initial)
        return out.repeat(first, lambda at, *_: at < end, compensated_run, initial, state_lanes)
