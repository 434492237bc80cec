"""The exponentially scaled modified Bessel functions."""

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.fitting import Constant, Fit, Real, fit
from tools.piecewise import fit_pieces

SLOW = True

_PIECES_START = 2.0
_ASYMPTOTIC_START = 30.0


def _scaled(order: int, x: Real) -> Real:
    return mp.besseli(order, x) * mp.exp(-x)


def constants(dtype: DType) -> dict[str, Constant]:
    single = dtype is FLOAT32

    def pieces(order: int) -> tuple[Fit, ...]:
        def function(x: Real) -> Real:
            return _scaled(order, x) / x**order

        return fit_pieces(function, _PIECES_START, 6 if single else 15, dtype, _PIECES_START)

    def asymptotic(order: int) -> Fit:
        def function(t: Real) -> Real:
            return _scaled(order, 1 / t) / mp.sqrt(t)

        return fit(function, (0, 1 / _ASYMPTOTIC_START), 4 if single else 9, dtype)

    return {
        "PIECES_START": _PIECES_START,
        "ASYMPTOTIC_START": _ASYMPTOTIC_START,
        # i0e(x) and i1e(x) / x
        "I0E": pieces(0),
        "I1E": pieces(1),
        # Each function is P(1 / x) / sqrt(x).
        "I0E_ASYMPTOTIC": asymptotic(0),
        "I1E_ASYMPTOTIC": asymptotic(1),
    }
