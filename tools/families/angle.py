"""The arctangent in two words, for complex powers."""

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.fitting import Constant, fit_odd, rounded, split

_STEPS = 15


def constants(dtype: DType) -> dict[str, Constant]:
    # The slopes are the rounded products that the kernel computes.
    slopes = [rounded(k * mp.mpf(rounded(1 / _STEPS, dtype)), dtype) for k in range(_STEPS + 1)]
    heads, tails = zip(*(split(mp.atan(slope), dtype) for slope in slopes), strict=True)
    return {
        "ATAN_STEPS": _STEPS,
        "ATAN_HEADS": heads,
        "ATAN_TAILS": tails,
        "ATAN_NEAR_ZERO": fit_odd(mp.atan, 0.501 / _STEPS, 2 if dtype is FLOAT32 else 5, dtype),
    }
