"""Finding the loops in a trace. Python runs every trip of one, and `for` compiles just one."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence

from kernelmill.jit.lines import Block, Line, Literal, Loop, Slot, names_read
from kernelmill.jit.tables import Tables

# Shorter runs stay unrolled, where their trips can fuse.
_LEAST_TRIPS, _LEAST_LINES = 4, 24
# How many trips back a loop may read, as a wave equation reads two.
_FURTHEST = 3
# How many of a line's next occurrences are tried as the start of the next trip.
_MOST_PERIODS = 256


class _Irregular(Exception):
    """The trips do not pass their values on in one way."""


class Roller:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._numbers = itertools.count()

    def rolled(self, lines: Sequence[Line], read_after: frozenset[str] = frozenset()) -> Block:
        forms = {line.template: at for at, line in enumerate(lines)}
        keys = [forms[line.template] for line in lines]
        places = collections.defaultdict(list)
        for at, key in enumerate(keys):
            places[key].append(at)
        last_read = {name: at for at, line in enumerate(lines) for name in names_read([line])}
        last_read |= dict.fromkeys(read_after, len(lines))
        block: Block = []
        failures = collections.Counter[int]()
        start = 0
        while start < len(lines):
            found: Block = [lines[start]]
            end = start + 1
            # A first trip may be unlike the others. If a third is too, the run is given up.
            runs = _runs(keys, start, places[keys[start]]) if failures[keys[start]] < 3 else []
            for period, trips in runs:
                stop = start + period * trips
                body = lines[start:stop]
                later = {x for line in body for x in line.targets if last_read.get(x, 0) >= stop}
                try:
                    found, end = self._loop(body, period, later), stop
                    break
                except _Irregular:
                    continue
            failures[keys[start]] += bool(runs) and end == start + 1
            block += found
            start = end
        return block

    def _loop(self, lines: Sequence[Line], period: int, read_later: set[str]) -> Block:
        """The body keeps the last trip's names, so what follows the loop reads them unchanged."""
        trips = len(lines) // period
        homes = {
            x: (*divmod(at, period), n)
            for at, line in enumerate(lines)
            for n, x in enumerate(line.targets)
        }
        counter = f"step{next(self._numbers)}"
        # For a result of the body and a number of trips back, its variable and its first value.
        carried: dict[tuple[int, int, int], Slot] = {}
        names: dict[tuple[int, int, int], str] = {}
        counted: dict[tuple[str, ...], Line] = {}

        def name_of(offset: int, part: int, back: int) -> str:
            earlier = lines[(trips - back) * period + offset].targets[part]
            # A loop inside this one may carry the same result, in a variable of its own.
            name = earlier if back > 1 else f"{earlier}_{counter}"
            return names.setdefault((offset, part, back), name)

        def in_body(column: list[Slot]) -> Slot:
            last = column[-1]
            if isinstance(last, str) and last in homes:
                trip, offset, part = homes[last]
                back = trips - 1 - trip
                for at, slot in enumerate(column):
                    if at >= back:
                        is_regular = slot == lines[(at - back) * period + offset].targets[part]
                    else:
                        is_regular = slot not in homes and _is_same(
                            carried.setdefault((offset, part, back - at), slot), slot
                        )
                    if back > _FURTHEST or not is_regular:
                        raise _Irregular
                return name_of(offset, part, back) if back else last
            if all(_is_same(slot, last) for slot in column):
                return last
            if not all(
                isinstance(x, Literal)
                and isinstance(last, Literal)
                and type(x.value) is type(last.value)
                for x in column
            ):
                raise _Irregular
            series = [x for x in column if isinstance(x, Literal)]
            key = tuple(map(_identity, series))
            if key not in counted:
                line = self._tables.by_counter(series, counter, f"{counter}_{len(counted)}")
                if line is None:
                    raise _Irregular
                counted[key] = line
            return counted[key].targets[0]

        body = [
            last._replace(
                slots=tuple(
                    in_body([x.slots[at] for x in lines[offset::period]])
                    for at in range(len(last.slots))
                )
            )
            for offset, last in enumerate(lines[-period:])
        ]
        variables = [name_of(*place) for place in carried]
        if any(homes[name][0] < trips - 1 and name not in variables for name in read_later):
            raise _Irregular
        following = [
            name_of(offset, part, back - 1) if back > 1 else body[offset].targets[part]
            for offset, part, back in carried
        ]
        passing = [_assignment(variables, following)] if carried else []
        inner = self.rolled([*counted.values(), *body, *passing], frozenset(read_later))
        entering = [_assignment(variables, [*carried.values()])] if carried else []
        return [*entering, Loop(counter, trips, inner)]


def _assignment(names: list[str], values: Sequence[Slot]) -> Line:
    return Line(
        tuple(names),
        ", ".join(f"{{{at}}}" for at in range(len(names))),
        tuple(values),
        changes=True,
    )


def _identity(x: Literal) -> str:
    return repr((x.value, x.register, x.is_planned))


def _is_same(slot: Slot, other: Slot) -> bool:
    """1, 1.0 and True are equal, and so are the two zeros, but none can stand for another."""
    return slot == other if isinstance(slot, str) else repr(slot) == repr(other)


def _runs(keys: list[int], start: int, places: list[int]) -> list[tuple[int, int]]:
    """The periods at which the lines from `start` repeat, with their trips, the best first."""
    first = bisect.bisect_right(places, start)
    longest: list[tuple[int, int]] = []
    for place in places[first : first + _MOST_PERIODS]:
        period, trips = place - start, 1
        if (
            sum(period % shorter == 0 and period < shorter * count for shorter, count in longest)
            > 2
        ):
            continue  # Some multiples of a period are tried, as when two arrays take turns.
        pattern = keys[start:place]
        while keys[start + trips * period : place + trips * period] == pattern:
            trips += 1
        if trips >= _LEAST_TRIPS and trips * period >= _LEAST_LINES:
            longest.append((period, trips))
    longest.sort(key=lambda run: -run[0] * run[1])
    return list(_or_shorter(longest[:4]))


def _or_shorter(runs: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """What follows a loop may read its last trip but one, and then that last trip stays out."""
    for period, trips in runs:
        yield from ((period, fewer) for fewer in (trips, trips - 1) if fewer >= _LEAST_TRIPS)
