"""The activations that would lose accuracy as formulas over other primitives."""

from compiler.ir.machine import fma, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, const
from compiler.math.coefficients.exp import SELU_NEGATIVE_SCALE, SELU_SCALE
from compiler.math.exp import exp, expm1, half_expm1_terms


@primitive("stablehlo.logistic")
def sigmoid(x: Value) -> Value:
    """1 / (1 + t) or t / (1 + t), for t = e^-|x|, which cannot overflow. Within 2.5 ulp."""
    decay = exp(-abs(x))
    return select(x < 0, decay, 1) / (1 + decay)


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
