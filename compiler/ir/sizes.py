"""Sizes as expressions, so that one plan serves many shapes.

A `Symbolic` acts as the int that it equals in the request being planned, and also remembers its
formula. Comparing one gives a plain bool and records a guard in its `SizeTrace`. The plan is then
right for any sizes that pass the guards, and the planner is written as if for ints.

A size is *named* if the user declared that it varies. The `surely_` tests add no guard on such a
size: they give False unless the answer is always True, so that the general kernel is chosen.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from compiler.ir.rewrite import walk

# Sizes of 0 and 1 change a program's structure, so they are planned as plain ints.
LEAST_SYMBOL = 2
# The prefix of a symbol's name if it stands for a reading, which is a size that data decided.
READING = "reading "

Function = Literal["symbol", "floordiv", "mod", "min", "max", "bit_length", "power_of_two"]
Relation = Literal[">=", "==", "!="]

# A product of atoms, by their numbers in the trace, and a sum of such products with coefficients.
Monomial = tuple[int, ...]
Polynomial = dict[Monomial, int]

_FUNCTIONS: dict[Function, Callable[..., int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "bit_length": int.bit_length,
    "power_of_two": (1).__lshift__,
}


class Atom(NamedTuple):
    """A symbol, whose operand is its name, or a function of sizes that is no polynomial."""

    function: Function | Callable[..., int]
    operands: tuple[Any, ...]
    # Its value in the request that is being planned.
    hint: int
    named: bool


class SizeGuard(NamedTuple):
    """How a size compares with 0."""

    size: Symbolic
    relation: Relation
    # Whether it ties the plan to one value of a size, because that value itself was used.
    pins: bool = False

    def holds(self, value: int) -> bool:
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")


class SizeTrace:
    """The symbols of one plan, the sizes made from them, and what was assumed of those."""

    def __init__(self, takes_functions: bool = False) -> None:
        # Whether a size may be any Python function of others, which exported C could not call.
        self.takes_functions = takes_functions
        self.atoms: list[Atom] = []
        self.guards: list[SizeGuard] = []
        self._lowest: list[int | None] = []
        # For each atom, the numbers of those in its operands.
        self._inner: list[Sequence[int]] = []
        self._numbers: dict[tuple[object, ...], int] = {}
        self._sizes: dict[frozenset[tuple[Monomial, int]], Symbolic] = {}
        self._known: set[tuple[int, Relation]] = set()

    def symbol(self, name: str, hint: int, named: bool) -> int:
        return self._atom(Atom("symbol", (name,), hint, named), LEAST_SYMBOL)

    def apply(
        self, function: Function | Callable[..., int], operands: tuple[int, ...], lowest: int | None
    ) -> int:
        named = any(isinstance(x, Symbolic) and x.named for x in operands)
        hint = _callable(function)(*map(hint_of, operands))
        return self._atom(Atom(function, operands, hint, named), lowest)

    def _atom(self, atom: Atom, lowest: int | None) -> int:
        key = (atom.function, *[(id(x),) if isinstance(x, Symbolic) else x for x in atom.operands])
        if key not in self._numbers:
            self._numbers[key] = len(self.atoms)
            self.atoms.append(atom)
            self._lowest.append(lowest)
            sizes = [x for x in atom.operands if isinstance(x, Symbolic)]
            self._inner.append([n for x in sizes for monomial in x.terms for n in monomial])
        return self.size({(self._numbers[key],): 1})

    def size(self, terms: Polynomial) -> int:
        """The size that a polynomial stands for. Equal ones are one object, or a plain int."""
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._sizes:
            self._sizes[key] = Symbolic(self, terms)
        return self._sizes[key]

    def lowest(self, size: int) -> int | None:
        """A lower bound, if writing each atom as its own bound plus an excess shows one."""
        if not isinstance(size, Symbolic):
            return size
        total: Polynomial = {}
        for monomial, factor in size.terms.items():
            term: Polynomial = {(): factor}
            for number in monomial:
                if (least := self._lowest[number]) is None:
                    return None
                term = _product(term, {(): least, (number,): 1})
            total = _sum(total, term)
        least = total.pop((), 0)
        return least if all(factor >= 0 for factor in total.values()) else None

    def evaluator(self, symbols: Mapping[str, int]) -> Callable[[int], int]:
        """Gives a size's value for other values of some symbols."""
        values: dict[int, int] = {}

        def atom(number: int) -> int:
            if number not in values:
                for needed in self.needed_for(number, values):
                    function, operands, hint, _ = self.atoms[needed]
                    if function == "symbol":
                        values[needed] = symbols.get(operands[0], hint)
                    else:
                        values[needed] = _callable(function)(*map(value_of, operands))
            return values[number]

        def value_of(size: int) -> int:
            return sum(x * math.prod(map(atom, monomial)) for monomial, x in _terms(size).items())

        return value_of

    def needed_for(self, number: int, known: Container[int]) -> list[int]:
        """An atom's number, after those of the atoms in its operands that are not yet `known`.

        Atoms nest as deep as a model is long, so they cannot be followed by recursion.
        """
        return walk([number], known, self._inner.__getitem__)

    def proves(self, size: Symbolic, relation: Relation) -> bool:
        if (id(size), relation) in self._known:
            return True
        if relation == ">=":
            return _at_least(self.lowest(size), 0)
        return relation == "!=" and any(_at_least(self.lowest(x), 1) for x in (size, -size))

    def assume(self, size: Symbolic, relation: Relation, pins: bool = False) -> None:
        """Records a guard that the size stands in this relation to 0, unless that is proved."""
        if not self.proves(size, relation):
            self.guards.append(SizeGuard(size, relation, pins))
            match [(monomial, factor) for monomial, factor in size.terms.items() if monomial]:
                case [((number,), factor)] if relation == ">=" and factor > 0:
                    self._lowest[number] = -(size.terms.get((), 0) // factor)
        self._known.add((id(size), relation))


if TYPE_CHECKING:
    _Int = int
else:
    # A real subclass of int would be read as its value, with no guard, by range() and the like.
    _Int = object


class Symbolic(_Int):
    """A polynomial in a trace's atoms. Sets and dicts tell these apart by formula, not by value."""

    if TYPE_CHECKING:

        def __new__(cls, trace: SizeTrace, terms: Polynomial) -> Symbolic: ...

    def __init__(self, trace: SizeTrace, terms: Polynomial) -> None:
        self.trace, self.terms, atoms = trace, terms, trace.atoms
        self.hint: int = sum(
            factor * math.prod([atoms[number].hint for number in monomial])
            for monomial, factor in terms.items()
        )
        self.named: bool = any(atoms[number].named for number in itertools.chain(*terms))

    __hash__ = object.__hash__

    def __index__(self) -> int:
        """Using the value itself ties the plan to it."""
        self.trace.assume(cast(Symbolic, self - self.hint), "==", pins=True)
        return self.hint

    def __repr__(self) -> str:
        return repr(self.__index__())

    def __format__(self, spec: str) -> str:
        return format(self.__index__(), spec)

    def __bool__(self) -> bool:
        return self != 0

    def __add__(self, other: int) -> int:
        if not is_size(other):
            return _beside_number(operator.add, self, other)
        return self.trace.size(_sum(self.terms, _terms(other)))

    def __mul__(self, other: int) -> int:
        if not is_size(other):
            return _beside_number(operator.mul, self, other)
        return self.trace.size(_product(self.terms, _terms(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __pos__(self) -> int:
        return self

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __sub__(self, other: int) -> int:
        return self + -other if is_size(other) else _beside_number(operator.sub, self, other)

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        if not is_size(other):
            return _beside_number(operator.floordiv, self, other)
        return _divide(self.trace, "floordiv", self, other)

    def __rfloordiv__(self, other: int) -> int:
        return (
            _divide(self.trace, "floordiv", other, self) if is_size(other) else other // int(self)
        )

    def __mod__(self, other: int) -> int:
        if not is_size(other):
            return _beside_number(operator.mod, self, other)
        return _divide(self.trace, "mod", self, other)

    def __rmod__(self, other: int) -> int:
        return _divide(self.trace, "mod", other, self) if is_size(other) else other % int(self)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return _beside_number(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __rlshift__(self, other: int) -> int:
        return other * self.trace.apply("power_of_two", (self,), 1)

    def bit_length(self) -> int:
        return self.trace.apply("bit_length", (self,), 0)

    def __eq__(self, other: Any) -> bool:
        return self is other or (_is_real(other) and _compare(self - other, "=="))

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __ge__(self, other: int) -> bool:
        return _compare(self - other, ">=") if _is_real(other) else NotImplemented

    def __lt__(self, other: int) -> bool:
        return not self >= other if _is_real(other) else NotImplemented

    def __le__(self, other: int) -> bool:
        return _compare(-self + other, ">=") if _is_real(other) else NotImplemented

    def __gt__(self, other: int) -> bool:
        return not self <= other if _is_real(other) else NotImplemented


def is_size(value: object) -> bool:
    return isinstance(value, int | Symbolic)


def has_symbols(item: object) -> bool:
    """Whether it is a symbolic size, or a tuple that holds one at any depth."""
    return isinstance(item, Symbolic) or (isinstance(item, tuple) and any(map(has_symbols, item)))


def hint_of(size: int) -> int:
    """The size's value in this request. It adds no guard, so it may only steer harmless choices."""
    return size.hint if isinstance(size, Symbolic) else size


def is_from_data(size: int) -> bool:
    """Whether it follows from a reading, and so may differ between requests of the same shapes."""
    if not isinstance(size, Symbolic):
        return False
    trace, numbers = size.trace, itertools.chain(*size.terms)
    atoms = [trace.atoms[n] for number in numbers for n in trace.needed_for(number, ())]
    return any(x.function == "symbol" and x.operands[0].startswith(READING) for x in atoms)


def is_same_formula(size: int, other: int) -> bool:
    """Whether two sizes are equal whatever their symbols' values. It adds no guard."""
    return size is other or (isinstance(size, int) and isinstance(other, int) and size == other)


def surely_at_most(size: int, bound: int) -> bool:
    return _surely(bound - size, ">=")


def surely_equal(size: int, other: int) -> bool:
    return size is other or _surely(size - other, "==")


def surely_same(x: Any, y: Any) -> bool:
    """`==` for shapes and other nested tuples, whose sizes are compared by `surely_equal`."""
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and all(map(surely_same, x, y))
    return surely_equal(x, y) if is_size(x) and is_size(y) else bool(x == y)


def surely_multiple(size: int, divisor: int) -> bool:
    return _surely(size % divisor, "==")


def smallest(*sizes: int) -> int:
    """`min`, with no guard on which it is."""
    return _extreme("min", sizes)


def largest(*sizes: int) -> int:
    return _extreme("max", sizes)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def power_of_two_for(size: int, least: int, most: int) -> int:
    """The lowest power of two from `least` that surely holds `size`, or else `most`."""
    while least < most and not surely_at_most(size, least):
        least *= 2
    return min(least, most)


def computed(function: Callable[..., int], *sizes: int) -> int:
    """`function(*sizes)`, for a function that has no formula and takes any positive ints.

    If it seems to give a constant, or a multiple of one size, then that formula stands for it, and
    a guard holds it to that.
    """
    symbols = [size for size in sizes if isinstance(size, Symbolic)]
    if not symbols or not symbols[0].trace.takes_functions:
        return function(*map(int, sizes))
    trace, hints = symbols[0].trace, list(map(hint_of, sizes))
    result = trace.apply(function, sizes, None)
    others = [3 * hint + 64 * at + 37 for at, hint in enumerate(hints)]
    here, there = hint_of(result), function(*others)
    if here == there or here < LEAST_SYMBOL:
        return int(result)
    for size, hint, other in zip(sizes, hints, others, strict=True):
        if hint and here % hint == 0 and there == here // hint * other:
            trace.assume(cast(Symbolic, result - here // hint * size), "==")
            return here // hint * size
    trace.assume(cast(Symbolic, result - LEAST_SYMBOL), ">=")
    return result


def _callable(function: Function | Callable[..., int]) -> Callable[..., int]:
    return function if callable(function) else _FUNCTIONS[function]


def _surely(size: int, relation: Relation) -> bool:
    if isinstance(size, Symbolic) and size.named:
        return size.trace.proves(size, relation)
    return _compare(size, relation)


def _compare(size: int, relation: Relation) -> bool:
    """Whether the size is at least 0, or is 0, guarding on the answer."""
    holds = hint_of(size) >= 0 if relation == ">=" else hint_of(size) == 0
    if isinstance(size, Symbolic):
        opposite: Any = (-size - 1, ">=") if relation == ">=" else (size, "!=")
        size.trace.assume(*((size, relation) if holds else opposite))
    return holds


def _extreme(function: Literal["min", "max"], sizes: Iterable[int]) -> int:
    best, *others = sizes
    for other in others:
        excess = other - best
        if not isinstance(excess, Symbolic):
            best = other if (excess > 0) == (function == "max") else best
        elif _at_least(excess.trace.lowest(excess), 0):
            best = other if function == "max" else best
        elif _at_least(excess.trace.lowest(-excess), 0):
            best = best if function == "max" else other
        else:
            bounds = [x for x in map(excess.trace.lowest, (best, other)) if x is not None]
            is_bounded = len(bounds) >= (2 if function == "min" else 1)
            lowest = _FUNCTIONS[function](bounds) if is_bounded else None
            best = excess.trace.apply(function, (best, other), lowest)
    return best


def _divide(trace: SizeTrace, function: Function, dividend: int, divisor: int) -> int:
    if divisor == 0:
        raise ZeroDivisionError("a size is divided by 0")
    if (quotient := _exact_quotient(_terms(dividend), _terms(divisor))) is not None:
        return trace.size(quotient) if function == "floordiv" else 0
    least, is_positive = trace.lowest(dividend), _at_least(trace.lowest(divisor), 1)
    if _at_least(least, 0) and _at_least(trace.lowest(divisor - dividend), 1):
        return 0 if function == "floordiv" else dividend
    lowest = 0 if is_positive and (function == "mod" or _at_least(least, 0)) else None
    if function == "floordiv" and is_positive and least is not None:
        lowest = lowest if isinstance(divisor, Symbolic) else least // divisor
    return trace.apply(function, (dividend, divisor), lowest)


def _exact_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """Long division, by terms of falling degree. None if something is left over."""

    def leading(terms: Polynomial) -> Monomial:
        return max(terms, key=lambda monomial: (len(monomial), monomial[::-1]))

    first, quotient = leading(divisor), {}
    while dividend := {monomial: factor for monomial, factor in dividend.items() if factor}:
        top = leading(dividend)
        rest, (factor, left_over) = list(top), divmod(dividend[top], divisor[first])
        if left_over or any(top.count(number) < first.count(number) for number in first):
            return None
        for number in first:
            rest.remove(number)
        quotient[tuple(rest)] = factor
        dividend = _sum(dividend, _product(divisor, {tuple(rest): -factor}))
    return quotient


def _terms(size: int) -> Polynomial:
    return size.terms if isinstance(size, Symbolic) else {(): size}


def _sum(x: Polynomial, y: Polynomial) -> Polynomial:
    return x | {monomial: x.get(monomial, 0) + factor for monomial, factor in y.items()}


def _product(x: Polynomial, y: Polynomial) -> Polynomial:
    terms: Polynomial = {}
    for (left, a), (right, b) in itertools.product(x.items(), y.items()):
        monomial = tuple(sorted(left + right))
        terms[monomial] = terms.get(monomial, 0) + a * b
    return terms


def _at_least(bound: int | None, least: int) -> bool:
    return bound is not None and bound >= least


def _is_real(value: object) -> bool:
    return isinstance(value, int | float | Symbolic)


def _beside_number(function: Callable[[Any, Any], Any], size: Symbolic, other: Any) -> int:
    """Arithmetic with a non-integer. A float takes the size's value, and other types decide."""
    is_number = _is_real(other) or isinstance(other, complex)
    result: int = function(int(size), other) if is_number else NotImplemented
    return result
