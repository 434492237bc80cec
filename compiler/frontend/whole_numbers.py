"""Ops on whole numbers of any magnitude, as Python computes them. A size stays a formula.

A result that fits an integer dtype is also the result of the op in that dtype.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from compiler.ir.sizes import Symbolic, hint_of, largest, smallest
from compiler.ir.value import Number

# Past this many terms and factors, a formula of sizes is replaced by its value.
_MOST_FACTORS = 32


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, complex) or isinstance(exponent, complex):
        raise ValueError
    if isinstance(base, Symbolic) and type(exponent) is int and 0 <= exponent <= 4:
        return math.prod([base] * exponent)
    base, exponent = _plain(base), _plain(exponent)
    approximate = math.pow(base, exponent)
    exact = isinstance(base, int) and isinstance(exponent, int) and exponent >= 0
    return base**exponent if exact else approximate


def _shift_left(number: int, count: int) -> int:
    if count > 1024:
        raise OverflowError
    return number * (1 << int(count))


def _truncated_quotient(x: int, y: int) -> int:
    return x // y if (x >= 0) == (y > 0) else -(-x // y)


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, Symbolic) else number


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: function(*map(_plain, numbers))


# Python's operators, which take its floats and complex numbers too.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Identity": operator.pos,
    "Neg": operator.neg,
    "Abs": abs,
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "RealDiv": operator.truediv,
    "ExactFloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Pow": _power,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
}
WHOLE_NUMBER_OPS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "FloorDiv": operator.floordiv,
    "Div": _truncated_quotient,
    "TruncateMod": lambda x, y: x - y * _truncated_quotient(x, y),
    "Maximum": largest,
    "Minimum": smallest,
    "Relu": lambda x: largest(x, 0),
    "Sign": lambda x: (x > 0) - (x < 0),
    "Square": lambda x: x * x,
    "BitwiseAnd": _by_value(operator.and_),
    "BitwiseOr": _by_value(operator.or_),
    "BitwiseXor": _by_value(operator.xor),
    "Invert": lambda x: not x if isinstance(x, bool) else -x - 1,
    "LeftShift": _shift_left,
    "RightShift": _by_value(operator.rshift),
    "LogicalAnd": lambda x, y: bool(x and y),
    "LogicalOr": lambda x, y: bool(x or y),
    "LogicalNot": operator.not_,
}


def attempt(function: Callable[..., Any] | None, numbers: Sequence[Number]) -> Any:
    """The function's result, or None if Python raises or the result is too large."""
    try:
        result = function(*numbers) if function else None
        if isinstance(result, Symbolic):
            is_small = abs(result.hint) < 2**63 and sum(map(len, result.terms)) <= _MOST_FACTORS
            result = result if is_small else int(result)
        if isinstance(result, int):
            float(hint_of(result))  # Whole numbers may not outgrow float64.
    except (ArithmeticError, TypeError, ValueError):
        return None
    return result
