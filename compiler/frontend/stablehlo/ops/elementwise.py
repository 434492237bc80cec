"""Ops on each element."""

import math
from collections.abc import Callable

from compiler.dtypes import BOOLEAN, sized
from compiler.errors import ProgramError
from compiler.frontend.stablehlo.module import Type
from compiler.frontend.stablehlo.ops.complex_functions import COMPLEX_FORMS, parts
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.regions import Region, ScalarFunction
from compiler.frontend.stablehlo.tensors import converted, in_total_order
from compiler.frontend.tensors import broadcast_to, scalar, select
from compiler.frontend.tracing import op
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value

# These tables map StableHLO's ops to ours. The results of the first need no rounding.
_EXACT = {
    "abs": "Abs",
    "and": "BitwiseAnd",
    "ceil": "Ceil",
    "complex": "Complex",
    "floor": "Floor",
    "is_finite": "IsFinite",
    "maximum": "Maximum",
    "minimum": "Minimum",
    "negate": "Neg",
    "not": "Invert",
    "or": "BitwiseOr",
    "round_nearest_even": "Rint",
    "shift_left": "LeftShift",
    "shift_right_arithmetic": "ShiftRightArithmetic",
    "shift_right_logical": "ShiftRightLogical",
    "sign": "Sign",
    "xor": "BitwiseXor",
    "chlo.is_inf": "IsInf",
    "chlo.next_after": "NextAfter",
}
_INEXACT = {
    "add": "AddV2",
    "atan2": "Atan2",
    "cbrt": "Cbrt",
    "cosine": "Cos",
    "divide": "Div",
    "exponential": "Exp",
    "exponential_minus_one": "Expm1",
    "log": "Log",
    "log_plus_one": "Log1p",
    "logistic": "Sigmoid",
    "multiply": "Mul",
    "power": "Pow",
    "remainder": "TruncateMod",
    "rsqrt": "Rsqrt",
    "sine": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tan": "Tan",
    "tanh": "Tanh",
    "chlo.bessel_i1e": "BesselI1e",
    "chlo.erf_inv": "Erfinv",
    **{
        f"chlo.{name.lower()}": name
        for name in "Acos Acosh Asin Asinh Atan Atanh Cosh Digamma Erf Erfc Lgamma Polygamma Sinh "
        "Square Tan Zeta".split()
    },
    # TensorFlow and older JAX leave these in XLA's own dialect.
    **{
        f"{form}mhlo.{name.lower()}": name
        for name in "Acos Acosh Asin Asinh Atanh Cosh Erf Sinh Tan".split()
        for form in ("", "@")
    },
}
_ON_BOOLS = {
    "AddV2": "BitwiseOr",
    "Maximum": "BitwiseOr",
    "Mul": "BitwiseAnd",
    "Minimum": "BitwiseAnd",
}
_COMPARISONS = {
    "EQ": "Equal",
    "NE": "NotEqual",
    "LT": "Less",
    "LE": "LessEqual",
    "GT": "Greater",
    "GE": "GreaterEqual",
}


def apply(name: str, *operands: Value) -> Value:
    """Our op, extended to the bools and complex numbers that StableHLO defines it for."""
    x, y = operands[0], operands[-1]
    if x.dtype is BOOLEAN:
        return op(_ON_BOOLS.get(name, name), *operands)
    if x.dtype.kind == "complex" and name in ("Maximum", "Minimum"):
        return select(_compared("Greater" if name == "Maximum" else "Less", x, y), x, y)
    if x.dtype.kind == "complex" and name in COMPLEX_FORMS:
        return COMPLEX_FORMS[name](*operands)
    return op(name, *operands)


def _check_shapes(*operands: Value) -> None:
    """Dynamic sizes must agree, where our ops would broadcast."""
    if any(x.shape != operands[0].shape for x in operands):
        shapes = " and ".join(str(list(map(hint_of, x.shape))) for x in operands)
        raise ProgramError(f"the shapes {shapes} must be equal")


def _mapped(name: str) -> Callable[..., Value]:
    def mapped(*operands: Value) -> Value:
        _check_shapes(*operands)
        return apply(name, *operands)

    return mapped


for _name, _our_name in (_EXACT | _INEXACT).items():
    rule(_name, rounds=_name in _INEXACT)(_mapped(_our_name))


@rule("compare")
def compare(x: Value, y: Value, *, comparison_direction: str, compare_type: str = "") -> Value:
    _check_shapes(x, y)
    if compare_type == "TOTALORDER" or x.dtype is BOOLEAN:
        x, y = in_total_order(x), in_total_order(y)
    return _compared(_COMPARISONS[comparison_direction], x, y)


def _compared(name: str, x: Value, y: Value) -> Value:
    """Complex numbers are ordered by their real parts first."""
    if x.dtype.kind != "complex" or name in ("Equal", "NotEqual"):
        return op(name, x, y)
    (a, b), (c, d) = parts(x), parts(y)
    return select(op("Equal", a, c), op(name, b, d), op(name, a, c))


@rule("select")
def choose(pred: Value, on_true: Value, on_false: Value) -> Value:
    _check_shapes(on_true, on_false, *[pred] * bool(pred.shape))
    return select(pred, on_true, on_false)


@rule("clamp")
def clamp(least: Value, x: Value, most: Value) -> Value:
    return apply("Minimum", apply("Maximum", x, least), most)


@rule("convert")
def convert(x: Value, *, result: Type) -> Value:
    return converted(x if result.dtype.kind == "complex" else real(x), result.dtype)


@rule("bitcast_convert")
def bitcast_convert(x: Value, *, result: Type) -> Value:
    return x if x.dtype is result.dtype else op("Bitcast", x, to=result.dtype)


@rule("real")
def real(x: Value) -> Value:
    return op("Real", x) if x.dtype.kind == "complex" else x


@rule("imag")
def imag(x: Value) -> Value:
    return op("Imag" if x.dtype.kind == "complex" else "ZerosLike", x)


@rule("chlo.conj")
def conj(x: Value) -> Value:
    return op("Conj", x) if x.dtype.kind == "complex" else x


@rule("chlo.mulhi")
def mulhi(x: Value, y: Value) -> Value:
    if x.dtype.bits == 64:
        raise ProgramError("it is supported up to 32 bits")
    wide = sized(x.dtype.kind, 2 * x.dtype.bits)
    return converted(
        op("RightShift", op("Mul", converted(x, wide), converted(y, wide)), x.dtype.bits), x.dtype
    )


@rule("chlo.is_pos_inf")
def is_pos_inf(x: Value) -> Value:
    return op("Equal", x, math.inf)


@rule("chlo.is_neg_inf")
def is_neg_inf(x: Value) -> Value:
    return op("Equal", x, -math.inf)


@rule("chlo.constant_like", rounds=True)
def constant_like(x: Value, *, value: float, result: Type) -> Value:
    return broadcast_to(scalar(value + 0, result.dtype), x.shape)


@rule("popcnt")
def popcnt(x: Value) -> Value:
    return converted(op("PopulationCount", x), x.dtype)


@rule("count_leading_zeros")
def count_leading_zeros(x: Value) -> Value:
    for step in range(x.dtype.bits.bit_length() - 1):
        x = op("BitwiseOr", x, op("ShiftRightLogical", x, 1 << step))
    return popcnt(op("Invert", x))


@rule("round_nearest_afz")
def round_nearest_afz(x: Value) -> Value:
    whole = op("Trunc", x)
    goes_on = op("GreaterEqual", op("Abs", op("Sub", x, whole)), 0.5)
    return select(goes_on, op("AddV2", whole, op("Sign", x)), whole)


@rule("reduce_precision")
def reduce_precision(x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    dtype, reduced = x.dtype, x
    if (dropped := dtype.fraction_bits - mantissa_bits) > 0:
        bits = op("Bitcast", x, to=dtype.unsigned)
        is_odd = op("BitwiseAnd", op("RightShift", bits, dropped), 1)
        bits = op("AddV2", op("AddV2", bits, is_odd), (1 << dropped - 1) - 1)
        reduced = op("Bitcast", op("BitwiseAnd", bits, -1 << dropped), to=dtype)
    if exponent_bits < dtype.bits - 1 - dtype.fraction_bits:
        bias, magnitude = (1 << exponent_bits - 1) - 1, op("Abs", reduced)
        magnitude = select(op("Less", magnitude, 2.0 ** (1 - bias)), 0, magnitude)
        magnitude = select(op("Less", magnitude, 2.0 ** (bias + 1)), magnitude, math.inf)
        reduced = op("CopySign", magnitude, x)
    return select(op("IsNan", x), x, reduced)


@rule("map")
def map_elements(*inputs: Value, regions: list[Region]) -> list[Value]:
    return ScalarFunction.traced(regions[0].run, [x.dtype for x in inputs])(*inputs)
