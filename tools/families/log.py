"""The logarithms."""

import itertools

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.fitting import Constant, Real, fit, fit_odd, split_at

# Sixteen intervals of equally many floats, from 47/64 to 47/32. One of them has 1 inside it.
_EDGES = [(47 + 2 * i) / 64 for i in range(9)] + [(33 + 2 * i) / 32 for i in range(8)]


def _reach(low: float, high: float, reciprocal: float) -> float:
    return max(1 - low * reciprocal, high * reciprocal - 1)


def _short_reciprocal(low: float, high: float) -> float:
    """The best c near 1 / m with so few bits that m c - 1 is exact all over the interval."""
    exact = []
    for steps in (16, 32, 64):
        reciprocal = round(steps * 2 / (low + high)) / steps
        if _reach(low, high, reciprocal) <= (1 if low < 1 else 2) / steps:
            exact.append(reciprocal)
    return exact[-1]


def _table(dtype: DType) -> dict[str, Constant]:
    intervals = list(itertools.pairwise(_EDGES))
    reciprocals = [_short_reciprocal(*interval) for interval in intervals]
    reach = max(_reach(*pair, c) for pair, c in zip(intervals, reciprocals, strict=True))
    # As many places as the head of ln 2 has, so that the heads add exactly.
    logs = [split_at(-mp.log(c), dtype, 16 if dtype is FLOAT32 else 42) for c in reciprocals]

    def cubic_tail(r: Real) -> Real:
        return (mp.log1p(r) - r + r**2 / 2) / r**3

    return {
        "TABLE_START": _EDGES[0],
        "RECIPROCALS": tuple(reciprocals),
        "LOG_HEADS": tuple(head for head, _ in logs),
        "LOG_TAILS": tuple(tail for _, tail in logs),
        # log(1 + r) = r - r^2 / 2 + r^3 P(r)
        "LOG_CUBIC": fit(
            cubic_tail, (-reach, reach), 5 if dtype is FLOAT32 else 10, dtype, lambda r: r**2
        ),
    }


def constants(dtype: DType) -> dict[str, Constant]:
    if dtype is not FLOAT32:
        # atanh s = s + s z P(z), for z = s^2
        return {"ATANH": fit_odd(mp.atanh, mp.mpf(1) / 5, 8, dtype), **_table(dtype)}
    # log(1 + f) = f + f^2 P(f)
    series = fit(
        lambda f: (mp.log1p(f) - f) / f**2, (-0.25, 0.5), 9, dtype, lambda f: f**2 / mp.log1p(f)
    )
    return {"LOG1P": series, **_table(dtype)}
