"""Real elementary functions and activations."""

import mpmath as mp
import numpy as np

from tests.reference.formats import finfo, round_to, widened
from tests.reference.inputs import (
    log_uniform,
    mixed,
    near,
    near_quarter_turns,
    random_values,
    signs,
)
from tests.reference.registry import approximate

SELU_SCALE = "1.0507009873554804934193349852946"
SELU_ALPHA = "1.6732632423543772848170429916717"


def powers_in_range(rng, dtype, count):
    """Results all over the range and at its ends, bases near 1, and whole powers of negatives."""
    info = finfo(dtype)
    ends = [info.minexp - info.nmant - 1, info.minexp, info.maxexp]
    x = mixed(rng, abs(random_values(rng, dtype, count)), near(rng, np.ones(count), dtype))
    result_exponent = mixed(
        rng, *rng.uniform(ends[0], ends[2], (3, count)), rng.choice(ends, count)
    )
    y = result_exponent / np.log2(widened(x))
    whole = rng.random(count) < 0.25
    negative = whole & (rng.random(count) < 0.5)
    return [np.where(negative, -x, x), round_to(np.where(whole, np.rint(y), y), dtype)]


def comparable_sides(rng, dtype, count):
    x = random_values(rng, dtype, count)
    ratio = mixed(rng, log_uniform(rng, -5, 5, count), rng.integers(1, 33, count) / 16)
    return [near(rng, widened(x) * ratio * signs(rng, count), dtype), x]


def power(x, y):
    """C99 gives 1 here for any NaN, and the C library only for a quiet one."""
    return np.where((x == 1) | (y == 0), 1, np.power(x, y))


def hypot(x, y):
    """As for `power`, whether a NaN is quiet or not."""
    return np.where(np.isinf(x) | np.isinf(y), np.inf, np.hypot(x, y))


def sigmoid(x):
    decay = np.exp(-abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def selu(x):
    scale, alpha = x.dtype.type(SELU_SCALE), x.dtype.type(SELU_ALPHA)
    return scale * np.where(x < 0, alpha * np.expm1(x), x)


def precise_selu(x):
    return mp.mpf(SELU_SCALE) * (mp.mpf(SELU_ALPHA) * mp.expm1(x) if x < 0 else x)


def precise_softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def softsign(x):
    return np.where(np.isinf(x), np.sign(x), x / (1 + abs(x)))


WHOLE_RANGE = (-750, 750)

approximate("Exp", "F", np.exp, mp.exp, 1, span=WHOLE_RANGE)
approximate("Expm1", "F", np.expm1, mp.expm1, 1, span=(-40, 40))
approximate("Log", "F", np.log, mp.log, 1, span=(0, 3))
approximate("Log1p", "F", np.log1p, mp.log1p, 1, span=(-1, 2), landmarks=(2**0.5 - 1, 0.5**0.5 - 1))
approximate("Exp2", "F", np.exp2, lambda x: mp.power(2, x), 1, span=(-1100, 1100))
approximate("Log2", "F", np.log2, lambda x: mp.log(x, 2), 1, span=(0, 3))
approximate("Log10", "F", np.log10, mp.log10, 1, span=(0, 3))
approximate("Cbrt", "F", np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), 1, parity=-1)
approximate("Hypot", "F", hypot, mp.hypot, 1, arity=2, draw=comparable_sides)
approximate("Sin", "F", np.sin, mp.sin, 1, parity=-1, draw=near_quarter_turns)
approximate("Cos", "F", np.cos, mp.cos, 1, parity=1, draw=near_quarter_turns)
approximate("Tanh", "F", np.tanh, mp.tanh, 1, parity=-1, span=(-20, 20))
approximate("Pow", "F", power, mp.power, 1, arity=2, draw=powers_in_range)
approximate("Rsqrt", "F", lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x), 1, span=(0, 4))

approximate("Tan", "F", np.tan, mp.tan, 2, parity=-1, draw=near_quarter_turns)
approximate("Sinh", "F", np.sinh, mp.sinh, 2, parity=-1, span=WHOLE_RANGE)
approximate("Cosh", "F", np.cosh, mp.cosh, 2, parity=1, span=WHOLE_RANGE)
approximate("Asin", "F", np.arcsin, mp.asin, 2, parity=-1, span=(-1, 1))
approximate("Acos", "F", np.arccos, mp.acos, 2, span=(-1, 1))
approximate("Atan", "F", np.arctan, mp.atan, 2, parity=-1, span=(-3, 3))
approximate("Atan2", "F", np.arctan2, mp.atan2, 2, arity=2, draw=comparable_sides)
approximate("Asinh", "F", np.arcsinh, mp.asinh, 2, parity=-1, span=(-3, 3))
approximate("Acosh", "F", np.arccosh, mp.acosh, 2, span=(1, 3))
approximate("Atanh", "F", np.arctanh, mp.atanh, 2, parity=-1, span=(-1, 1))

approximate("Sigmoid", "F", sigmoid, lambda x: 1 / (1 + mp.exp(-x)), 2, span=(-750, 40))
approximate(
    "Elu", "F", lambda x: np.where(x < 0, np.expm1(x), x), lambda x: mp.expm1(x) if x < 0 else x, 2
)
approximate("Selu", "F", selu, precise_selu, 2)
approximate("Softplus", "F", softplus, precise_softplus, 2, span=(-750, 40))
approximate("Softsign", "F", softsign, lambda x: x / (1 + abs(x)), 2, parity=-1)
