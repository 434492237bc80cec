"""What each kind of reduction accumulates, and how it merges two accumulators.

A float sum or product is first taken plainly. If that leaves the range, a second pass over the
terms takes it in a form that cannot: a sum scaled down, or a product with its exponent kept apart.
"""

import functools
import math
import operator
from dataclasses import dataclass

from compiler.codegen.memory import Parts
from compiler.dtypes import INT64, DType
from compiler.ir.hlo.tensor import Combiner, identity
from compiler.ir.machine import COMBINE, convert, eq, is_finite, ne, select
from compiler.ir.value import Value, const, to_bits
from compiler.math.complex.arithmetic import plain_product
from compiler.math.floats import bits_of
from compiler.math.scaling import clamped, normalised

# No sum has this many terms. What the scaling drops is far below the rounding of such a sum.
_HEADROOM = 2.0**64
_LARGEST_EXPONENT = 2**31 - 1


@dataclass(frozen=True)
class Plain:
    """A reduction of a real or complex term."""

    combiner: Combiner
    terms: tuple[Value, ...]

    @property
    def identity(self) -> list[Value]:
        first, *others = self.terms
        return [identity(self.combiner, first.dtype), *(const(0, x.dtype) for x in others)]

    def merge(self, x: Parts, y: Parts) -> Parts:
        if self.combiner == "mul":
            return plain_product(*x, *y) if len(x) == 2 else [x[0] * y[0]]
        return [COMBINE[self.combiner](*pair) for pair in zip(x, y, strict=True)]


@dataclass(frozen=True)
class Checked(Plain):
    """A first pass, whose result shows whether it overflowed or underflowed.

    Its results are the parts of the value, and then the scales that those are to be multiplied by,
    or for a product the exponent of two.
    """

    second_pass: Plain

    def usual(self, values: Parts) -> Parts:
        """The results, if the first pass stayed in range."""
        raise NotImplementedError

    def is_out_of_range(self, values: Parts) -> Value:
        raise NotImplementedError

    def recovered(self, values: Parts, second: Parts) -> Parts:
        """The results, with the second pass's in the lanes where the first left the range."""
        raise NotImplementedError


class CheckedSum(Checked):
    """A float sum, whose second pass adds the terms scaled down."""

    @classmethod
    def of(cls, parts: Parts, factors: Parts) -> Checked:
        terms, small = list(parts), [x * (1 / _HEADROOM) for x in parts]
        for i, factor in enumerate(factors):
            terms[i], small[i] = parts[i] * factor, parts[i] * (factor * (1 / _HEADROOM))
        return cls("add", tuple(terms), Plain("add", tuple(small)))

    def usual(self, values: Parts) -> Parts:
        return [*values, *(const(1, x.dtype) for x in values)]

    def is_out_of_range(self, values: Parts) -> Value:
        return ~functools.reduce(operator.and_, map(is_finite, values))

    def recovered(self, values: Parts, second: Parts) -> Parts:
        parts = [select(is_finite(x), x, y) for x, y in zip(values, second, strict=True)]
        return [*parts, *(select(is_finite(x), const(1, x.dtype), _HEADROOM) for x in values)]


class CheckedProduct(Checked):
    """A float product, whose second pass keeps the exponent apart."""

    @classmethod
    def of(cls, parts: Parts, exponents: Parts) -> Checked:
        significands, own = normalised(parts)
        exponent = convert(own, INT64)
        for given in exponents:
            exponent += convert(given, INT64)
            parts = [select(ne(given, 0), 0, x) for x in parts]  # A 0 forces pass two.
        return cls("mul", tuple(parts), _WideProduct("mul", (*significands, exponent)))

    def merge(self, x: Parts, y: Parts) -> Parts:
        """Multiply. A subnormal product has lost bits, so it becomes 0, which no factor hides."""
        product = super().merge(x, y)
        bits = functools.reduce(operator.or_, map(bits_of, product))
        is_tiny = eq(bits & to_bits(math.inf, product[0].dtype), 0)
        return [select(is_tiny, 0, part) for part in product]

    def usual(self, values: Parts) -> Parts:
        return [*values, const(0, values[0].dtype.signed)]

    def is_out_of_range(self, values: Parts) -> Value:
        return eq(_magnitude(values), 0) | ~is_finite(_magnitude(values))

    def recovered(self, values: Parts, second: Parts) -> Parts:
        exponent = narrowed_exponent(second[-1], values[0].dtype.signed)
        pairs = zip([*second[:-1], exponent], self.usual(values), strict=True)
        return [select(self.is_out_of_range(values), *pair) for pair in pairs]


class _WideProduct(Plain):
    """A product of significands, with its exponent of two as a last term."""

    def merge(self, x: Parts, y: Parts) -> Parts:
        significands, exponent = normalised(super().merge(x[:-1], y[:-1]))
        return [*significands, x[-1] + y[-1] + convert(exponent, INT64)]


def narrowed_exponent(exponent: Value, dtype: DType) -> Value:
    """An int64 sum of exponents as `dtype`, saturated so that it cannot wrap."""
    return convert(clamped(exponent, _LARGEST_EXPONENT), dtype)


def _magnitude(parts: Parts) -> Value:
    return functools.reduce(operator.add, map(abs, parts))


def reduction_of(anchor: Value) -> tuple[Plain, int]:
    """The reduction that a `reduce` of a `scalar` nest needs, and which of its results it is."""
    name, operands = anchor.attr.of, anchor.args
    combiner, _, result = name.partition(".")
    if not result:
        return Plain(name, operands), anchor.attr.part
    count = anchor.attr.parts
    kind = CheckedSum if combiner == "add" else CheckedProduct
    index = anchor.attr.part + count * (result == "scale")
    return kind.of(operands[:count], operands[count:]), index
