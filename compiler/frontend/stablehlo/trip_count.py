"""How many trips a `while` makes, from the parts of its condition that data does not decide."""

from collections.abc import Mapping
from typing import NamedTuple

from compiler.errors import ProgramError
from compiler.frontend.arrays.tracing import MustUnroll
from compiler.frontend.known import Reach, Unknown, constants, elements, whole_inputs
from compiler.ir.rewrite import walk
from compiler.ir.sizes import ceil_div, largest, smallest
from compiler.ir.value import Value

# For each piece of a loop's state: its first value, or its next one.
State = Mapping[Value, Value]

# A counter with no formula is followed for this many trips.
_MOST_FOLLOWED = 4096
# Under a higher bound than this, an input that decides the count is worth a plan for each value.
_MOST_WASTED = 4096

# For `counter <test> limit`: the sign of a step towards the end, and whether the limit is a trip.
_TESTS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}


class TripCount(NamedTuple):
    trips: int
    # Whether data may end the loop sooner.
    may_stop: bool


def trip_count(condition: Value, first: State, following: State) -> TripCount:
    parts = walk([condition], children=lambda x: x.args if x.op == "BitwiseAnd" else ())
    tests = [x for x in parts if x.op != "BitwiseAnd"]
    for reach in (constants, whole_inputs):
        counts, may_stop = [], False
        for test in tests:
            try:
                counts += _Counter(first, following, reach).trips(test)
            except (Unknown, MustUnroll):
                may_stop = True
        if counts and (reach is whole_inputs or not may_stop or smallest(*counts) <= _MOST_WASTED):
            return TripCount(smallest(*counts), may_stop)
    raise ProgramError(
        "stablehlo.while needs a count that is known when planning, but this one's condition "
        "depends on tensors' values or never fails: bound it with a counter, as fori_loop does"
    )


class _Counter(NamedTuple):
    first: State
    following: State
    reach: Reach

    def trips(self, test: Value) -> list[int]:
        """After how many trips the test first fails. There is no entry if it never does."""
        if self.first.keys().isdisjoint(walk([test])):
            return [] if self._numbers(test)[0] else [0]
        trips = self._by_formula(test)
        return [self._by_following(test) if trips is None else trips]

    def _numbers(self, *values: Value) -> list[int]:
        return [x.tolist() for x in elements(values, "a count", self.reach)]

    def _by_formula(self, test: Value) -> int | None:
        """For an integer that moves by equal steps towards a limit, which may be symbolic."""
        if test.op not in _TESTS or not test.args[0].dtype.is_integer:
            return None
        (sign, inclusive), (counter, limit) = _TESTS[test.op], test.args
        if counter not in self.first:
            sign, counter, limit = -sign, limit, counter
        moved = self.following.get(counter)
        if moved is None or moved.op not in ("AddV2", "Sub") or counter not in moved.args:
            return None
        stride = moved.args[moved.args[0] is counter]
        is_negated = moved.op == "Sub" and moved.args[0] is not counter
        if is_negated or not self.first.keys().isdisjoint(walk([limit, stride])):
            return None
        start, stop, step = self._numbers(self.first[counter], limit, stride)
        step = -step if moved.op == "Sub" else step
        if step * sign <= 0:
            return None
        trips = largest(0, ceil_div((stop - start) * sign + inclusive, step * sign))
        return trips if counter.dtype.min <= start + trips * step <= counter.dtype.max else None

    def _by_following(self, test: Value) -> int:
        def sources(value: Value) -> tuple[Value, ...]:
            return (self.following[value],) if value in self.following else value.args

        state = [x for x in walk([test], children=sources) if x in self.first]
        step = [test, *(self.following[x] for x in state)]
        values = elements([self.first[x] for x in state], "a count", self.reach)
        for trip in range(_MOST_FOLLOWED + 1):
            given = dict(zip(state, values, strict=True))
            holds, *values = elements(step, "a count", self.reach, given)
            if not holds:
                return trip
        raise Unknown("it goes on for too long to follow")
