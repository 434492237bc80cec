"""Machine ops on constants, worked out at compile time with the machine's own rounding."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from compiler.dtypes import FLOAT32, HALF, DType
from compiler.ir.value import Value, const, node


def _whole(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(rounding(x), x) if math.isfinite(x) else x


def _quotient(x: float, y: float) -> float:
    return x / y if y else x * math.copysign(math.inf, y)


def _extreme(pick: Callable[..., float]) -> Callable[[float, float], float]:
    """NaN propagates, and -0 is below +0."""
    return lambda x, y: (
        pick(x, y, key=lambda z: (z, math.copysign(1, z))) if x == x and y == y else x + y
    )


def _truncated_quotient(x: int, y: int) -> int:
    return math.trunc(Fraction(x, y))


_ANY_TYPE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
}
# float64 has over twice float32's precision, so for these rounding twice is rounding once.
_FLOAT: dict[str, Callable[..., Any]] = {
    **_ANY_TYPE,
    "div": _quotient,
    "sqrt": lambda x: math.nan if x < 0 else math.sqrt(x),
    "max": _extreme(max),
    "min": _extreme(min),
    "copysign": math.copysign,
    "floor": _whole(math.floor),
    "ceil": _whole(math.ceil),
    "trunc": _whole(math.trunc),
    "rint": _whole(round),
}
_INTEGER: dict[str, Callable[..., Any]] = {
    **_ANY_TYPE,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "max": max,
    "min": min,
    "div": _truncated_quotient,
    "rem": lambda x, y: x - y * _truncated_quotient(x, y),
}


def fold_constants(value: Value) -> Value | None:
    """The constant that an op on constants equals, or None to leave it to the machine."""
    first, dtype = value.args[0], value.dtype
    if value.op == "bitcast":
        return node("const", dtype, (), first.attr)
    if dtype in HALF or first.dtype in HALF:
        return None
    numbers = [arg.number for arg in value.args]
    table = _FLOAT if first.dtype.kind == "float" else _INTEGER
    try:
        match value.op:
            case op if op in table:
                return const(table[op](*numbers), dtype)
            case "not":
                return const(
                    first.attr ^ dtype.unsigned.max if dtype.is_integer else not first.attr, dtype
                )
            case "shl" | "shr" if 0 <= numbers[1] < dtype.bits:
                shift = operator.lshift if value.op == "shl" else operator.rshift
                return const(shift(*numbers), dtype)
            case "popcount":
                return const(first.attr.bit_count(), dtype)
            case "mulhi":
                return const(numbers[0] * numbers[1] >> dtype.bits, dtype)
            case "lookup":
                return node("const", dtype, (), value.attr[first.attr % len(value.attr)])
            case "convert" if dtype.is_integer:
                return const(int(numbers[0]), dtype)
            case "convert" if first.dtype.kind == "float":
                return const(numbers[0], dtype)
            case "convert":
                return _rounded(Fraction(numbers[0]), dtype)
            case "fma":
                return _fma(dtype, *numbers)
    except (ArithmeticError, ValueError):
        pass
    return None


def _fma(dtype: DType, x: float, y: float, z: float) -> Value:
    if not (math.isfinite(x) and math.isfinite(y)):
        return const(x * y + z, dtype)
    if not math.isfinite(z):
        return const(z, dtype)
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    # Fractions have no sign of zero. A sum that cancels has a product that needs no rounding.
    return _rounded(exact, dtype) if exact else const(x * y + z, dtype)


def _rounded(exact: Fraction, dtype: DType) -> Value:
    try:
        nearest = float(exact)
    except OverflowError:
        return const(math.inf if exact > 0 else -math.inf, dtype)
    if dtype is FLOAT32 and nearest != exact and nearest / math.ulp(nearest) % 2 == 0:
        # Round to odd, so that rounding on to float32 meets no false tie.
        nearest = math.nextafter(nearest, math.inf if exact > nearest else -math.inf)
    return const(nearest, dtype)
