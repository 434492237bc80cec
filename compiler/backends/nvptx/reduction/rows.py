"""Reductions that go over a row more than once, such as softmax and the norms.

A team reads its row once, and keeps in registers whatever a later pass needs of an earlier one. So
softmax takes one `exp` for each element. Longer rows are read again in each pass.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends.nvptx.reduction.division import quotient
from compiler.backends.nvptx.reduction.team import Team, vectors_along
from compiler.backends.nvptx.threads import (
    WARP,
    PtxBody,
    Vectors,
    extent_scalars,
    index_type,
    size_scalars,
    split_vectors,
    write_vectors,
)
from compiler.codegen.accumulators import Accumulator, by_pass, pairwise, passes
from compiler.codegen.body import Coordinates
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts
from compiler.dtypes import FLOAT32
from compiler.ir.control import eager_operands
from compiler.ir.loops import Fusion, Nest
from compiler.ir.machine import select
from compiler.ir.rewrite import walk
from compiler.ir.sizes import ceil_div, surely_at_most
from compiler.ir.value import Value
from compiler.passes.scalar.cost import work_per_element
from compiler.plan import ALIGNMENT

LONGEST_ROW = 16384

_SMALLEST_TEAM, _LARGEST_TEAM = 4, 1024
_SMALLEST_BLOCK = 128
_LONGEST_VECTOR = 8
# The words of operands and results that a thread has room for, and the registers that it may use.
_WORDS_IN_REGISTERS, _REGISTERS = 160, 128
_REGISTER_FILE = 65536
# A longer body is limited by arithmetic, and would take long to assemble for every element.
_MOST_WORK = 150


def schedule(fusion: Fusion) -> LaunchConfig | None:
    nest, terms = fusion.nest, fusion.extent(reduced=True)
    is_revisited = nest.stores_per_term or len(by_pass(nest)) > 1
    if not (is_revisited and nest.reduced[-1] and fusion.splits == 1):
        return None
    if work_per_element(nest) > _MOST_WORK or not surely_at_most(terms, LONGEST_ROW):
        return None
    per_term = [x for x in nest.find("load") if _is_term(x, nest)]
    per_term += [x for store in nest.stores_per_term for x in store.values]
    words = sum(ceil_div(x.dtype.itemsize, 4) for x in per_term)
    widest = max([ALIGNMENT // _LONGEST_VECTOR, *(x.dtype.itemsize for x in per_term)])
    length, is_ragged = vectors_along(fusion, ALIGNMENT // widest)
    for team, count in _shapes(length):
        is_roomy = count * length * words <= _WORDS_IN_REGISTERS * _registers(team) // _REGISTERS
        if is_roomy and surely_at_most(terms, team * count * length):
            chosen = RowsInRegisters(length, team, count, is_ragged)
            break
    else:
        return None
    results, dtype = fusion.extent(reduced=False), index_type(fusion.size, fusion.reach)
    scalars = size_scalars(dtype, {"results": results, "terms": terms, "chunk": terms})
    return LaunchConfig(
        chosen,
        scalars | extent_scalars(fusion, dtype),
        (ceil_div(results, chosen.block // team), 1, 1),
        chosen.block,
        resident_blocks=_REGISTER_FILE // (_registers(team) * chosen.block),
    )


def _registers(team: int) -> int:
    return min(_REGISTERS, _REGISTER_FILE // team)


def _shapes(length: int) -> list[tuple[int, int]]:
    """Team sizes, each with the vectors that a member holds, for ever longer rows."""
    three = 3 * max(1, 4 // length)
    few = [(_SMALLEST_TEAM, count) for count in (1, 2)]
    teams = [
        1 << bits for bits in range(_SMALLEST_TEAM.bit_length() - 1, _LARGEST_TEAM.bit_length())
    ]
    return few + [(team, count) for team in teams for count in (three, three // 3 * 4)]


class RowsInRegisters(NamedTuple):
    length: int
    team: int
    # How many vectors each member holds.
    vectors: int
    is_ragged: bool

    @property
    def block(self) -> int:
        """A team of several warps has a block to itself."""
        return self.team if self.team > WARP else _SMALLEST_BLOCK

    def emit(self, body: PtxBody) -> None:
        _RowTeam(body, self).emit()


class _Share:
    """Some of a member's elements, with the values that have been kept for each."""

    def __init__(self, vectors: Vectors, is_inside: Sequence[Value]) -> None:
        self.body, self.vectors, self.is_inside = vectors.body, vectors, is_inside
        self.known: dict[Value, Value] = {}

    def computed(self, values: Sequence[Value], later: Sequence[Value] = ()) -> Parts:
        """The values at each element. Those of their steps that `later` needs are kept."""
        done = {x for x in walk(values, self.known, eager_operands) if x.op not in ("cond", "loop")}
        undone = walk(later, done | self.known.keys())
        needed = dict.fromkeys([*later, *(arg for x in undone for arg in x.args)])
        kept = [x for x in needed if x in done]
        placed = self.body.instantiate([*values, *kept], self.vectors, self.known)
        found = self.body.out.compute(placed)
        self.known |= zip(kept, found[len(values) :], strict=True)
        return found[: len(values)]

    def merged(self, accumulator: Accumulator, later: Sequence[Value]) -> list[Parts]:
        """The terms of each vector, merged."""
        out, length = self.body.out, self.vectors.length
        vectors = self._split(self.computed(accumulator.terms, later))
        merged = (pairwise(split_vectors(out, x, length, 1), accumulator.merge) for x in vectors)
        return list(map(accumulator.masked, merged, self.is_inside))

    def store(self, values: Parts, is_wanted: Value) -> None:
        body, vectors = self.body, self.vectors

        def one(at: Coordinates, parts: Parts) -> None:
            remaining = iter(parts)
            for access, own in body.nest.stores_per_term:
                offsets = [body.offset(access, at, vectors.dtype)]
                write_vectors(body, access, offsets, vectors.length, [next(remaining) for _ in own])

        for at, is_inside, parts in zip(
            vectors.points, self.is_inside, self._split(values), strict=True
        ):
            body.out.when(is_wanted & is_inside, functools.partial(one, at, parts))

    def _split(self, values: Parts) -> list[Parts]:
        return split_vectors(self.body.out, values, len(self.is_inside), self.vectors.length)


class _RowTeam(Team):
    def __init__(self, body: PtxBody, schedule: RowsInRegisters) -> None:
        length, team, count, is_ragged = schedule
        super().__init__(body, length, team, 1, is_ragged, schedule.block)
        positions = [self.first + at * self.stride for at in range(count)]
        is_inside = [position < self.stop for position in positions]
        # A member that is past the row's end reads the row's first vector, and discards it.
        start = self.first - self.member * length
        places = [select(*pair, start) for pair in zip(is_inside, positions, strict=True)]
        self.shares = [_Share(self._vectors(places, length), is_inside)]
        if self.edge is not None:
            self.shares.append(_Share(self._vectors([self.edge[0]], 1), [self.edge[1]]))

    def emit(self) -> None:
        body, anchors = self.body, dict[Value, Value]()

        def from_memory(accumulator: Accumulator) -> Parts:
            return self._combine(accumulator, self._accumulate(accumulator, anchors))

        stored = [value for store in body.nest.stores_per_term for value in store.values]
        accumulators = passes(body.nest, long=True)
        for number, accumulator in enumerate(accumulators, 1):
            later = [*(term for other in accumulators[number:] for term in other.terms), *stored]
            each = [x for share in self.shares for x in share.merged(accumulator, later)]
            own = accumulator.merge(accumulator.identity, pairwise(each, accumulator.merge))
            anchors |= accumulator.results(
                body.out, self._combine(accumulator, own), from_memory, None
            )
            for share in self.shares:
                share.known |= anchors
        self._store_results(anchors)
        if stored:
            self._store_shares(stored, anchors)

    def _store_shares(self, stored: Sequence[Value], anchors: dict[Value, Value]) -> None:
        """Store each element's results. A member with a doubtful quotient redoes its divisions."""
        out, (values, doubts) = self.body.out, self._with_reciprocals(stored)
        found = [share.computed([*values, *doubts]) for share in self.shares]

        def store() -> None:
            for share, own in zip(self.shares, found, strict=True):
                share.store(own[: len(values)], self.has_result)

        if not doubts:
            return store()
        each = [out.any(doubt) for own in found for doubt in own[len(values) :]]
        is_doubtful = functools.reduce(operator.or_, each)
        out.when(is_doubtful, lambda: self._store_terms(anchors), store, likely=False)

    def _with_reciprocals(self, values: Sequence[Value]) -> tuple[Sequence[Value], list[Value]]:
        """The values with no division by a number of the whole row, and when each may be wrong."""
        nest, known, varying = self.body.nest, self.shares[0].known, set[Value]()
        for x in walk(values):
            if _is_term(x, nest) or (x.op != "reduce" and not varying.isdisjoint(x.args)):
                varying.add(x)
        usual, new, doubts = set(walk(values, known, eager_operands)), dict[Value, Value](), []
        for x in walk(values, known):
            if x.op == "check":
                return values, []  # A doubtful quotient must not be reported as a wrong index.
            new[x] = x.with_args(args := tuple([new.get(arg, arg) for arg in x.args]))
            is_division = x.op == "div" and x.dtype is FLOAT32 and x in usual
            if is_division and x in varying and x.args[1] not in varying:
                new[x], is_doubtful = quotient(*args)
                doubts.append(is_doubtful)
        return [new.get(x, x) for x in values], doubts


def _is_term(x: Value, nest: Nest) -> bool:
    """Whether it is a load or a coordinate that varies along the row."""
    if x.op == "load":
        return any(map(operator.and_, x.attr.of.varies, nest.reduced))
    return x.op == "coordinate" and nest.reduced[x.attr]
