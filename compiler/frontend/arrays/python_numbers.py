"""Python's numbers, which never wrap: folding literals, and checking that formulas fit int64."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, INT64, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.counts import as_count, is_count
from compiler.frontend.arrays.tracing import current
from compiler.frontend.known import DependsOnData, known, scalars
from compiler.frontend.whole_numbers import OPERATORS, WHOLE_NUMBER_OPS, attempt
from compiler.ir.rewrite import walk
from compiler.ir.sizes import is_size, largest, smallest
from compiler.ir.value import Number, Value

Bounds = tuple[int, int]

_CONVERSIONS = ("carry", "Cast")
_MONOTONIC = frozenset({"Identity", "Neg", "AddV2", "Sub", "Mul", "Maximum", "Minimum", "carry"})


def fold(op: str, numbers: Sequence[Number]) -> Number | None:
    """An op on literals and sizes, as Python computes it, or None to leave it to the kernel."""
    whole = all(map(is_size, numbers))
    has_size = any(map(is_count, numbers))
    if has_size and (not whole or op == "RealDiv" or (op == "Pow" and numbers[1] < 0)):  # type: ignore[operator]
        return None  # The size stays an argument of the kernel.
    folded: Number | None = attempt((WHOLE_NUMBER_OPS if whole else OPERATORS).get(op), numbers)
    is_size_still = has_size and type(folded) is int and abs(folded) < 2**63
    return as_count(folded) if is_size_still else folded  # type: ignore[arg-type]


def value_of(formula: Value, what: str) -> Any:
    """The value of a formula of Python's numbers, in which no whole number may overflow.

    `what` says, for an error, what it is needed as.
    """
    result = known(formula, what, scalars)

    def parts(value: Value) -> Sequence[Value]:
        is_python = value.op not in _CONVERSIONS or value.args[0].dtype.bits == 64
        return value.args if is_python else ()

    steps = walk([formula], children=parts)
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
            _check_fit(end, value.dtype)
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
    function = WHOLE_NUMBER_OPS["Identity" if name == "carry" else name]
    corners = [attempt(function, corner) for corner in itertools.product(*operands)]
    if any(corner is None for corner in corners):
        raise ProgramError("whole numbers outgrow 64 bits here: write one of them as a float")
    return smallest(*corners), largest(*corners)
