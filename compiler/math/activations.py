"""The activations that would lose accuracy as formulas over other primitives."""

import math

from compiler.ir.machine import copysign, fma, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, const
from compiler.math.coefficients.erf import PIECES_START, SCALED_ERFC
from compiler.math.coefficients.exp import SELU_NEGATIVE_SCALE, SELU_SCALE
from compiler.math.erf import erfc
from compiler.math.exp import exp, exp_decay, expm1, gaussian, half_expm1_terms, saturation
from compiler.math.floats import at_least, at_most
from compiler.math.log import log1p, log1p_fraction
from compiler.math.piecewise import piecewise

# Below the negative of this, both forms of GELU are zero in float32 and float64.
GELU_UNDERFLOW = 39


@primitive("stablehlo.logistic")
def sigmoid(x: Value) -> Value:
    """1 / (1 + t) or t / (1 + t), for t = e^-|x|, which cannot overflow. Within 2.5 ulp."""
    decay = exp_decay(x)
    return select(x < 0, decay, 1) / (1 + decay)


@primitive(lambda x: at_least(x, 0) + log1p(exp(-abs(x))))
def softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + e^-|x|), in which nothing overflows or cancels. Within 2 ulps."""
    return at_least(x, 0) + log1p_fraction(exp_decay(x))


def _selu_formula(x: Value) -> Value:
    return select(x < 0, SELU_NEGATIVE_SCALE[x.dtype][0] * expm1(x), SELU_SCALE[x.dtype] * x)


@primitive(_selu_formula)
def selu(x: Value) -> Value:
    """Scales the terms of e^x - 1 before their sum is rounded. Within 2 ulp."""
    head, tail = SELU_NEGATIVE_SCALE[x.dtype]
    half_power, rest, large = half_expm1_terms(x)
    negative = fma(large, 2 * head, fma(half_power * rest, 2 * head, large * (2 * tail)))
    factor = select(x < 0, head, const(SELU_SCALE[x.dtype], x.dtype))
    return select(x < -x.dtype.epsilon / 4, negative, factor * x)


@primitive(lambda x: 0.5 * at_least(x, -GELU_UNDERFLOW) * erfc(x * -math.sqrt(0.5)))
def gelu(x: Value) -> Value:
    """max(x, 0) - |x| Phi(-|x|), which never cancels. Within 4 ulps, far into the negative tail.

    Phi is erfc's polynomial times e^(-x^2 / 2), which is spared the rounding of x / sqrt(2).
    """
    size, scaled = _scaled_tail(x)
    return copysign(at_least(x, 0) + gaussian(size, size * -0.5 * scaled), x)


@primitive(lambda x: 0.5 * erfc(x * -math.sqrt(0.5)))
def ndtr(x: Value) -> Value:
    """Phi(-|x|), as in `gelu`, or 1 less that. Within 4 ulps, far into the negative tail."""
    size, scaled = _scaled_tail(x)
    tail = gaussian(size, 0.5 * scaled)
    return select(x < 0, tail, 1 - tail)


def _scaled_tail(x: Value) -> tuple[Value, Value]:
    """|x|, up to where Phi(-|x|) is 0, and 2 Phi(-|x|) e^(x^2 / 2)."""
    size = at_most(abs(x), min(GELU_UNDERFLOW, math.sqrt(2 * saturation(x.dtype))))
    return size, piecewise(size * math.sqrt(0.5), SCALED_ERFC[x.dtype], PIECES_START[x.dtype])
