"""Scans on the GPU. A team of threads goes along one range of a row, scanning by shuffles.

Down columns a team is one thread, and adjacent threads have adjacent columns. Either way the loads
coalesce. Few long rows are split into ranges, so that there are teams enough to fill the card.
"""

from typing import NamedTuple

from compiler.backends.nvptx.threads import (
    BLOCK,
    WARP,
    PtxBody,
    Vectors,
    divisor_scalars,
    extent_scalars,
    index_type,
    size_scalars,
)
from compiler.codegen.emitter import State
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts
from compiler.codegen.scans import Carry, carries, first_state, states_of
from compiler.ir.hlo.ordering import range_length
from compiler.ir.loops import Fusion
from compiler.ir.machine import minimum, ne, select
from compiler.ir.sizes import ceil_div, largest, power_of_two_for, smallest, surely_at_most
from compiler.ir.value import Value
from compiler.passes.scalar.cost import work_per_element

# About as many threads as the largest cards hold at once.
_ENOUGH_THREADS = 1 << 18
# A shorter range would not repay the second reading of its terms.
_LEAST_STEPS = 32
# A short body has this many loads in flight.
_GROUPS, _LONGEST_GROUPED = 4, 64


def splits_for(results: int, terms: int, along_rows: bool, work: int) -> int:
    team = WARP if along_rows else 1
    if terms <= 4 * _LEAST_STEPS * team:
        return 1
    return largest(1, smallest(terms // (_LEAST_STEPS * team), _ENOUGH_THREADS // (results * team)))


def schedule(fusion: Fusion) -> LaunchConfig:
    results, terms = fusion.extent(reduced=False), fusion.extent(reduced=True)
    team = power_of_two_for(terms, 2, WARP) if fusion.nest.reduced[-1] else 1
    is_grouped = work_per_element(fusion.nest) <= _LONGEST_GROUPED
    groups = _GROUPS if is_grouped and not surely_at_most(terms, team) else 1
    teams = results * fusion.splits
    dtype = index_type(2 * fusion.size, fusion.reach)
    scalars = size_scalars(
        dtype,
        {
            "teams": teams,
            "terms": terms,
            "chunk": smallest(terms, range_length(terms, fusion.splits)),
        },
    )
    scalars |= divisor_scalars(dtype, {"results": results}) | extent_scalars(fusion, dtype)
    return LaunchConfig(Scan(team, groups), scalars, (ceil_div(teams * team, BLOCK), 1, 1), BLOCK)


class Scan(NamedTuple):
    """`team` threads share a range, and each loads `groups` terms a trip."""

    team: int
    groups: int

    def emit(self, body: PtxBody) -> None:
        """Write the kernel. A warp shuffles as one, so idle threads repeat the last element."""
        out, scans, dtype = body.out, carries(body.nest), body["terms"].dtype
        thread = out.special("tid.x", dtype)
        lane = thread & self.team - 1
        number = out.special("ctaid.x", dtype) * (BLOCK // self.team) + thread / self.team
        split, result = out.divide(minimum(number, body["teams"] - 1), "results")
        first = split * body["chunk"]
        end = minimum(first + body["chunk"], body["terms"])
        row = body.coordinates(result, body.nest.loops(reduced=False))

        def point_at(position: Value) -> Vectors:
            along = body.coordinates(minimum(position, end - 1), body.nest.loops(reduced=True))
            return Vectors(body, [row | along], 1, dtype)

        def across(scan: Carry, terms: Parts) -> tuple[Parts, Parts]:
            prefix = total = terms
            for distance in [1 << step for step in range(self.team.bit_length() - 1)]:
                other = [out.shuffle_xor(x, distance) for x in total]
                prefix = [
                    select(ne(lane & distance, 0), *pair)
                    for pair in zip(scan.merge(other, prefix), prefix, strict=True)
                ]
                total = scan.merge(other, total)
            return prefix, total

        def step(done: Value, *state: Value) -> State:
            positions = [first + lane + done + self.team * group for group in range(self.groups)]
            points, following = list(map(point_at, positions)), list[Value]()
            anchors: list[dict[Value, Value]] = [{} for _ in points]
            for scan, own in zip(scans, states_of(scans, state), strict=True):
                terms = [
                    scan.masked(body.instantiate(scan.terms, point, known), position < end)
                    for position, point, known in zip(positions, points, anchors, strict=True)
                ]
                results, after = scan.advance(own, terms, across)
                for known, one in zip(anchors, results, strict=True):
                    known |= scan.named(one)
                following += after
            for position, point, known in zip(positions, points, anchors, strict=True):
                _store_if(body, (position < end) & (number < body["teams"]), point, known)
            return following

        state = first_state(body, scans, point_at(first))
        out.loop(0, body["chunk"], self.team * self.groups, step, state, compact=True)


def _store_if(body: PtxBody, wanted: Value, point: Vectors, anchors: dict[Value, Value]) -> None:
    body.out.when(wanted, lambda: body.store(body.nest.stores, point, point.write, anchors))
