"""The kinds of reference, and the tables that hold them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.reference.formats import HALVES, carrier_of, dtype_names, group_of, numpy_dtype

# Elementwise ops by name and then by dtype, and the other ops by name.
REFERENCES = {}
STRUCTURED = {}


@dataclass(frozen=True, kw_only=True)
class Reference:
    arity: int = 1
    # Each set of attributes to test.
    variants: tuple = ({},)
    # draw(rng, dtype, count): operands that are hard for this op, to go with the common ones.
    draw: Callable | None = None
    # Where the function has a zero, a pole or a threshold; and where it does most of its changing.
    landmarks: tuple = ()
    span: tuple = (-12, 12)


@dataclass(frozen=True, kw_only=True)
class Exact(Reference):
    """`compute` takes and gives arrays of the op's own types, and every bit must match."""

    compute: Callable


@dataclass(frozen=True, kw_only=True)
class Approximate(Reference):
    # On arrays of a wider type. It alone decides infinities, NaNs and the signs of zeros.
    wide: Callable
    # On finite mpmath numbers.
    precise: Callable
    ulps: int
    # False where `wide` stops at float64, so that float64 results need mpmath throughout.
    long_double: bool = True
    # The largest term, where the error counts in its spacing and not in the result's.
    scale: Callable | None = None
    # A factor on the bound.
    slack: Callable | None = None
    # promised(dtype, *operands): where the bound holds, if not everywhere; `elsewhere` names the
    # rest if its error is published.
    promised: Callable | None = None
    elsewhere: str | None = None
    # 1 if f(-x) = f(x) and -1 if f(-x) = -f(x), which halves the work of a sweep.
    parity: int = 0
    # What C99's Annex G fixes for complex operands that are not finite: each of the "parts", the
    # "class" (infinite, zero or NaN), or nothing.
    annex_g: str | None = None

    def bound(self, dtype):
        return 1 if numpy_dtype(dtype).name in HALVES else self.ulps


@dataclass(frozen=True)
class Structured:
    dtypes: list
    compute: Callable


def _register(name, groups, reference):
    REFERENCES.setdefault(name, {}).update(dict.fromkeys(dtype_names(groups), reference))


def exact(name, groups, compute, arity=1, **options):
    _register(name, groups, Exact(compute=compute, arity=arity, **options))


def approximate(name, groups, wide, precise, ulps, **options):
    _register(name, groups, Approximate(wide=wide, precise=precise, ulps=ulps, **options))


def structured(name, groups):
    def declare(compute):
        STRUCTURED[name] = Structured(dtype_names(groups), compute)
        return compute

    return declare


def wrapped(numbers, dtype):
    """Python integers, reduced to the width of `dtype`."""
    low_bits = np.asarray(numbers, object) % (1 << 64)
    return np.asarray(low_bits, object).astype(np.uint64).astype(dtype)


def on_integers(function):
    """Apply a function of unbounded Python integers to each lane, and wrap its result."""

    def compute(*operands):
        lanewise = np.frompyfunc(function, len(operands), 1)
        return wrapped(lanewise(*(x.astype(object) for x in operands)), operands[0].dtype)

    return compute


def on_floats(function):
    """Apply IEEE steps in the operands' type; halves are carried as float32 and round once."""

    def compute(*operands):
        dtype = operands[0].dtype
        result = np.asarray(function(*(x.astype(carrier_of(dtype)) for x in operands)))
        return result.astype(dtype) if group_of(result.dtype) == group_of(dtype) else result

    return compute
