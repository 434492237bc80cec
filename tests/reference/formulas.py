"""Ops that carry the error of their steps.

A step that is within k values of the rounded result is off by up to k + 1/2 spacings, and that
is up to twice as many spacings of the final result. Each bound is the sum over the steps.
"""

import functools

import mpmath as mp
import numpy as np
from scipy import special

from tests.reference.complex_functions import log1p
from tests.reference.elementary import sigmoid
from tests.reference.formats import carrier_of, finfo
from tests.reference.registry import approximate


def no_step_leaves_range(dtype, *operands):
    """A product of four such operands neither overflows nor underflows."""
    limit = 2.0 ** (finfo(carrier_of(dtype)).maxexp // 5)
    sizes = map(abs, operands)
    in_range = [(v == 0) | ~np.isfinite(v) | ((v > 1 / limit) & (v < limit)) for v in sizes]
    return np.logical_and.reduce(in_range)


def formula(name, function, real_ulps, complex_ulps, **options):
    """Declare a formula of two operands that reads the same on arrays and on mpmath's numbers."""
    for group, ulps in (("F", real_ulps), ("C", complex_ulps)):
        approximate(
            name, group, function, function, ulps, arity=2, promised=no_step_leaves_range, **options
        )


def zero_with_dy(gradient):
    def function(y, dy):
        if isinstance(dy, np.ndarray):
            return np.where(dy == 0, 0, gradient(y, dy))
        return gradient(y, dy) if dy else dy

    return function


formula("SqrtGrad", zero_with_dy(lambda y, dy: dy / y.conjugate() / 2), 1, 4)
formula("RsqrtGrad", zero_with_dy(lambda y, dy: dy * (y * y * y).conjugate() / -2), 3, 8)
formula("TanhGrad", lambda y, dy: dy * (1 - y * y), 3, 8, scale=lambda y, dy: abs(dy * y * y))
formula("SigmoidGrad", lambda y, dy: dy * y * (1 - y), 3, 8)


def times_log(name, wide_log, precise_log):
    declare = functools.partial(
        approximate,
        name,
        wide=lambda x, y: np.where(x == 0, 0, x * wide_log(y)),
        precise=lambda x, y: x * precise_log(y),
        arity=2,
    )
    declare("F", ulps=3)
    declare("C", ulps=8, promised=no_step_leaves_range)


times_log("Xlogy", np.log, mp.log)
times_log("Xlog1py", lambda y: log1p(y) if y.dtype.kind == "c" else np.log1p(y), mp.log1p)


def gelu(x, approximate=False):
    if approximate:
        weight = sigmoid(np.sqrt(8 / np.pi) * x * (1 + 0.044715 * x * x))
    else:
        weight = special.ndtr(x)
    return np.where(x == -np.inf, -0.0, x * weight)


def precise_gelu(x, approximate=False):
    if abs(x) > 100:
        return x if x > 0 else -(mp.mpf(2) ** -9999)
    if approximate:
        return x / (1 + mp.exp(-mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))
    return x * mp.ncdf(x)


approximate(
    "Gelu",
    "F",
    gelu,
    precise_gelu,
    4,
    long_double=False,
    variants=({"approximate": False}, {"approximate": True}),
    # x/2 + x/2 tanh(...) cancels for negative x.
    scale=lambda x, approximate=False: np.where((x < 0) & approximate, -x / 2, 0),
)


approximate(
    "Silu",
    "F",
    lambda x: np.where(x == -np.inf, -0.0, x * sigmoid(x)),
    lambda x: x / (1 + mp.exp(-x)) if x > -1000 else -(mp.mpf(2) ** -9999),
    6,
    span=(-80, 40),
    # Further down, sigmoid(x) is subnormal and has few digits.
    promised=lambda dtype, x: ~(x < np.log(finfo(carrier_of(dtype)).smallest_normal)),
)
approximate(
    "LogAddExp",
    "F",
    np.logaddexp,
    lambda x, y: max(x, y) + mp.log1p(mp.exp(max(-abs(x - y), -9999))),
    4,
    arity=2,
    # The sum cancels where the larger operand is near -log(2), and x - y is rounded.
    scale=lambda x, y: np.maximum(abs(np.maximum(x, y)), 1),
)
