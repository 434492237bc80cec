"""The error function, its complement and its inverse."""

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.coefficients import Constant
from tools.fitting import Real, fit
from tools.piecewise import fit_pieces

SLOW = True

_SERIES_LIMIT = 1.125
_PIECES_START = 2.0
_INVERSE_CENTRE, _INVERSE_LIMIT = 2.0, 6.25


def _inverse_ratio(w: Real) -> Real:
    """erfinv(x) / x, for w = -log(1 - x^2). Newton's method on log erfc, which is concave."""
    x = mp.sqrt(-mp.expm1(-w))
    target = -w - mp.log1p(x)
    y, step = mp.sqrt(w), mp.one
    while abs(step) > y * 2**-60:
        tail = mp.erfc(y)
        step = (mp.log(tail) - target) * tail * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
        y += step
    return y / x


def constants(dtype: DType) -> dict[str, Constant]:
    single = dtype is FLOAT32
    saturation = 4.0 if single else 6.0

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
        "INVERSE_CENTRE": _INVERSE_CENTRE,
        "INVERSE_LIMIT": _INVERSE_LIMIT,
        # erfinv(x) / x in w - INVERSE_CENTRE, and past the limit in sqrt(w).
        "INVERSE": fit(
            lambda t: _inverse_ratio(t + _INVERSE_CENTRE),
            (-_INVERSE_CENTRE, _INVERSE_LIMIT - _INVERSE_CENTRE),
            12 if single else 25,
            dtype,
        ),
        "INVERSE_TAIL": fit_pieces(
            lambda s: _inverse_ratio(s * s), _PIECES_START, 5 if single else 14, dtype
        ),
    }
