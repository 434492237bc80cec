"""Complex functions. NumPy's come from the C library, so they follow Annex G."""

import functools
import operator

import mpmath as mp
import numpy as np

from tests.reference.formats import join
from tests.reference.inputs import log_uniform, mixed, random_values
from tests.reference.registry import approximate

declare = functools.partial(approximate, groups="C", ulps=4)
INFINITY = complex(np.inf, np.inf)


def multiply(x, y):
    """Annex G: an infinity times an infinity or a finite number other than zero is an infinity."""
    large_x, large_y = (np.isinf(z) | (np.isfinite(z) & (z != 0)) for z in (x, y))
    return np.where((np.isinf(x) & large_y) | (np.isinf(y) & large_x), INFINITY, x * y)


def divide(x, y):
    infinite = (np.isinf(x) & np.isfinite(y)) | ((y == 0) & (abs(x) > 0))
    zero = np.isfinite(x) & np.isinf(y)
    return np.select([infinite, zero, np.isnan(x)], [INFINITY, 0, np.nan], x / y)


def expm1(z):
    real = np.expm1(z.real) * np.cos(z.imag) - 2 * np.sin(z.imag / 2) ** 2
    whole = np.exp(z)
    return join(np.where(abs(z.real) < 1, real, whole.real - 1), whole.imag)


def log1p(z):
    whole = np.log(join(1 + z.real, z.imag))
    real = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2
    return join(np.where(abs(z) < 0.5, real, whole.real), whole.imag)


def sigmoid(z):
    w = np.where(z.real < 0, z, -z)
    decay = np.exp(w)
    # The real part of 1 + decay, in a form that does not cancel at the poles.
    real = np.expm1(w.real) * np.cos(w.imag) + 2 * np.cos(w.imag / 2) ** 2
    return np.where(z.real < 0, decay, 1) / join(real, decay.imag)


def power(x, y):
    at_zero = np.where(y.real > 0, 0, np.nan)
    return np.where(y == 0, 1, np.where(x == 0, at_zero, np.exp(y * np.log(x))))


def power_slack(x, y):
    return np.where(x == 0, 1, np.fmax(1, abs(y * np.log(x))))


def power_has_digits(dtype, x, y):
    """Zero to a power that is not real and positive is open, as is a phase lost to rounding."""
    has_phase = power_slack(x, y) * np.finfo(dtype).eps < 2.0**-6
    return np.where(x == 0, (y == 0) | ((y.real > 0) & (y.imag == 0)), has_phase)


def moderate_powers(rng, dtype, count):
    y = join(*rng.normal(0, 1, (2, count))) * log_uniform(rng, -12, 4, count)
    y = mixed(rng, y, y.real + 0j, rng.integers(-6, 7, count) / 2 + 0j)
    return [random_values(rng, dtype, count), y.astype(dtype)]


def saturating_tanh(z):
    return mp.tanh(mp.mpc(min(max(z.real, -999), 999), z.imag))


def _or_zero(function, position):
    return lambda *operands: np.where(operands[position] == 0, 0, function(*operands))


for name, wide, precise in [
    ("Exp", np.exp, mp.exp),
    ("Expm1", expm1, mp.expm1),
    ("Log", np.log, mp.log),
    ("Log1p", log1p, mp.log1p),
    ("Sqrt", np.sqrt, mp.sqrt),
    ("Sin", np.sin, mp.sin),
    ("Cos", np.cos, mp.cos),
    ("Tan", np.tan, lambda z: -1j * saturating_tanh(1j * z)),
    ("Sinh", np.sinh, mp.sinh),
    ("Cosh", np.cosh, mp.cosh),
    ("Tanh", np.tanh, saturating_tanh),
]:
    declare(name, wide=wide, precise=precise, annex_g="parts")

declare("Abs", wide=np.abs, precise=abs, ulps=2)
declare("ComplexAbs", wide=np.abs, precise=abs, ulps=2)
declare("Angle", wide=np.angle, precise=mp.arg, ulps=2)

for name, wide, precise in [
    ("Mul", multiply, operator.mul),
    ("MulNoNan", _or_zero(multiply, 1), operator.mul),
    ("Div", divide, operator.truediv),
    ("RealDiv", divide, operator.truediv),
    ("DivNoNan", _or_zero(divide, 1), operator.truediv),
    ("Xdivy", _or_zero(divide, 0), operator.truediv),
]:
    declare(name, wide=wide, precise=precise, arity=2, annex_g="class")

declare("Square", wide=lambda z: multiply(z, z), precise=lambda z: z * z, annex_g="class")
declare(
    "Reciprocal",
    wide=lambda z: divide(np.ones_like(z), z),
    precise=lambda z: 1 / z,
    annex_g="class",
)
declare(
    "Rsqrt",
    wide=lambda z: divide(np.ones_like(z), np.sqrt(z)),
    precise=lambda z: 1 / mp.sqrt(z),
    annex_g="class",
)
declare("Sign", wide=lambda z: np.where(z == 0, z, z / abs(z)), precise=mp.sign)
declare("Sigmoid", wide=sigmoid, precise=lambda z: 1 / (1 + mp.exp(-z)))
declare(
    "Pow",
    wide=power,
    precise=lambda x, y: mp.exp(y * mp.log(x)),
    arity=2,
    slack=power_slack,
    promised=power_has_digits,
    draw=moderate_powers,
)
# As in TensorFlow, the difference times its conjugate.
declare(
    "SquaredDifference",
    wide=lambda x, y: abs(x - y) ** 2 + 0j,
    precise=lambda x, y: abs(x - y) ** 2,
    arity=2,
    promised=lambda dtype, x, y: abs(x - y) < np.sqrt(np.finfo(dtype).max),
)
