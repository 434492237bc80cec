"""A `while` that only counters end becomes a `for`, whose trips can be counted before it starts.

    i = 2                           for t < ceil((n - 2) / 3):
    while i < n:             ->       x = f(x, 2 + 3 * t)
      x = f(x, i); i += 3

A counted loop tests no flag, and may run inside an elementwise kernel or be shared among threads.
If data can end the loop sooner it stays a `while`, and the count becomes its bound.
"""

import functools
import operator
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import INT64, UINT64
from compiler.ir.hlo.flow import TensorLoop, parameter, with_bodies
from compiler.ir.hlo.tensor import cast, count
from compiler.ir.linear import linear
from compiler.ir.machine import bitcast, convert, minimum, select
from compiler.ir.rewrite import dependents, substitute, walk
from compiler.ir.sizes import ceil_div, hint_of, largest, smallest
from compiler.ir.value import Value, const
from compiler.passes.scalar.evaluate import Undefined, can_evaluate, evaluated

# A formula of constants and sizes is made of tensors no larger than a shape.
_MOST_ELEMENTS = 64
# With steps up to this, a 64-bit counter that wraps around would never get back to its limit.
_LONGEST_UNCHECKED_STEP = 1 << 16
# No loop ever makes this many trips.
_ENDLESS = 1 << 62
# Exporters give a loop with no limit the largest count that a type holds.
_MOST_BOUND = 2**31 - 1
# A loop this short is written out, so that its trips fuse. JAX's random bits take 5 trips.
_MOST_UNROLLED_TRIPS = 5
_MOST_UNROLLED_OPS = 600


def _formula_steps(x: Value) -> list[Value] | None:
    """The steps that compute a value from constants and sizes, if it needs nothing else."""

    def is_allowed(y: Value) -> bool:
        is_small = all(type(size) is int for size in y.shape) and y.size <= _MOST_ELEMENTS
        return is_small and y.op != "state" and can_evaluate(y)

    steps = walk([x], children=lambda y: y.args if is_allowed(y) else ())
    return steps if all(map(is_allowed, steps)) else None


def planned_number(x: Value) -> Any:
    """A scalar's value, which may be a formula of sizes, or None if only a run can tell it."""
    if (steps := _formula_steps(x)) is None:
        return None
    try:
        return evaluated(steps, {})[x].item()
    except Undefined:
        return None


def with_formulas_inside(flow: Value) -> Value:
    """The same loop or branch, with each integer that comes from sizes computed in its bodies.

    The counts of the loops within it are then seen to be known.
    """
    first = 1 if flow.op == "if" else len(flow.attr.following)
    formulas = {
        parameter(at, x): x
        for at, x in enumerate(flow.args[first:], first)
        if x.dtype.is_integer and not x.shape and _formula_steps(x)
    }
    return with_bodies(flow, lambda body: substitute(body, formulas)) if formulas else flow


def counted(loop: TensorLoop, outside: Container[Value]) -> TensorLoop:
    """A `while` as a `for`, or else with any bound that its counters give."""
    counters = _Counters(loop, outside)
    entry = _conjuncts(loop.initial[0])
    counts: list[int | Value] = []
    is_counted = True
    for test in _conjuncts(loop.following[0]):
        if (found := counters.trips(test, entry)) is not None:
            counts.append(found)
        elif not planned_number(test):
            is_counted = False
    sizes = [x for x in counts if not isinstance(x, Value)]
    bounds = [x for x in (*sizes, loop.most) if x is not None and hint_of(x) < _MOST_BOUND]
    most = smallest(*bounds) if bounds else None
    if not (is_counted and counts):
        return loop._replace(most=most)
    entry = [x for x in entry if x not in counters.implied and not planned_number(x)]
    if any(planned_number(x) is not None for x in entry):
        return loop._replace(count=0)
    if len(sizes) == len(counts) and not entry:
        return loop._replace(count=smallest(*sizes))
    trips = functools.reduce(minimum, [x if isinstance(x, Value) else count(x) for x in counts])
    if entry:
        trips = select(functools.reduce(operator.and_, entry), trips, 0)
    return loop._replace(count=trips, most=most)


def without_counters(
    loop: TensorLoop, outside: Container[Value]
) -> tuple[TensorLoop, dict[int, Value]]:
    """A loop that `counted` made a `for`, in which no trip reads the flag or an int64 counter.

    The last value of the flag and of each counter comes with it, by position.
    """
    assert loop.count is not None
    trips = loop.count if isinstance(loop.count, Value) else count(loop.count)
    flag, steps = loop.state[0], _Counters(loop, outside).steps
    inside, last = {flag: const(True, flag.dtype)}, {0: const(False, flag.dtype)}
    for at, (state, first) in enumerate(zip(loop.state, loop.initial, strict=True)):
        if state in steps:
            last[at] = _advanced(first, cast(trips, state.dtype), steps[state])
            # A narrower counter stays, as it takes fewer lanes of a vector than the trip does.
            if state.dtype is INT64:
                inside[state] = _advanced(first, loop.trip, steps[state])
    return loop._replace(following=tuple(substitute(loop.following, inside, outside))), last


def unrolled(loop: TensorLoop, outside: Container[Value]) -> Sequence[Value] | None:
    """The last state of a loop that is short enough to be written out."""
    if type(loop.count) is not int or loop.count > _MOST_UNROLLED_TRIPS:
        return None
    if loop.count * len(_varying(loop, outside)) > _MOST_UNROLLED_OPS:
        return None
    state: Sequence[Value] = loop.initial
    for trip in range(loop.count):
        given = dict(zip(loop.state, state, strict=True)) | {loop.trip: const(trip, INT64)}
        state = substitute(loop.following, given, outside)
    return state


def _advanced(first: Value, trips: Value, step: int) -> Value:
    distance = trips if step == 1 else trips * step
    return distance if first is const(0, first.dtype) else first + distance


def _conjuncts(condition: Value) -> list[Value]:
    parts = walk([condition], children=lambda x: x.args if x.op == "and" else ())
    return [x for x in parts if x.op != "and"]


def _varying(loop: TensorLoop, outside: Container[Value]) -> set[Value]:
    return dependents([loop.trip, *loop.state], walk(loop.following, outside))


class _Progression(NamedTuple):
    """A whole number that goes from `start` in equal steps, for as long as it is before `limit`."""

    start: Value
    step: int
    limit: Value
    # Whether it goes on at the limit itself.
    is_inclusive: bool

    def length(self) -> int | Value | None:
        """How many values come before the limit, or None if the number may wrap around first."""
        dtype, stride = self.start.dtype, abs(self.step)
        start, limit = planned_number(self.start), planned_number(self.limit)
        if overshoot := stride - 1 + self.is_inclusive:
            if limit is None:
                fits = dtype is INT64 and stride <= _LONGEST_UNCHECKED_STEP
            else:
                fits = overshoot <= (dtype.max - limit if self.step > 0 else limit - dtype.min)
            if not fits:
                return None
        if start is not None and limit is not None:
            distance = limit - start if self.step > 0 else start - limit
            trips = largest(0, ceil_div(distance + self.is_inclusive, stride))
            return min(trips, _ENDLESS) if type(trips) is int else trips
        low, high = (self.start, self.limit) if self.step > 0 else (self.limit, self.start)
        gap = minimum(convert(bitcast(high - low, dtype.unsigned), UINT64), _ENDLESS)
        found = bitcast((gap + overshoot) / stride if stride > 1 else gap + overshoot, INT64)
        return select(low <= high, found, 0)


class _Counters:
    """The whole numbers of a loop's state that move by equal steps."""

    def __init__(self, loop: TensorLoop, outside: Container[Value]) -> None:
        self.loop, self.outside, self.varying = loop, outside, _varying(loop, outside)
        self.steps = {loop.trip: 1}
        # The tests before the loop that its count already allows for.
        self.implied: set[Value] = set()
        for state, following in zip(loop.state, loop.following, strict=True):
            if state.dtype.is_integer and not state.shape:
                terms, step = linear(following, self._meaning)
                if terms == {state: 1} and 0 < abs(step) <= state.dtype.max:
                    self.steps[state] = step

    def _meaning(self, value: Value) -> str | int | None:
        if value in self.varying:
            return value.op if value.op in ("add", "sub", "neg", "mul") else None
        number = planned_number(value)
        return number if type(number) is int else None

    def trips(self, test: Value, entry: Container[Value]) -> int | Value | None:
        """After how many trips a test at the end of the body first fails."""
        if test.op not in ("lt", "le") or not test.args[0].dtype.is_integer:
            return None
        loop, side = self.loop, int(test.args[0] not in self.varying)
        moving, limit = test.args[side], test.args[1 - side]
        terms = {x: n for x, n in linear(moving, self._meaning).terms.items() if x in self.varying}
        if limit in self.varying or not terms.keys() <= self.steps.keys():
            return None
        step = sum(factor * self.steps[x] for x, factor in terms.items())
        if not 0 < (-step if side else step) <= moving.dtype.max:
            return None
        if any(x.op in ("check", "result") for x in walk([test], self.outside)):
            return None  # It may fail, so it cannot be computed for a loop that makes no trips.
        # Usually the same test comes before the first trip, and the count can start from there.
        for state, first, following in zip(loop.state, loop.initial, loop.following, strict=True):
            if following is moving and state in self.steps:
                before = test.with_args((limit, first) if side else (first, limit))
                length = _Progression(first, step, limit, test.op == "le").length()
                if before in entry and length is not None:
                    self.implied.add(before)
                    return length
        firsts = dict(zip(loop.state, loop.initial, strict=True)) | {loop.trip: const(0, INT64)}
        (start,) = substitute([moving], firsts, self.outside)
        length = _Progression(start, step, limit, test.op == "le").length()
        return None if length is None else length + 1
