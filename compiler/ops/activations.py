"""The smooth activations."""

import math
from typing import Annotated

from compiler.dtypes import COMPLEX, FLOAT
from compiler.ir.machine import select
from compiler.ir.value import Value
from compiler.math import activations
from compiler.math.exp import expm1
from compiler.math.floats import at_least, at_most
from compiler.ops.attributes import Flag
from compiler.ops.table import op


def _slope(value: object) -> float:
    """a finite number"""
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e308:
        raise TypeError
    return value + 0.0


@op("Sigmoid", FLOAT | COMPLEX, aliases=("logistic", "expit"), max_ulps=2)
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""
    return activations.sigmoid(x)


@op("Elu", FLOAT, max_ulps=2)
def elu(features: Value) -> Value:
    """exp(x) - 1 below 0, and x from there up."""
    return select(features < 0, expm1(features), features)


@op("LeakyRelu", FLOAT)
def leaky_relu(features: Value, *, alpha: Annotated[float, _slope] = 0.2) -> Value:
    """x above 0, and alpha * x elsewhere."""
    return select(features > 0, features, features * alpha)


@op("Silu", FLOAT, aliases=("swish",), max_ulps=None)
def silu(features: Value) -> Value:
    """x * sigmoid(x), and 0 at minus infinity."""
    return at_least(features, -features.dtype.largest) * activations.sigmoid(features)


@op("Selu", FLOAT, max_ulps=2)
def selu(features: Value) -> Value:
    """1.7581 * (exp(x) - 1) below 0, and 1.0507 * x from there up."""
    return activations.selu(features)


@op("Softplus", FLOAT, max_ulps=2)
def softplus(features: Value) -> Value:
    """log(1 + exp(x)), without overflow."""
    return activations.softplus(features)


@op("Softsign", FLOAT, max_ulps=2)
def softsign(features: Value) -> Value:
    """x / (1 + |x|), and 1 or -1 at the infinities."""
    saturation = 4 / features.dtype.epsilon
    x = at_least(at_most(features, saturation), -saturation)
    return x / (1 + abs(x))


@op("Gelu", FLOAT, max_ulps=None)
def gelu(features: Value, *, approximate: Flag = False) -> Value:
    """x * (1 + erf(x / sqrt(2))) / 2, or with `approximate` the usual formula in tanh."""
    if not approximate:
        return activations.gelu(features)
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative x.
    x = at_least(features, -activations.GELU_UNDERFLOW)
    slope = math.sqrt(8 / math.pi)
    return x * activations.sigmoid(x * (slope + 0.044715 * slope * (x * x)))
