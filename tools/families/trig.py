"""The circular functions and their inverses."""

from mpmath import mp

from compiler.dtypes import FLOAT32, DType
from tools.fitting import Constant, fit_even, fit_odd, split


def _two_over_pi_words(dtype: DType, huge_exponent: int) -> tuple[int, ...]:
    """The bits of 2/pi, from the first that can change the quadrant of a huge argument."""
    count = (dtype.exponent_bias + 1) // dtype.bits + 3
    first_place = huge_exponent - dtype.fraction_bits - 1
    with mp.workprec(2 * count * dtype.bits):
        digits = int(mp.ldexp(2 / mp.pi, first_place - 1 + count * dtype.bits))
    return tuple(digits >> dtype.bits * i & dtype.unsigned.max for i in reversed(range(count)))


def constants(dtype: DType) -> dict[str, Constant]:
    single = dtype is FLOAT32
    huge_exponent = 17 if single else 40
    # 2/pi is rounded, so near the huge arguments the remainder can be a little over pi/4.
    reach = mp.pi / 4 + mp.ldexp(1, huge_exponent - dtype.fraction_bits - 1)
    return {
        "HALF_PI": split(mp.pi / 2, dtype, 3),
        "HUGE_EXPONENT": huge_exponent,
        "TWO_OVER_PI_WORDS": _two_over_pi_words(dtype, huge_exponent),
        # cos r = 1 + z P(z), and each of the others is r + r z P(z), for z = r^2.
        "COS": fit_even(mp.cos, reach, 4 if single else 7, dtype),
        "SIN": fit_odd(mp.sin, reach, 3 if single else 6, dtype),
        "TAN": fit_odd(mp.tan, reach, 7 if single else 14, dtype),
        "ASIN": fit_odd(mp.asin, 0.5, 5 if single else 12, dtype),
        "ATAN": fit_odd(mp.atan, 1, 8 if single else 20, dtype),
    }
