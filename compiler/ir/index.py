"""Index expressions: which element of a tensor a kernel wants at each point of its loops.

A kernel's points are numbered by one flat index. Read as a number in mixed radix, its digits are
the loop variables: `Digits(4, 24)` is `flat % 24 // 4`. An index is an affine function of those,
and of values that are loaded. Digits are cut only where some index needs it, so loops come out
already collapsed, and no index ever needs a division.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from compiler.ir.sizes import hint_of, surely_at_most, surely_equal, surely_multiple
from compiler.ir.value import Value
from compiler.request import Shape


class MisfitError(Exception):
    """The index would need a division, as when two reshapes cut across each other."""


class Digits(NamedTuple):
    """A loop variable: `flat % high // low`."""

    low: int
    high: int

    @property
    def extent(self) -> int:
        return self.high // self.low

    def covers(self, other: Digits) -> bool:
        """Whether the other's digits are among these. All the ends must be cuts of one index."""
        return hint_of(self.low) <= hint_of(other.low) and hint_of(other.high) <= hint_of(self.high)


class Gathered(NamedTuple):
    """An element of a tensor of integers, clamped to be below `extent`."""

    value: Value
    at: Index
    extent: int


Term = tuple[Digits | Gathered, int]


class Affine(NamedTuple):
    """`offset` plus each variable times its stride."""

    offset: int = 0
    terms: tuple[Term, ...] = ()

    @classmethod
    def sum(cls, parts: Iterable[tuple[Affine, int]], offset: int = 0) -> Affine:
        """The sum of each part times its scale. Neighbouring digits join where strides allow."""
        strides: dict[Digits | Gathered, int] = {}
        for part, scale in parts:
            offset += part.offset * scale
            for variable, stride in part.terms:
                strides[variable] = strides.get(variable, 0) + stride * scale
        digits = [(x, stride) for x, stride in strides.items() if type(x) is Digits and stride]
        joined: list[tuple[Digits, int]] = []
        for variable, stride in sorted(digits, key=lambda term: hint_of(term[0].low)):
            if joined and _continues(*joined[-1], variable, stride):
                below, stride = joined.pop()
                variable = Digits(below.low, variable.high)
            joined.append((variable, stride))
        return cls(offset, (*joined, *[x for x in strides.items() if type(x[0]) is Gathered]))

    def is_within(self, size: int) -> bool:
        """Whether it is surely in range(size) at every point."""
        spans = [(variable.extent - 1) * stride for variable, stride in self.terms]
        lowest = self.offset + sum(span for span in spans if span < 0)
        highest = self.offset + sum(span for span in spans if span > 0)
        return surely_at_most(0, lowest) and surely_at_most(highest, size - 1)


def _continues(below: Digits, below_stride: int, above: Digits, stride: int) -> bool:
    return surely_equal(below.high, above.low) and surely_equal(stride, below_stride * below.extent)


class Factor(NamedTuple):
    """A position along an axis, or along several neighbouring axes taken as one."""

    size: int
    position: Affine

    @classmethod
    def of(cls, variable: Digits | Gathered) -> Factor:
        return cls(variable.extent, Affine(0, ((variable, 1),)))

    @classmethod
    def joining(cls, factors: Sequence[Factor]) -> Factor:
        if len(factors) == 1:
            return factors[0]
        size, parts = 1, []
        for factor in reversed(factors):
            parts.append((factor.position, size))
            size *= factor.size
        return cls(size, Affine.sum(parts))


class Index:
    """A row-major index into a tensor, as factors from the outermost in. Reshapes leave it alone.

    Under padding a position may lie outside its axis. The element is then never used, so any
    element of the buffer may stand for it.
    """

    __slots__ = ("_hash", "factors", "flat", "padded")

    def __init__(self, factors: Iterable[Factor], padded: bool = False) -> None:
        self.factors = tuple([factor for factor in factors if factor.size != 1])
        self.padded = padded
        self.flat = Factor.joining(self.factors).position
        self._hash = hash((self.flat, padded))

    @classmethod
    def of(cls, digits: Iterable[Digits]) -> Index:
        return cls(map(Factor.of, digits))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Equal indices give the same element at every point."""
        if not isinstance(other, Index) or self._hash != other._hash:
            return False
        return (self.flat, self.padded) == (other.flat, other.padded) and (
            not self.padded or self.factors == other.factors
        )


class Cuts:
    """The places where a kernel's flat index may be cut into loops. Each divides the next."""

    def __init__(self, places: Iterable[int], uncut: int = 1) -> None:
        """No further cut may be made below `uncut`."""
        self._places, self._uncut = set(places), uncut

    def add(self, place: int) -> None:
        if place not in self._places:
            if not surely_multiple(place, self._uncut):
                raise MisfitError
            for other in self._places:
                low, high = sorted((place, other), key=hint_of)
                if not surely_multiple(high, low):
                    raise MisfitError
            self._places.add(place)

    def axes(self, index: Index, shape: Shape) -> list[list[Factor]]:
        """The factors that make up each axis of `shape`."""
        pending, axes = list(index.factors), []
        for size in reversed(shape):
            taken: list[Factor] = []
            while size != 1:
                if not pending:
                    raise MisfitError
                factor = pending.pop()
                if surely_multiple(size, factor.size):
                    taken.insert(0, factor)
                    size //= factor.size
                elif surely_multiple(factor.size, size):
                    pending += self._split(factor, size)
                elif pending:
                    pending.append(Factor.joining([pending.pop(), factor]))
                else:
                    raise MisfitError
            axes.append(taken)
        return axes[::-1]

    def _split(self, factor: Factor, size: int) -> tuple[Factor, Factor]:
        """The quotient and the remainder by `size`, if both are affine."""
        above: list[Term] = []
        below: list[Term] = []
        for variable, stride in factor.position.terms:
            if surely_multiple(stride, size):
                above.append((variable, stride // size))
            elif surely_at_most(variable.extent * abs(stride), size):
                below.append((variable, stride))
            elif isinstance(variable, Digits) and surely_multiple(size, abs(stride)):
                place = variable.low * (size // abs(stride))
                self.add(place)
                below.append((Digits(variable.low, place), stride))
                above.append((Digits(place, variable.high), 1 if stride > 0 else -1))
            else:
                raise MisfitError
        quotient, remainder = divmod(factor.position.offset, size)
        inner = Affine(remainder, tuple(below))
        if not inner.is_within(size):
            raise MisfitError
        return Factor(factor.size // size, Affine(quotient, tuple(above))), Factor(size, inner)


def digits_of(shape: Shape, flags: Iterable[bool]) -> tuple[Digits, ...]:
    """The digits of a row-major index that belong to the flagged axes, from the outermost in."""
    found: list[Digits] = []
    place, follows = 1, False
    for size, flag in reversed(list(zip(shape, flags, strict=True))):
        if size != 1:
            if flag:
                found.append(Digits(found.pop().low if follows else place, place * size))
            place, follows = place * size, flag
    return tuple(reversed(found))


def loops_for(ends: Iterable[int]) -> list[Digits]:
    """The loops between these cuts, from the outermost in."""
    places: list[int] = []
    for place in sorted(set(ends), key=hint_of):
        if not places or place != places[-1]:
            places.append(place)
    return [Digits(*pair) for pair in itertools.pairwise(places)][::-1]
