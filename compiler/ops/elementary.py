"""Roots, powers, exponentials, logarithms, circular and hyperbolic functions."""

import math

from compiler.dtypes import COMPLEX, FLOAT, NUMBER
from compiler.ir import machine
from compiler.ir.machine import eq, select
from compiler.ir.value import Value
from compiler.math import hyperbolic, inverse_trig, roots, trig
from compiler.math.activations import softplus
from compiler.math.exp import exp, exp2, expm1
from compiler.math.log import log, log1p, log2, log10
from compiler.math.power import power, rsqrt
from compiler.ops.table import op


@op("Sqrt", FLOAT | COMPLEX)
def sqrt(x: Value) -> Value:
    """The square root of x."""
    return machine.sqrt(x)


@op("Rsqrt", FLOAT | COMPLEX, max_ulps=1)
def rsqrt_(x: Value) -> Value:
    """1 / sqrt(x)."""
    return rsqrt(x)


@op("Cbrt", FLOAT, max_ulps=1)
def cbrt(x: Value) -> Value:
    """The real cube root of x, exact where that is representable."""
    return roots.cbrt(x)


@op("Hypot", FLOAT, max_ulps=1)
def hypot(x: Value, y: Value) -> Value:
    """sqrt(x^2 + y^2) without overflow or underflow on the way, exact where representable."""
    return roots.hypot(x, y)


@op("Pow", NUMBER, aliases=("power",), max_ulps=1)
def pow_(x: Value, y: Value) -> Value:
    """x to the power y. Integers wrap, and a negative power is 0 unless x is 1 or -1."""
    return power(x, y)


@op("Exp", FLOAT | COMPLEX, aliases=("exponential",), max_ulps=1)
def exp_(x: Value) -> Value:
    """e to the power x."""
    return exp(x)


@op("Exp2", FLOAT, max_ulps=1)
def exp2_(x: Value) -> Value:
    """2 to the power x, exact for a whole x."""
    return exp2(x)


@op("Expm1", FLOAT | COMPLEX, aliases=("exponential_minus_one",), max_ulps=1)
def expm1_(x: Value) -> Value:
    """exp(x) - 1, accurate near 0."""
    return expm1(x)


@op("Log", FLOAT | COMPLEX, aliases=("ln",), max_ulps=1)
def log_(x: Value) -> Value:
    """The natural logarithm of x."""
    return log(x)


@op("Log1p", FLOAT | COMPLEX, aliases=("log_plus_one",), max_ulps=1)
def log1p_(x: Value) -> Value:
    """log(1 + x), accurate near 0."""
    return log1p(x)


@op("Log2", FLOAT, max_ulps=1)
def log2_(x: Value) -> Value:
    """The logarithm of x to the base 2, exact for a power of 2."""
    return log2(x)


@op("Log10", FLOAT, max_ulps=1)
def log10_(x: Value) -> Value:
    """The logarithm of x to the base 10, exact for a power of 10."""
    return log10(x)


@op("LogAddExp", FLOAT, max_ulps=None)
def log_add_exp(x: Value, y: Value) -> Value:
    """log(exp(x) + exp(y)), without overflow."""
    rest = select(eq(x, y), math.log(2), softplus(-abs(x - y)))
    return select(x < y, y, x) + rest


@op("Sin", FLOAT | COMPLEX, aliases=("sine",), max_ulps=1)
def sin(x: Value) -> Value:
    """The sine of x, in radians."""
    return trig.sin(x)


@op("Cos", FLOAT | COMPLEX, aliases=("cosine",), max_ulps=1)
def cos(x: Value) -> Value:
    """The cosine of x, in radians."""
    return trig.cos(x)


@op("Tan", FLOAT | COMPLEX, max_ulps=2)
def tan(x: Value) -> Value:
    """The tangent of x, in radians."""
    return trig.tan(x)


@op("Asin", FLOAT, aliases=("arcsin",), max_ulps=2)
def asin(x: Value) -> Value:
    """The inverse sine of x, from -pi/2 to pi/2."""
    return inverse_trig.asin(x)


@op("Acos", FLOAT, aliases=("arccos",), max_ulps=2)
def acos(x: Value) -> Value:
    """The inverse cosine of x, from 0 to pi."""
    return inverse_trig.acos(x)


@op("Atan", FLOAT, aliases=("arctan",), max_ulps=2)
def atan(x: Value) -> Value:
    """The inverse tangent of x, from -pi/2 to pi/2."""
    return inverse_trig.atan(x)


@op("Atan2", FLOAT, aliases=("arctan2",), max_ulps=2)
def atan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y), from -pi to pi."""
    return inverse_trig.atan2(y, x)


@op("Sinh", FLOAT | COMPLEX, max_ulps=2)
def sinh(x: Value) -> Value:
    """The hyperbolic sine of x."""
    return hyperbolic.sinh(x)


@op("Cosh", FLOAT | COMPLEX, max_ulps=2)
def cosh(x: Value) -> Value:
    """The hyperbolic cosine of x."""
    return hyperbolic.cosh(x)


@op("Tanh", FLOAT | COMPLEX, max_ulps=1)
def tanh(x: Value) -> Value:
    """The hyperbolic tangent of x."""
    return hyperbolic.tanh(x)


@op("Asinh", FLOAT, aliases=("arcsinh",), max_ulps=2)
def asinh(x: Value) -> Value:
    """The inverse hyperbolic sine of x."""
    return hyperbolic.asinh(x)


@op("Acosh", FLOAT, aliases=("arccosh",), max_ulps=2)
def acosh(x: Value) -> Value:
    """The inverse hyperbolic cosine of x."""
    return hyperbolic.acosh(x)


@op("Atanh", FLOAT, aliases=("arctanh",), max_ulps=2)
def atanh(x: Value) -> Value:
    """The inverse hyperbolic tangent of x."""
    return hyperbolic.atanh(x)


@op("Xlogy", FLOAT | COMPLEX, max_ulps=None)
def xlogy(x: Value, y: Value) -> Value:
    """x * log(y), or 0 where x is 0."""
    return select(eq(x, 0), 0, x * log(y))


@op("Xlog1py", FLOAT | COMPLEX, max_ulps=None)
def xlog1py(x: Value, y: Value) -> Value:
    """x * log(1 + y), or 0 where x is 0."""
    return select(eq(x, 0), 0, x * log1p(y))


@op("Xdivy", FLOAT | COMPLEX)
def xdivy(x: Value, y: Value) -> Value:
    """x / y, or 0 where x is 0."""
    return select(eq(x, 0), 0, x / y)
