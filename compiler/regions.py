"""The regions of a program's named sizes within which tracing goes the same way.

What a trace finds holds for the sizes that pass its guards. Exploring traces again at points just
outside each region that it has, until none of those is left uncovered.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from compiler.errors import ProgramError
from compiler.frontend.builder import MOST_ELEMENTS
from compiler.ir.sizes import LEAST_SYMBOL, SizeGuard, SizeTrace
from compiler.request import Request

MOST_NAMES = 5
MOST_REGIONS = 1000
# The first sizes tried are primes, unlike the sizes that programs fix.
_FIRST_VALUES = (37, 41, 43, 47, 53)
# This many sizes next to a point are tried, which finds a guard on a small remainder.
_NEIGHBOURS = 17
_DRAWN_POINTS = 1000

Point = tuple[int, ...]
Found = TypeVar("Found")


class Region(NamedTuple):
    """Sizes for which planning goes the same way, whether to a plan or to an error."""

    names: Sequence[str]
    point: Point
    trace: SizeTrace
    guards: Sequence[SizeGuard]

    def contains(self, point: Point) -> bool:
        pairs = zip(self.point, point, strict=True)
        if any(a != b and min(a, b) < LEAST_SYMBOL for a, b in pairs):
            return False
        value_of = self._at(point)
        return all(guard.holds(value_of(guard.size)) for guard in self.guards)

    def _at(self, point: Point) -> Callable[[int], int]:
        return self.trace.evaluator(dict(zip(self.names, point, strict=True)))

    @property
    def is_pinned(self) -> bool:
        """Whether planning used a size's exact value, so that each value has its own region."""
        pins = self._replace(guards=[guard for guard in self.guards if guard.pins])
        return any(
            not any(pins.contains(_moved(self.point, axis, size + step)) for step in (1, -1))
            for axis, size in enumerate(self.point)
            if size > _NEIGHBOURS
        )

    def surroundings(self) -> Iterator[Point]:
        """Points that may lie just outside, going out from this one and from its lowest corner."""
        axes = [axis for axis, size in enumerate(self.point) if size >= LEAST_SYMBOL]
        corner = self.point
        for axis in axes:
            corner = self._edge(corner, axis, LEAST_SYMBOL - 1)[0]
        for start, axis in itertools.product(dict.fromkeys([self.point, corner]), axes):
            yield from (self._edge(start, axis, end)[1] for end in (1, 2 * MOST_ELEMENTS))
            near = range(start[axis] + 1, start[axis] + _NEIGHBOURS)
            sizes = [*near, *self._roots(start, axis), *self._multiples(start, axis)]
            yield from (_moved(start, axis, size) for size in sizes if 0 <= size <= MOST_ELEMENTS)

    def _edge(self, start: Point, axis: int, outside: int) -> tuple[Point, Point]:
        """Bisects along an axis towards `outside`. Gives the last point inside and the next."""
        inside = start[axis]
        while abs(outside - inside) > 1:
            middle = (inside + outside) // 2
            is_inside = self.contains(_moved(start, axis, middle))
            inside, outside = (middle, outside) if is_inside else (inside, middle)
        return _moved(start, axis, inside), _moved(start, axis, outside)

    def _roots(self, start: Point, axis: int) -> Iterator[int]:
        """Where a size that must not be 0 would be, if it is linear along this axis."""
        here, there = self._at(start), self._at(_moved(start, axis, start[axis] + 1))
        for size in (guard.size for guard in self.guards if guard.relation == "!="):
            try:
                yield start[axis] - here(size) // (there(size) - here(size))
            except ArithmeticError:
                continue

    def _multiples(self, start: Point, axis: int) -> Iterator[int]:
        """Where a division in a guard would be exact: the first few places, and a typical one."""
        here, there = self._at(start), self._at(_moved(start, axis, start[axis] + 1))
        guarded = {number for x in self.guards for number in itertools.chain(*x.size.terms)}
        for atom in (self.trace.atoms[number] for number in sorted(guarded)):
            if atom.function in ("floordiv", "mod"):
                value, divisor = map(here, atom.operands)
                slope = there(atom.operands[0]) - value
                common = math.gcd(slope, divisor)
                if slope and value % common == 0:
                    period = abs(divisor) // common
                    steps = value // common * pow(slope // common, -1, period)
                    first = (start[axis] - steps) % period
                    yield from (first + n * period for n in (0, 1, 2, _FIRST_VALUES[axis]))


def explore(
    request: Request,
    attempt: Callable[[Request, SizeTrace], Found],
    points: Iterable[Point],
    around: Callable[[Region], Iterable[Point]] = Region.surroundings,
    least: int = 0,
) -> Iterator[tuple[Region, Found | ProgramError]]:
    """Each new region, with what `attempt` gives or raises there, for sizes from `least` up.

    The points `around` a region are visited, from the last, before the rest of `points`.
    """
    names, pending, regions = size_names(request), list(points)[::-1], list[Region]()
    while pending:
        point = pending.pop()
        if min(point, default=least) < least or any(x.contains(point) for x in regions):
            continue
        trace = SizeTrace()
        found: Found | ProgramError
        try:
            found = attempt(with_sizes(request, dict(zip(names, point, strict=True))), trace)
            guards = trace.guards
        except ProgramError as error:
            found = error
            # Printing a size in the message pins it, but the error holds for other sizes too.
            guards = list(itertools.takewhile(lambda guard: not guard.pins, trace.guards))
        regions.append(Region(names, point, trace, guards))
        yield regions[-1], found
        pending += around(regions[-1])


def size_names(request: Request) -> list[str]:
    """The names of the request's sizes, in order of first appearance."""
    return list(dict.fromkeys(name for x in request.operands for name in x.size_names if name))


def with_sizes(request: Request, values: Mapping[str, int]) -> Request:
    def sized(shape: Sequence[int], names: Sequence[str | None]) -> tuple[int, ...]:
        return tuple(values[name] if name else n for n, name in zip(shape, names, strict=True))

    operands = [
        x._replace(shape=sized(x.shape or (), x.size_names)) if x.size_names else x
        for x in request.operands
    ]
    return request._replace(operands=tuple(operands))


def first_points(count: int) -> Iterator[Point]:
    """Typical sizes, their mixtures with 0 and 1, and then points drawn from all over."""
    yield from itertools.product(*((size, 1, 0) for size in _FIRST_VALUES[:count]))
    generator, bits = random.Random(0), MOST_ELEMENTS.bit_length()
    for _ in range(_DRAWN_POINTS * bool(count)):
        yield tuple(int(2 ** (bits * generator.random() ** 2)) for _ in range(count))


def _moved(point: Point, axis: int, size: int) -> Point:
    return (*point[:axis], size, *point[axis + 1 :])
