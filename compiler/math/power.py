"""Powers of floats and integers."""

import math

from compiler.ir.control import cond, repeat
from compiler.ir.machine import copysign, eq, is_nan, ne, rint, select, sqrt
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, const
from compiler.math.exp import count_doublings, exp_remainder, saturation
from compiler.math.floats import bits_of, is_positive_normal, power_of_two, scale
from compiler.math.log import log_wide
from compiler.math.wide import times


@primitive("stablehlo.rsqrt")
def rsqrt(x: Value) -> Value:
    """Two correctly rounded steps, so within 1.5 ulp."""
    return 1 / sqrt(x)


@primitive("stablehlo.power")
def power(x: Value, y: Value) -> Value:
    return _integer_power(x, y) if x.dtype.is_integer else _float_power(x, y)


def _integer_power(x: Value, y: Value) -> Value:
    """Square and multiply, wrapping. A negative power is 0, unless the base is 1 or -1."""
    if y.op == "const" and y.number >= 0:
        product = const(1, x.dtype, x.shape)
        for digit in f"{y.number:b}":
            product = product * product * x if digit == "1" else product * product
        return product

    def step(trip: Value, product: Value, square: Value, digits: Value) -> tuple[Value, ...]:
        return select(ne(digits & 1, 0), product * square, product), square * square, digits >> 1

    digits = select(y < 0, y & 1, y) if x.dtype.kind == "signed" else y
    product, _, _ = repeat(
        x.dtype.bits, (const(1, x.dtype), x, digits), step, lambda _, __, left: ne(left, 0)
    )
    return select((y < 0) & ne(abs(x), 1), 0, product) if x.dtype.kind == "signed" else product


def _float_power(x: Value, y: Value) -> Value:
    """e^(y log |x|), with the logarithm and the product in two words. Within 1.3 ulp.

    The commonest powers have short formulas. They apply whether or not y is known at compile
    time, so that both ways give the same bits.
    """
    root = select(eq(x, -math.inf), math.inf, abs(sqrt(x)))
    formulas = {2: x * x, 3: x * x * x, 0.5: root}
    if y.op == "const" and y.number in formulas:
        return formulas[y.number]

    dtype, bias = x.dtype, x.dtype.exponent_bias
    exponent = times(log_wide(abs(x)), y)
    n = count_doublings(exponent.hi, bias)
    mantissa = exp_remainder(exponent, n).rounded()

    in_range = abs(exponent.hi) < saturation(dtype)
    rare = _with_special_cases(x, y, scale(mantissa, n.bits + bias), in_range)
    for known, formula in formulas.items():
        rare = select(eq(y, known), formula, rare)
    # The powers with formulas have no fraction bit set but the first.
    may_have_formula = eq(bits_of(y) & (1 << dtype.fraction_bits - 1) - 1, 0)
    is_usual = is_positive_normal(x) & (abs(exponent.hi) < (bias - 1) * math.log(2))
    return cond(~is_usual | may_have_formula, rare, mantissa * power_of_two(n.bits, dtype))


def _with_special_cases(x: Value, y: Value, magnitude: Value, in_range: Value) -> Value:
    """C99's rules, given |x|^y where it is `in_range` and x is finite and not 0."""
    size = abs(x)
    at_limit = select((size < 1) ^ (y < 0), const(0, x.dtype), math.inf)
    at_limit = select(is_nan(size) | is_nan(y), math.nan, at_limit)
    is_finite = (size > 0) & (size < math.inf)
    result = select(is_finite & in_range, magnitude, at_limit)
    result = select(eq(size, 1), 1, result)
    is_whole = eq(rint(y), y)
    result = select(is_whole & ne(rint(y * 0.5), y * 0.5), copysign(result, x), result)
    result = select(is_finite & (x < 0) & ~is_whole, math.nan, result)
    return select(eq(y, 0), 1, result)
