"""A team of threads that shares the terms of a reduction's result.

Neighbouring threads always read neighbouring memory: along rows a team is adjacent threads, and
down columns it is one from each group of them. Teams combine by shuffles within a warp, then
through shared memory, with no atomics.

A row of an odd length starts anywhere in a vector. The team takes the aligned vectors in it, and
then the few terms at its two ends, one to a thread.
"""

import itertools

from compiler.backends.nvptx.threads import (
    BLOCK,
    WARP,
    PtxBody,
    Vectors,
    split_vectors,
    write_vectors,
)
from compiler.codegen.accumulators import Accumulator, pairwise, passes
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.reductions import Plain
from compiler.dtypes import UINT64, DType
from compiler.ir.loops import Access, Fusion
from compiler.ir.machine import maximum, minimum, select
from compiler.ir.sizes import surely_at_most, surely_multiple
from compiler.ir.value import Value

# Values that each thread passes through shared memory at once: 8 KiB for a block.
_SHARED_SLOTS = 4


def vectors_along(fusion: Fusion, length: int) -> tuple[int, bool]:
    """The length of a thread's vectors, `length` or 1, and whether the rows are ragged.

    A ragged row may start and end within a vector.
    """
    nest = fusion.nest
    if surely_multiple(fusion.extents[-1], length):
        return length, False
    is_ragged = (
        nest.loops(reduced=True) == [nest.rank - 1]
        and any(access.is_flat for access in nest.accesses)
        and not surely_at_most(fusion.extent(reduced=True), WARP * length)
    )
    return (length if is_ragged else 1), is_ragged


class Team:
    """One thread's view of the team that it is in."""

    def __init__(
        self,
        body: PtxBody,
        length: int,
        size: int,
        in_flight: int,
        is_ragged: bool,
        block: int = BLOCK,
    ) -> None:
        self.block = block
        out, self.dtype = body.out, body["results"].dtype
        self.body, self.length, self.size, self.in_flight = body, length, size, in_flight
        self.along_rows = body.nest.reduced[-1]
        self.thread = out.special("tid.x", self.dtype)
        teams = self.block // size
        if self.along_rows:
            team, self.member = self.thread / size, self.thread % size
        else:
            team, self.member = self.thread % teams, self.thread / teams
        self.term_lanes, self.result_lanes = (length, 1) if self.along_rows else (1, length)
        result = (out.special("ctaid.x", self.dtype) * teams + team) * self.result_lanes
        # Threads past the last result repeat it, so that all of them reach every barrier.
        self.has_result = result < body["results"]
        self.result = select(self.has_result, result, 0)
        self.at = body.coordinates(self.result, body.nest.loops(reduced=False))
        self.split = out.special("ctaid.y", self.dtype)
        start = self.split * body["chunk"]
        self.stop = minimum(start + body["chunk"], body["terms"])
        self.edge: tuple[Value, Value] | None = None
        if is_ragged:
            start, self.stop, self.edge = self._aligned(start, self.stop)
        self.first = start + self.member * self.term_lanes
        self.stride = size * self.term_lanes

    def _aligned(self, start: Value, stop: Value) -> tuple[Value, Value, tuple[Value, Value]]:
        """The range of whole vectors; and this thread's term outside it, and whether it has one."""
        row, length, member = self.result * self.body["terms"], self.length, self.member
        first = start + -(row + start) % length
        # The numbers are unsigned, and a short row may end before its first whole vector.
        last = first + (maximum(first, stop) - first) / length * length
        position = select(member < length, start + member, last + (member - length))
        has_term = (position < stop) & ((member >= length) | (position < first))
        return first, last, (select(has_term, position, 0), has_term)

    def emit(self) -> None:
        body, out = self.body, self.body.out
        anchors: dict[Value, Value] = {}

        def run(accumulator: Accumulator) -> Parts:
            return self._combine(accumulator, self._accumulate(accumulator, anchors))

        # Where warps share results, each holds all of the block's, so their votes agree.
        for accumulator in passes(body.nest, long=True):
            anchors |= accumulator.results(out, run(accumulator), run, None)
        self._store_results(anchors)
        if body.nest.stores_per_term:
            self._store_terms(anchors)

    def _store_terms(self, anchors: dict[Value, Value]) -> None:
        body, out = self.body, self.body.out

        def store_term(position: Value, length: int = self.length) -> None:
            vectors = self._vectors([position], length)
            body.store(body.nest.stores_per_term, vectors, vectors.write, anchors)

        stop = select(self.has_result, self.stop, 0)
        out.loop(self.first, stop, self.stride, store_term, compact=True)
        if (edge := self.edge) is not None:
            out.when(self.has_result & edge[1], lambda: store_term(edge[0], 1))

    def _store_results(self, anchors: dict[Value, Value]) -> None:
        body, per_result = self.body, self.body.nest.stores_per_result

        def write_result(access: Access, values: Parts) -> None:
            offset = self.split * body["results"] + self.result
            write_vectors(body, access, [offset], self.result_lanes, values)

        def store_results() -> None:
            results = Vectors(body, [self.at], self.result_lanes, self.dtype)
            body.store(per_result, results, write_result, anchors)

        if per_result:
            body.out.when(self.has_result & (self.member < 1), store_results)

    def _vectors(self, positions: list[Value], length: int) -> Vectors:
        reduced = self.body.nest.loops(reduced=True)
        points = [self.at | self.body.coordinates(position, reduced) for position in positions]
        return Vectors(self.body, points, length, self.dtype, self.edge is not None)

    def _accumulate(self, accumulator: Accumulator, anchors: dict[Value, Value]) -> Parts:
        out, lanes = self.body.out, Lanes(1, self.result_lanes)
        in_flight = self.in_flight
        spread = {key: out.join([x] * in_flight, lanes) for key, x in anchors.items()}

        def step(position: Value, *state: Value) -> State:
            later = [position + load * self.stride for load in range(1, in_flight)]
            wanted = [None, *(at < self.stop for at in later)]
            vectors = self._vectors(
                [position, *(select(at < self.stop, at, position) for at in later)], self.length
            )
            known = anchors if self.along_rows else spread
            terms = out.compute(self.body.instantiate(accumulator.terms, vectors, known))
            loads = split_vectors(out, terms, in_flight, self.length)
            if self.along_rows:
                loads = [
                    pairwise(split_vectors(out, x, self.length, 1), accumulator.merge)
                    for x in loads
                ]
            loads = [accumulator.masked(*pair) for pair in zip(loads, wanted, strict=True)]
            return accumulator.compensate(
                accumulator.add(state, pairwise(loads, accumulator.merge))
            )

        stride, start = in_flight * self.stride, accumulator.start
        state = out.loop(self.first, self.stop, stride, step, start, lanes, compact=True)
        if self.edge is not None:
            position, has_term = self.edge
            terms = self.body.instantiate(accumulator.terms, self._vectors([position], 1), anchors)
            state = accumulator.add(state, accumulator.masked(out.compute(terms), has_term))
        return accumulator.finish(state)

    def _combine(self, accumulator: Accumulator, values: Parts) -> Parts:
        """Leave the result of the whole team with each of its members."""
        out = self.body.out
        nearest = 1 if self.along_rows else self.block // self.size
        partner = nearest
        while partner < min(WARP, nearest * self.size):
            values = accumulator.merge(
                values, [out.shuffle_xor(value, partner) for value in values]
            )
            partner *= 2
        if self.size == 1 or nearest * self.size <= WARP:
            return values
        return [
            part
            for reduction, parts in accumulator.grouped(values).items()
            for part in self._across_warps(reduction, parts)
        ]

    def _across_warps(self, reduction: Plain, parts: Parts) -> Parts:
        """Merge the warps' results a few lanes at a time, in shared memory that is then reused."""
        lanes = split_vectors(self.body.out, parts, self.result_lanes, 1)
        together = _SHARED_SLOTS // len(parts)
        merged = [
            lane
            for first in range(0, len(lanes), together)
            for lane in self._merge_lanes(reduction, lanes[first : first + together])
        ]
        return [self.body.out.join(part) for part in zip(*merged, strict=True)]

    def _merge_lanes(self, reduction: Plain, lanes: list[Parts]) -> list[Parts]:
        out, starts = self.body.out, itertools.count(step=self.block * UINT64.itemsize)
        places = [[(x.dtype, next(starts) // x.dtype.itemsize) for x in lane] for lane in lanes]
        area = out.shared("partials", UINT64, self.block * sum(map(len, lanes)))
        for lane, slots in zip(lanes, places, strict=True):
            for value, (dtype, start) in zip(lane, slots, strict=True):
                write(out, area._replace(dtype=dtype), self.thread + start, [value])

        def of_warp(slots: list[tuple[DType, int]], first: int) -> Parts:
            return [
                read(out, area._replace(dtype=dtype), self.thread % WARP + (start + first))[0]
                for dtype, start in slots
            ]

        out.barrier()
        merged = []
        for slots in places:
            by_warp = [of_warp(slots, first) for first in range(0, self.block, WARP)]
            merged.append(pairwise(by_warp, reduction.merge))
            out.pin(merged[-1])  # Unpinned, all the partials would stay in registers.
        out.barrier()
        return merged
