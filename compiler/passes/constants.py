"""Machine ops on constants, worked out at compile time with the machine's own rounding."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from compiler.dtypes import FLOAT32, HALF
from compiler.ir.value import Value, const, node


def _whole(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(rounding(x), x)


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
    "div": operator.truediv,
    "sqrt": math.sqrt,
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
}


def evaluate(value: Value) -> Value | None:
    """The constant that `value` equals, or None to leave it to the machine."""
    if value.dtype in HALF:
        return None
    first, dtype = value.args[0], value.dtype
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
            case "bitcast":
                return node("const", dtype, (), first.attr)
            case "lookup":
                return node("const", dtype, (), value.attr[first.attr % len(value.attr)])
            case "convert" if dtype.is_integer:
                return const(int(numbers[0]), dtype)
            case "convert" if first.dtype.kind == "float" or abs(numbers[0]) < 2**53:
                return const(float(numbers[0]), dtype)
            case "fma":
                return _fma(value, *map(Fraction, numbers))
    except (ArithmeticError, ValueError):
        pass
    return None


def _fma(value: Value, x: Fraction, y: Fraction, z: Fraction) -> Value | None:
    exact = x * y + z
    if exact == 0:
        return None  # Fractions have no sign of zero.
    nearest = float(exact)
    if value.dtype is FLOAT32 and nearest != exact and nearest / math.ulp(nearest) % 2 == 0:
        # Round to odd, so that rounding on to float32 meets no false tie.
        nearest = math.nextafter(nearest, math.inf if exact > nearest else -math.inf)
    return const(nearest, value.dtype)
