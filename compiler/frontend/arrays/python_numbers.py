"""Python's numbers, which never wrap: folding literals, and checking that formulas fit int64."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from compiler.dtypes import BOOLEAN, INT64, DType
from compiler.errors import ProgramError
from compiler.frontend.counts import as_count, is_count
from compiler.frontend.known import given_scalars, is_within_reach, known, scalars
from compiler.frontend.readings import current_readings
from compiler.frontend.tracing import current
from compiler.frontend.whole_numbers import OPERATORS, WHOLE_NUMBER_OPS, attempt
from compiler.ir.rewrite import walk
from compiler.ir.sizes import is_size, largest, smallest
from compiler.ir.value import Number, Value

Bounds = tuple[int, int]

_CONVERSIONS = ("implicit_cast", "Cast")
# These ops have their extremes at the ends of their operands' intervals. For `Abs` and `Square`
# that holds only if the interval has one sign.
_MONOTONIC = frozenset("Identity Neg AddV2 Sub Mul Maximum Minimum Abs Square Invert".split())
_GROWING = ("Pow", "LeftShift")
_WITH_RULES = _MONOTONIC | {
    *_CONVERSIONS,
    *_GROWING,
    *("FloorDiv", "FloorMod", "RightShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}


def fold(op: str, numbers: Sequence[Number]) -> Number | None:
    """An op on literals and sizes, as Python computes it, or None to leave it to the kernel."""
    whole = all(map(is_size, numbers))
    has_size = any(map(is_count, numbers))
    if has_size and (not whole or op == "RealDiv" or (op == "Pow" and numbers[1] < 0)):  # type: ignore[operator]
        return None  # The size stays an argument of the kernel.
    folded: Number | None = attempt((WHOLE_NUMBER_OPS if whole else OPERATORS).get(op), numbers)
    is_size_still = has_size and type(folded) is int and abs(folded) < 2**63
    return as_count(folded) if is_size_still else folded  # type: ignore[arg-type]


def formula_value(formula: Value, what: str) -> Any:
    """The value of a formula of Python's numbers. Raises if a whole number in it overflows.

    `what` says, for an error, what the value is needed as.
    """
    result = known(formula, what, scalars)

    def parts(value: Value) -> Sequence[Value]:
        is_python = value.op not in _CONVERSIONS or value.args[0].dtype.bits == 64
        return value.args if is_python else ()

    steps = walk([formula], current_readings() or (), parts)
    current().spend(len(steps))
    for step in steps:
        if step.dtype is INT64 and (step.op in _CONVERSIONS or step.op in WHOLE_NUMBER_OPS):
            numbers = [known(x, what, scalars) for x in step.args]
            exact = attempt(WHOLE_NUMBER_OPS.get(step.op, _whole_part), numbers)
            if exact is None:
                raise ProgramError(f"{what} cannot be worked out: {step.op} has no result in int64")
            if not is_size(exact):
                raise ProgramError("a negative power has a fraction: write the base as a float")
            _check_fit(exact, INT64)
    return result


def _whole_part(number: Any) -> Any:
    return number if is_size(number) else math.trunc(number)


def _check_fit(number: int, dtype: DType) -> None:
    if not dtype.min <= number <= dtype.max:
        raise ProgramError(f"whole numbers reach {number:.6g} here, which does not fit {dtype}")


class Interval(NamedTuple):
    """The range of values that an integer formula can have."""

    least: int
    most: int
    # Whether a step in int64 may have wrapped, where Python's integers would not have.
    may_wrap: bool = False
    # Whether it comes from an array's values, or from the state of a loop or a branch.
    is_from_data: bool = False


def interval_of(root: Value, reads_inputs: bool = False) -> Interval:
    """The interval of an integer formula.

    With `reads_inputs`, the plan is tied to the values of the scalar inputs in the formula. If
    every step is known and one of them does not fit its dtype, this raises.
    """
    tracing = current()
    ranges = tracing.builder.ranges

    def parts(value: Value) -> Sequence[Value]:
        if value in ranges or not value.dtype.is_integer:
            return ()
        if value.op in ("SelectV2", "check", "bounded", "trim"):
            return value.args[1:] if value.op == "SelectV2" else value.args[:1]
        is_whole = value.op in _WITH_RULES and all(x.dtype.is_integer for x in value.args)
        return value.args if is_whole else ()

    order = walk([root], children=parts)
    tracing.spend(len(order))
    found: dict[Value, Interval] = {}
    for value in order:
        if value in ranges:
            found[value] = Interval(*ranges[value], is_from_data=value not in tracing.counters)
            continue
        operands = [found[x] for x in parts(value)]
        ends = _bounds(value, [x[:2] for x in operands]) or _value(value, reads_inputs)
        may_wrap = value.op != "check" and any(x.may_wrap for x in operands)
        is_from_data = ends is None or any(x.is_from_data for x in operands)
        dtype = value.dtype
        if ends and not (dtype.min <= ends[0] and ends[1] <= dtype.max):
            if not is_from_data and all(x.least == x.most for x in operands):
                _check_fit(ends[0], dtype)
            ends, may_wrap = None, True
        may_wrap |= (ends is None and value.op in _GROWING) or value in tracing.wrapping
        least, most = (dtype.min, dtype.max) if ends is None or may_wrap else ends
        found[value] = Interval(least, most, may_wrap and dtype is INT64, is_from_data)
    return found[root]


def _value(value: Value, reads_inputs: bool) -> Bounds | None:
    if not is_within_reach(value, scalars if reads_inputs else given_scalars):
        return None
    exact: Any = formula_value(value, "the range of this whole number")
    return exact, exact


def _bounds(value: Value, operands: list[Bounds]) -> Bounds | None:
    """The interval of an op's result from those of its operands, or None if there is no rule."""
    name = value.op
    if name in ("literal", "count"):
        return (value.attr if name == "count" else value.attr.number,) * 2
    if name in _CONVERSIONS and value.args[0].dtype is BOOLEAN:
        return 0, 1
    if name in ("ArgMax", "ArgMin"):
        shape, axis = value.args[0].shape, dict(value.attr)["axis"]
        return 0, (math.prod(shape) if axis is None else shape[axis]) - 1
    if not operands:
        return None
    (least, most), (last_least, last_most) = operands[0], operands[-1]
    if name in ("check", "bounded", "trim", *_CONVERSIONS):
        return least, most
    if name == "SelectV2":
        return smallest(least, last_least), largest(most, last_most)
    is_exact = least == most and last_least == last_most
    if name == "FloorMod" and last_least > 0 and not is_exact:
        return 0, last_most - 1
    if name == "BitwiseAnd" and not is_exact and (masks := [x for low, x in operands if low >= 0]):
        return 0, smallest(*masks)
    if name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor") and not is_exact:
        reach = 1 << largest(most, last_most, -1 - least, -1 - last_least).bit_length()
        return (0 if least >= 0 and last_least >= 0 else -reach), reach - 1
    if name in ("Abs", "Square") and least < 0 < most:
        operands = [(0, largest(-least, most))]
    elif not (
        is_exact
        or name in _MONOTONIC
        or (name in ("FloorDiv", "RightShift") and last_least >= (name == "FloorDiv"))
        or (name in ("Pow", "LeftShift") and least >= 0 and last_least >= 0 and last_most < 64)
    ):
        return None
    corners = [attempt(WHOLE_NUMBER_OPS[name], x) for x in itertools.product(*operands)]
    return (smallest(*corners), largest(*corners)) if all(map(is_size, corners)) else None
