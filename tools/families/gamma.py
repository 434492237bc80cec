"""The gamma function's logarithm and that logarithm's derivatives."""

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.fitting import Constant, Real, fit, fit_even, rounded, split
from tools.piecewise import fit_pieces

SLOW = True

_PIECES_START = 0.5
_ASYMPTOTIC_START = 8.0


def _stirling_remainder(z: Real) -> Real:
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def _digamma_remainder(z: Real) -> Real:
    x = 1 / mp.sqrt(z)
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) / z


def constants(dtype: DType) -> dict[str, Constant]:
    single = dtype is FLOAT32
    zero = mp.findroot(mp.digamma, 1.5)
    far = (0, _ASYMPTOTIC_START**-2)
    return {
        "ASYMPTOTIC_START": _ASYMPTOTIC_START,
        # lgamma(x) / ((x - 1) (x - 2))
        "LGAMMA": fit_pieces(
            lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)),
            _PIECES_START,
            5 if single else 13,
            dtype,
        ),
        # lgamma(x) = (x - 1/2) (log x - 1) + STIRLING_CONSTANT + P(1 / x^2) / x
        "STIRLING_CONSTANT": rounded((mp.log(2 * mp.pi) - 1) / 2, dtype),
        "STIRLING": fit(_stirling_remainder, far, 2 if single else 6, dtype),
        "DIGAMMA_ZERO": split(zero, dtype),
        # digamma(x) / (x - DIGAMMA_ZERO)
        "DIGAMMA": fit_pieces(
            lambda x: mp.digamma(x) / (x - zero), _PIECES_START, 6 if single else 14, dtype
        ),
        # digamma(x) = log x - 1 / 2x - P(1 / x^2) / x^2
        "DIGAMMA_ASYMPTOTIC": fit(_digamma_remainder, far, 2 if single else 6, dtype, lambda z: z),
        # sin(pi r) / (pi r), and pi cot(pi r) / (1 / r - 4 r), are 1 + z P(z) for z = r^2.
        "SINC": fit_even(mp.sincpi, 0.5, 4 if single else 8, dtype),
        "COT": fit_even(
            lambda r: mp.pi * mp.cot(mp.pi * r) / (1 / r - 4 * r), 0.5, 6 if single else 14, dtype
        ),
    }
