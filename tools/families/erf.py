"""The error function, its complement and its inverse."""

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.fitting import Constant, Real, fit
from tools.piecewise import exact_centre, fit_pieces

SLOW = True

_SERIES_LIMIT = 1.125
_PIECES_START = 2.0
_INVERSE_LIMIT = 6.25


def _inverse(w: Real) -> Real:
    """erfinv x, for w = -log(1 - x^2). Newton's method on log erfc, which is concave."""
    target = -w - mp.log1p(mp.sqrt(-mp.expm1(-w)))
    y, step = mp.sqrt(w), mp.one
    while abs(step) > y * 2**-60:
        tail = mp.erfc(y)
        step = (mp.log(tail) - target) * tail * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
        y += step
    return y


def _inverse_ratio(w: Real) -> Real:
    return _inverse(w) / mp.sqrt(-mp.expm1(-w))


def constants(dtype: DType) -> dict[str, Constant]:
    single = dtype is FLOAT32
    saturation = 4.0 if single else 6.0
    # Left of the middle, as the terms would cancel where the ratio is least.
    centre = exact_centre(_inverse_ratio, 0, mp.mpf(4), dtype)

    def root(t: Real) -> Real:
        return mp.root(mp.erfc(t + _SERIES_LIMIT), 4)

    def ratio(z: Real) -> Real:
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z)

    return {
        "SERIES_LIMIT": _SERIES_LIMIT,
        "SATURATION": saturation,
        # erf x = x + x P(x^2)
        "ERF_SERIES": fit(
            lambda z: ratio(z) - 1,
            (0, _SERIES_LIMIT**2),
            7 if single else 13,
            dtype,
            lambda z: 1 / ratio(z),
        ),
        # erf x = 1 - P(x - SERIES_LIMIT)^4. The weight's floor bounds the error's own powers.
        "ERFC_ROOT": fit(
            root,
            (0, saturation - _SERIES_LIMIT),
            8 if single else 20,
            dtype,
            lambda t: 4 * root(t) ** 3 + dtype.epsilon**0.75,
        ),
        "PIECES_START": _PIECES_START,
        # e^(x^2) erfc x
        "SCALED_ERFC": fit_pieces(
            lambda x: mp.erfc(x) * mp.exp(x * x),
            _PIECES_START,
            6 if single else 15,
            dtype,
            _PIECES_START,
        ),
        "INVERSE_CENTRE": float(centre),
        "INVERSE_LIMIT": _INVERSE_LIMIT,
        # erfinv(x) / x in w - INVERSE_CENTRE, and past the limit erfinv(x) in sqrt(w).
        "INVERSE": fit(
            lambda t: _inverse_ratio(t + centre),
            (-centre, _INVERSE_LIMIT - centre),
            11 if single else 24,
            dtype,
        ),
        "INVERSE_TAIL": fit_pieces(
            lambda s: _inverse(s * s), _PIECES_START, 5 if single else 14, dtype
        ),
    }
