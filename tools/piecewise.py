"""Tables of short polynomials, in the layout that compiler.math.piecewise reads."""

from mpmath import mp

from compiler.dtypes import DType
from compiler.ir.value import to_bits
from compiler.math.piecewise import BINADES, piece_bits
from tools.fitting import Fit, Function, Real, fit, rounded

_CANDIDATES = 64


def exact_centre(function: Function, low: Real, high: Real, dtype: DType) -> Real:
    """A short number near the middle where the function is all but a float, by Gal's method."""

    def lost_in_rounding(x: Real) -> Real:
        value = function(x)
        return abs(rounded(value, dtype) / value - 1)

    step = (high - low) / (16 * _CANDIDATES)
    near_middle = [(low + high) / 2 + (i - _CANDIDATES // 2) * step for i in range(_CANDIDATES)]
    return min(near_middle, key=lost_in_rounding)


def _fit_piece(function: Function, low: Real, high: Real, terms: int, dtype: DType) -> Fit:
    centre = exact_centre(function, low, high, dtype) if low else 0
    piece = fit(lambda t: function(centre + t), (low - centre, high - centre), terms, dtype)
    return Fit((float(centre), *piece.coefficients), piece.error)


def fit_pieces(
    function: Function, start: float, terms: int, dtype: DType, offset: float = 0
) -> tuple[Fit, ...]:
    """A centre and coefficients for each piece of start <= x + offset < 16 * start."""
    per_binade = 1 << piece_bits(dtype)
    pieces = {}
    for index in range(BINADES * per_binade):
        binade, place = divmod(index, per_binade)
        width = mp.ldexp(start, binade) / per_binade
        key = width * (per_binade + place)
        slot = to_bits(float(key), dtype) >> dtype.fraction_bits - piece_bits(dtype)
        low = key - offset
        pieces[slot % (BINADES * per_binade)] = _fit_piece(function, low, low + width, terms, dtype)
    return tuple(pieces[slot] for slot in sorted(pieces))
