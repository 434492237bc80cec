"""Unrolls a loop whose variables exchange their tensors, so that no trip has to copy one.

After a whole period of trips, each tensor is back in the variable that it started in:

    for i < n:                      for i < n // 2:
      b = update(b, f(a))     ->      b = update(b, f(a))
      a, b = b, a                     a = update(a, f(b))
                                    for i < n % 2: as before
"""

from collections.abc import Callable, Container, Sequence

from compiler.dtypes import BOOLEAN
from compiler.ir.hlo.flow import TensorBranch, TensorLoop, placeholder
from compiler.ir.hlo.tensor import count
from compiler.ir.machine import maximum, select
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, const
from compiler.passes.overwrites import buffer_owner

_LONGEST_PERIOD = 3
# The body is written out for each trip of the period.
_MOST_VALUES = 400

Close = Callable[[TensorLoop], Sequence[Value]]


def without_rotation(
    loop: TensorLoop, outside: Container[Value], close: Close
) -> Sequence[Value] | None:
    """The loop's results, if it rotates tensors. `close` gives those of each loop that is made."""
    places = {x: at for at, x in enumerate(loop.state) if x.size != 1}
    sources = {at: places.get(buffer_owner(loop.following[at])) for at in places.values()}
    period, reached = 1, sources
    while any(source not in (None, at) for at, source in reached.items()):
        if (period := period + 1) > _LONGEST_PERIOD:
            return None
        reached = {at: None if x is None else sources[x] for at, x in reached.items()}
    is_short = loop.most is not None and surely_at_most(loop.most, 2 * period)
    if period == 1 or is_short or len(walk(loop.following, outside)) > _MOST_VALUES:
        return None

    def trip(number: Value, state: Sequence[Value]) -> tuple[Value, ...]:
        given = dict(zip(loop.state, state, strict=True)) | {loop.trip: number}
        return tuple(substitute(loop.following, given, outside))

    if loop.count is not None:
        return _counted(loop, period, trip, close)
    swapped = {at: x for at, x in sources.items() if x is not None and x != at}
    if period > 2 or any(swapped.get(x) != at for at, x in swapped.items()):
        return None
    return _until_done(loop, swapped, trip, close, outside)


Trip = Callable[[Value, Sequence[Value]], tuple[Value, ...]]


def _counted(loop: TensorLoop, period: int, trip: Trip, close: Close) -> Sequence[Value]:
    following = loop.state
    for step in range(period):
        following = trip(loop.trip * period + step, following)
    rounds: int | Value
    left: int | Value
    if isinstance(loop.count, Value):
        rounds = maximum(loop.count, 0) / period
        done, left = rounds * period, loop.count - rounds * period
    else:
        rounds, left = divmod(loop.count or 0, period)
        done = count(rounds * period)
    most = loop.most and loop.most // period
    state = tuple(close(loop._replace(count=rounds, most=most, following=following)))
    if not isinstance(left, Value):
        for step in range(left):
            state = trip(done + step, state)
        return state
    rest = trip(loop.trip + done, loop.state)
    return close(loop._replace(count=left, most=period - 1, initial=state, following=rest))


def _until_done(
    loop: TensorLoop, swapped: dict[int, int], trip: Trip, close: Close, outside: Container[Value]
) -> Sequence[Value]:
    """A `while` that makes two trips at a time. If it ends after one, its results are swapped."""

    def exchanged(state: Sequence[Value]) -> list[Value]:
        return [state[swapped.get(at, at)] for at in range(len(state))]

    first = trip(loop.trip * 2, loop.state)
    no, yes = const(False, BOOLEAN), const(True, BOOLEAN)
    second = TensorBranch(first[0], (*trip(loop.trip * 2 + 1, first), no), (*exchanged(first), yes))
    following = second.closed({*first, *(x for x in walk(loop.following) if x in outside)})
    state, initial = (*loop.state, placeholder(no)), (*loop.initial, no)
    *last, is_odd = close(loop._replace(state=state, initial=initial, following=following))
    return [
        x if x is y else select(is_odd, y, x) for x, y in zip(last, exchanged(last), strict=True)
    ]
