"""Arithmetic on positions and lengths, each of which is a size or an int64 scalar.

What the intervals of the operands settle is left out, so `min(i, n)` is just `i` in a loop to `n`.
"""

import math
import operator

from compiler.dtypes import INT64, UINT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.conversion import describe
from compiler.frontend.arrays.python_numbers import interval_of
from compiler.frontend.arrays.untyped import Untyped, kind_of, typed
from compiler.frontend.builder import implicit_cast
from compiler.frontend.known import is_within_reach, scalars
from compiler.frontend.tracing import op
from compiler.ir.hlo.tensor import count
from compiler.ir.linear import Linear, linear
from compiler.ir.sizes import largest, smallest, surely_at_most
from compiler.ir.value import Value

Integer = int | Value

_MEANINGS = {"AddV2": "add", "Sub": "sub", "Neg": "neg", "Mul": "mul", "Identity": "same"}
_COMPARISONS = {
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
}


def at_run_time(x: object) -> Value | None:
    """An integer scalar as int64 if only a run can tell it, and otherwise None."""
    formula = x.formula if isinstance(x, Untyped) else x
    if not isinstance(formula, Value) or formula.shape or is_within_reach(formula, scalars):
        return None
    if not isinstance(x, Value | Untyped) or kind_of(x) != "int":
        raise ProgramError(f"a whole number is needed here, not {describe(x)}")
    return as_int64(x) if isinstance(x, Value) else typed(x, INT64)


def as_int64(index: Value) -> Value:
    """Indices as int64. A huge unsigned one stays out of range, and does not wrap to a negative."""
    return implicit_cast(op("Minimum", index, INT64.max) if index.dtype is UINT64 else index, INT64)


def as_scalar(x: Integer) -> Value:
    return x if isinstance(x, Value) else count(x)


def extremes(x: Integer) -> tuple[int, int]:
    """The least and the most that `x` can be."""
    return interval_of(x)[:2] if isinstance(x, Value) else (x, x)


def plus(x: Integer, y: Integer) -> Integer:
    if not (isinstance(x, Value) or isinstance(y, Value)):
        return x + y
    return x if _is(y, 0) else y if _is(x, 0) else op("AddV2", as_scalar(x), as_scalar(y))


def minus(x: Integer, y: Integer) -> Integer:
    if not (form := _form(x).plus(_form(y), -1)).terms:
        return form.offset
    return x if _is(y, 0) else op("Sub", as_scalar(x), as_scalar(y))


def times(x: Integer, y: Integer) -> Integer:
    if not (isinstance(x, Value) or isinstance(y, Value)):
        return x * y
    return x if _is(y, 1) else y if _is(x, 1) else op("Mul", as_scalar(x), as_scalar(y))


def divided_up(x: Integer, divisor: int) -> Integer:
    """The quotient of a number that is not negative, rounded up."""
    x = plus(x, divisor - 1)
    if not isinstance(x, Value):
        return x // divisor
    return x if divisor == 1 else op("FloorDiv", x, divisor)


def lesser(x: Integer, y: Integer) -> Integer:
    if not (isinstance(x, Value) or isinstance(y, Value)):
        return smallest(x, y)
    if surely_at_most(most_between(y, x), 0):
        return x
    return y if surely_at_most(most_between(x, y), 0) else op("Minimum", as_scalar(x), as_scalar(y))


def greater(x: Integer, y: Integer) -> Integer:
    if not (isinstance(x, Value) or isinstance(y, Value)):
        return largest(x, y)
    if surely_at_most(most_between(y, x), 0):
        return y
    return x if surely_at_most(most_between(x, y), 0) else op("Maximum", as_scalar(x), as_scalar(y))


def is_below(x: Integer, y: Integer) -> bool | Value:
    if not (isinstance(x, Value) or isinstance(y, Value)):
        return x < y
    answer = op("Less", as_scalar(x), as_scalar(y))
    return answer if (settled := compared(answer)) is None else settled


def most_between(start: Integer, stop: Integer) -> int:
    """The most that `stop - start` can be, once the terms that the two share have cancelled."""
    return smallest(
        extremes(stop)[1] - extremes(start)[0], _most(_form(stop).plus(_form(start), -1), 2)
    )


def _most(form: Linear, depth: int) -> int:
    """An upper bound on a linear form, which looks into a minimum or a maximum to this depth."""
    for term, factor in form.terms.items() if depth else ():
        if (term.op, factor) in (("Minimum", 1), ("Maximum", -1)):
            rest = form.plus(Linear({term: factor}), -1)
            return smallest(*(_most(rest.plus(_form(x), factor), depth - 1) for x in term.args))
    return form.offset + sum(extremes(x)[factor > 0] * factor for x, factor in form.terms.items())


def _form(x: Integer) -> Linear:
    if not isinstance(x, Value):
        return Linear({}, x)
    return Linear({x: 1}) if interval_of(x).may_wrap else linear(x, _meaning)


def _meaning(value: Value) -> str | int | None:
    if value.op in _MEANINGS:
        return _MEANINGS[value.op]
    least, most = extremes(value) if value.op in ("literal", "count", "number", "input") else (0, 1)
    return least if least == most else None


def _is(x: Integer, number: int) -> bool:
    return isinstance(x, int) and x == number


def compared(condition: Value) -> bool | None:
    """The result of a comparison of integers, if their intervals settle it."""
    name = condition.op
    if name in _COMPARISONS:
        left, right = map(_beside_infinity, condition.args)
        if left is not None and right is not None and left != right:
            return bool(_COMPARISONS[name](left, right))
    if name not in (*_COMPARISONS, "Equal", "NotEqual") or condition.args[0].dtype is not INT64:
        return None
    x, y = condition.args
    if interval_of(x).is_from_data or interval_of(y).is_from_data:
        return None  # The interval of a loop's state is only assumed while its body is traced.
    least, most = -most_between(x, y), most_between(y, x)
    if name in _COMPARISONS:
        answers = {_COMPARISONS[name](end, 0) for end in (least, most)}
        return answers.pop() if len(answers) == 1 else None
    return name == "NotEqual" if least > 0 or most < 0 else None


def _beside_infinity(x: Value) -> float | None:
    """A stand-in for comparing with infinity: an infinite literal itself, or 0 for an integer."""
    if x.op == "literal" and x.dtype.kind == "float" and math.isinf(x.attr.number.real):
        return float(x.attr.number.real)
    return 0 if x.op == "implicit_cast" and x.args[0].dtype.is_integer else None
