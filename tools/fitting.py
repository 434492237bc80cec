"""Minimax polynomials with machine coefficients. mpmath gives every host the same ones."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpmath import mp

from compiler.dtypes import DType

Real = Any  # An mpmath number, or a Python number that converts to one.
Function = Callable[[Real], Real]

WORKING_BITS = 256
_POINTS_PER_TERM = 24
_MOST_EXCHANGES = 30


class Fit(NamedTuple):
    """Coefficients from the constant term up, and the largest weighted error that they leave."""

    coefficients: tuple[float, ...]
    error: float


# A number, a fit, or a tuple of constants of one kind.
Constant = float | Fit | tuple[Any, ...]


def rounded(value: Real, dtype: DType) -> float:
    """The nearest float, for a value in the normal range."""
    with mp.workprec(dtype.fraction_bits + 1):
        return float(+mp.mpf(value))


def split(value: Real, dtype: DType, parts: int = 2) -> tuple[float, ...]:
    """Floats of falling size whose sum is nearest to `value`."""
    pieces: list[float] = []
    for _ in range(parts):
        pieces.append(rounded(value - mp.fsum(pieces), dtype))
    return tuple(pieces)


def split_at(value: Real, dtype: DType, places: int) -> tuple[float, float]:
    """A multiple of 2^-places, whose sums and small multiples are exact, and what is left."""
    head = mp.ldexp(mp.nint(mp.ldexp(value, places)), -places)
    return float(head), rounded(value - head, dtype)


def fit(
    function: Function,
    interval: tuple[Real, Real],
    terms: int,
    dtype: DType,
    weight: Function | None = None,
) -> Fit:
    """The polynomial p of `terms` coefficients with the least max |weight * (p - function)|.

    The default weight gives relative error. Neither function is called at an end or the middle of
    the interval, so a removable singularity may lie there.
    """
    low, high = map(mp.mpf, interval)
    count = _POINTS_PER_TERM * (terms + 1)
    angles = [mp.mpf(2 * i + 1) / (2 * count) for i in range(count)]
    points = [(low + high) / 2 - (high - low) / 2 * mp.cospi(angle) for angle in angles]
    values = [function(x) for x in points]
    weights = [abs(weight(x) if weight else 1 / y) for x, y in zip(points, values, strict=True)]
    rows = [[w * x**k for k in range(terms)] for x, w in zip(points, weights, strict=True)]
    targets = [w * y for w, y in zip(weights, values, strict=True)]
    coefficients = _round_in_turn(_remez(rows, targets), rows, dtype)
    return Fit(coefficients, float(max(map(abs, _errors(rows, targets, coefficients)))))


def fit_even(function: Function, reach: Real, terms: int, dtype: DType) -> Fit:
    """P in function(x) = 1 + z P(z), for z = x^2 and |x| <= reach, with least relative error."""
    return fit(
        lambda z: (function(mp.sqrt(z)) - 1) / z,
        (0, mp.mpf(reach) ** 2),
        terms,
        dtype,
        lambda z: z / function(mp.sqrt(z)),
    )


def fit_odd(function: Function, reach: Real, terms: int, dtype: DType) -> Fit:
    """As `fit_even`, for function(x) = x + x z P(z)."""
    return fit_even(lambda x: function(x) / x, reach, terms, dtype)


def _errors(rows: list[list[Real]], targets: list[Real], solution: Sequence[Real]) -> list[Real]:
    return [mp.fdot(row, solution) - target for row, target in zip(rows, targets, strict=True)]


def _remez(rows: list[list[Real]], targets: list[Real]) -> list[Real]:
    """Level the error on a set of points, move them to the error's peaks, and repeat."""
    terms = len(rows[0])
    chosen = list(range(_POINTS_PER_TERM // 3, len(rows), _POINTS_PER_TERM))
    for _ in range(_MOST_EXCHANGES):
        system = [[*rows[i], (-1) ** turn] for turn, i in enumerate(chosen)]
        *solution, level = mp.lu_solve(system, [targets[i] for i in chosen])
        errors = _errors(rows, targets, solution)
        if max(map(abs, errors)) <= 1.01 * abs(level):
            return list(solution)
        chosen = _alternating_peaks(errors, terms + 1)
    raise ArithmeticError("the Remez exchange did not settle")


def _alternating_peaks(errors: list[Real], count: int) -> list[int]:
    def height(index: int) -> Real:
        return abs(errors[index])

    runs = itertools.groupby(range(len(errors)), key=lambda index: errors[index] > 0)
    peaks = [max(run, key=height) for _, run in runs]
    while len(peaks) > count:
        lowest = peaks.index(min(peaks, key=height))
        if len(peaks) == count + 1 or lowest in (0, len(peaks) - 1):
            peaks.remove(min(peaks[0], peaks[-1], key=height))
        else:  # Inner peaks leave in pairs, so that the signs still alternate.
            neighbour = min(peaks[lowest - 1], peaks[lowest + 1], key=height)
            del peaks[lowest]
            peaks.remove(neighbour)
    return peaks


def _round_in_turn(exact: list[Real], rows: list[list[Real]], dtype: DType) -> tuple[float, ...]:
    """Round from the constant term up, letting the later terms make up for each rounding."""
    columns = list(zip(*rows, strict=True))
    gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
    coefficients = list(exact)
    for k in range(len(exact) - 1):
        lost = coefficients[k] - rounded(coefficients[k], dtype)
        shares = mp.lu_solve(gram[k + 1 :, k + 1 :], gram[k + 1 :, k])
        for later, share in enumerate(shares, k + 1):
            coefficients[later] += lost * share
    return tuple(rounded(coefficient, dtype) for coefficient in coefficients)
