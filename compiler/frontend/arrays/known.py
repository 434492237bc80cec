"""Numbers that are known when planning: literals, sizes, and formulas of those and of inputs.

What is worked out here decides shapes and checks ranges. Only literals' results reach a kernel.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.counts import as_count, is_count
from compiler.frontend.arrays.tracing import MustUnroll, current
from compiler.ir.rewrite import walk
from compiler.ir.sizes import Symbolic, hint_of, is_size, largest, smallest
from compiler.ir.value import Number, Value

Bounds = tuple[int, int]

# Past this many terms and factors, a formula of sizes is replaced by its value.
_MOST_FACTORS = 32


class DependsOnData(ProgramError):
    """A number that is needed when planning comes from an array's values."""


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


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, Symbolic) else number


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: function(*map(_plain, numbers))


_ANY_NUMBERS: dict[str, Callable[..., Any]] = {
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
_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    **_ANY_NUMBERS,
    "FloorDiv": operator.floordiv,
    "Maximum": largest,
    "Minimum": smallest,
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
# These may differ from a kernel's result in a last bit or a zero's sign, so they only decide.
_DECIDING: dict[str, Callable[..., Any]] = {
    "SelectV2": lambda condition, x, y: x if condition else y,
    "Maximum": max,
    "Minimum": min,
    "Square": lambda x: x * x,
    "Sqrt": math.sqrt,
    "Exp": math.exp,
    "Log": math.log,
    "Log2": math.log2,
    "Log10": math.log10,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Trunc": math.trunc,
    "Rint": round,
}
_MONOTONIC = frozenset({"Identity", "Neg", "AddV2", "Sub", "Mul", "Maximum", "Minimum", "carry"})


def fold(op: str, numbers: Sequence[Number]) -> Number | None:
    """An op on literals and sizes, as Python computes it, or None to leave it to the kernel."""
    whole = all(map(is_size, numbers))
    has_size = any(map(is_count, numbers))
    if has_size and (not whole or op == "RealDiv" or (op == "Pow" and numbers[1] < 0)):  # type: ignore[operator]
        return None  # The size stays an argument of the kernel.
    folded: Number | None = _attempt((_WHOLE_NUMBERS if whole else _ANY_NUMBERS).get(op), numbers)
    is_size_still = has_size and type(folded) is int and abs(folded) < 2**63
    return as_count(folded) if is_size_still else folded  # type: ignore[arg-type]


def _attempt(function: Callable[..., Any] | None, numbers: Sequence[Number]) -> Any:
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


def value_of(root: Value, what: str) -> Number:
    """A scalar's value. `what` says, for an error, what it is needed as."""
    tracing = current()
    order = walk([root], children=lambda x: () if x in tracing.loops else x.args)
    tracing.spend(len(order))
    unknown = DependsOnData(f"{what} must be known when planning, but depends on an array's values")
    if any(x.shape for x in order):
        raise unknown
    values: dict[Value, Any] = {}
    for value in order:
        if value in tracing.loops:
            raise MustUnroll(tracing.loops[value], f"{what} changes from trip to trip")
        if (result := _evaluated(value, [values[x] for x in value.args])) is None:
            raise ProgramError(
                f"{what} must be known when planning, but {value.op} gives no number then"
            )
        values[value] = result
    return values[root]  # type: ignore[no-any-return]


def _evaluated(value: Value, numbers: list[Any]) -> Any:
    match value.op:
        case "literal":
            result = None if value.attr.args else value.attr.number
        case "count":
            result = value.attr
        case "input" | "number":
            (result,) = current().inputs[value.attr].known()
        case "carry" | "Cast":
            result = numbers[0]
        case name:
            whole = _WHOLE_NUMBERS if all(map(is_size, numbers)) else _ANY_NUMBERS
            result = _attempt(whole.get(name) or _DECIDING.get(name), numbers)
            if name == "Pow" and value.dtype.is_integer and not is_size(result):
                raise ProgramError("a negative power has a fraction: write the base as a float")
    return None if result is None else _attempt(lambda x: _in_dtype(x, value.dtype), [result])


def _in_dtype(number: Any, dtype: DType) -> Any:
    if dtype is BOOLEAN:
        return bool(number)
    if not dtype.is_integer:
        return float(_plain(number))
    number = number if is_size(number) else int(number)
    if not dtype.min <= number <= dtype.max:
        raise _overflow(number, dtype)
    return number


def _overflow(number: int, dtype: DType) -> ProgramError:
    return ProgramError(f"whole numbers reach {number:.6g} here, which does not fit {dtype}")


def bounds_of(root: Value) -> Bounds | None:
    """The least and the most that an int64 formula can be, of which no step may overflow.

    None if it comes from an array's values, as `int(x.sum())` does.
    """
    tracing = current()

    def parts(value: Value) -> Sequence[Value]:
        if value.op == "SelectV2":
            return value.args[1:]
        is_whole = value not in tracing.loops and all(x.dtype.is_integer for x in value.args)
        return value.args if is_whole else ()

    order = walk([root], children=parts)
    tracing.spend(len(order))
    bounds: dict[Value, Bounds] = {}
    for value in order:
        found = _bounds(value, [bounds[x] for x in parts(value)])
        if found is None:
            try:
                exact: Any = value_of(value, "the range of this whole number")
            except DependsOnData:
                return None
            found = exact, exact
        for end in found:
            _in_dtype(end, value.dtype)
        bounds[value] = found
    return bounds[root]


def _bounds(value: Value, operands: list[Bounds]) -> Bounds | None:
    if value in current().trips:
        return 0, current().trips[value] - 1
    if value.op == "carry" and value.args[0].dtype is BOOLEAN:
        return 0, 1
    if not operands:
        return None
    name, (least, most), (last_least, last_most) = value.op, operands[0], operands[-1]
    if name == "SelectV2":
        return smallest(least, last_least), largest(most, last_most)
    if name == "FloorMod" and last_least > 0:
        return 0, last_most - 1
    if name == "BitwiseAnd" and last_least >= 0:
        return 0, last_most
    if name in ("Abs", "Square") and least < 0 < most:
        operands = [(0, largest(-least, most))]
    elif not (
        name in _MONOTONIC
        or name in ("Abs", "Square", "Invert")
        or (name == "FloorDiv" and last_least > 0)
        or (name in ("Pow", "LeftShift", "RightShift") and least >= 0 and last_least >= 0)
    ):
        return None
    function = _WHOLE_NUMBERS["Identity" if name == "carry" else name]
    corners = [_attempt(function, corner) for corner in itertools.product(*operands)]
    if any(corner is None for corner in corners):
        raise ProgramError("whole numbers outgrow 64 bits here: write one of them as a float")
    return smallest(*corners), largest(*corners)
