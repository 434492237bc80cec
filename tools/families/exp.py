"""The exponential and hyperbolic functions."""

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.fitting import Constant, Real, fit, fit_even, fit_odd, rounded, split, split_at

TANH_SERIES_LIMIT = 0.625


def _exp_tail(r: Real) -> Real:
    return (mp.expm1(r) - r) / r**2


def constants(dtype: DType) -> dict[str, Constant]:
    single = dtype is FLOAT32
    reach = mp.ln2 / 2 + mp.mpf(2) ** -12
    reduced = (-reach, reach)
    selu_scale = mp.mpf("1.0507009873554804934193349852946")
    selu_alpha = mp.mpf("1.6732632423543772848170429916717")
    return {
        # The head times any exponent of the format is exact.
        "LN2": split_at(mp.ln2, dtype, 16 if single else 42),
        # e^r = 1 + r + r^2 P(r), with the error relative to e^r and to e^r - 1.
        "EXP": fit(_exp_tail, reduced, 5 if single else 10, dtype, lambda r: r**2 / mp.exp(r)),
        "EXPM1": fit(_exp_tail, reduced, 6 if single else 11, dtype, lambda r: r**2 / mp.expm1(r)),
        # cosh r = 1 + z P(z), sinh r = r + r z P(z) and tanh r = r + r z P(z), for z = r^2.
        "COSH": fit_even(mp.cosh, reach, 3 if single else 5, dtype),
        "SINH": fit_odd(mp.sinh, reach, 2 if single else 5, dtype),
        "TANH_SERIES_LIMIT": TANH_SERIES_LIMIT,
        "TANH": fit_odd(mp.tanh, TANH_SERIES_LIMIT, 5 if single else 11, dtype),
        "SELU_SCALE": rounded(selu_scale, dtype),
        "SELU_NEGATIVE_SCALE": split(selu_scale * selu_alpha, dtype),
    }
