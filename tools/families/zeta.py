"""The Hurwitz zeta function."""

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.fitting import Constant


def constants(dtype: DType) -> dict[str, Constant]:
    # The series is summed in float64 for both formats, which differ only in its length.
    terms = 6 if dtype is FLOAT32 else 14
    # The first term left out is about 2 (g / (2 pi a))^(2 terms + 2), for g the geometric mean of
    # n, n + 1, ... n + 2 terms + 1. Their plain mean is larger, and stands in for it.
    ratio = (mp.mpf(dtype.epsilon) / 4) ** (mp.one / (2 * terms + 2))
    return {
        "BERNOULLI": tuple(
            float(mp.bernoulli(k) / mp.factorial(k)) for k in range(2, 2 * terms + 1, 2)
        ),
        # The series may start from a = START_SLOPE * (n + terms).
        "START_SLOPE": float(1 / (2 * mp.pi * ratio)),
    }
