"""Numbers that have no dtype yet: literals, bare inputs, and what is computed from those alone."""

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from compiler.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT32, INT64, DType
from compiler.errors import ProgramError, quoted
from compiler.frontend.builder import carry
from compiler.ir.value import Number, Value, const, node
from compiler.request import NumberKind

_ALONE = {"int": INT32, "float": FLOAT32, "complex": COMPLEX64}
_WIDEST = {"int": INT64, "float": FLOAT64, "complex": COMPLEX128}


class Untyped(NamedTuple):
    """A literal (`number`), a bare input (`position`), or a formula of such.

    A formula is kept in both of the types that it may be computed in.
    """

    kind: NumberKind
    number: Number | None = None
    position: int | None = None
    as_float: Value | None = None
    as_integer: Value | None = None
    # The request's default dtype, which a bare input takes when nothing else gives it one.
    default: DType | None = None

    @classmethod
    def literal(cls, number: Number) -> "Untyped":
        if isinstance(number, int):
            return cls("int", number)
        return cls("float" if isinstance(number, float) else "complex", number)

    @property
    def dtype_alone(self) -> DType:
        return self.default or _ALONE[self.kind]

    @property
    def widest(self) -> DType:
        return _WIDEST[self.kind]

    def typed(self, dtype: DType) -> Value:
        if self.number is not None:
            return node("literal", dtype, (), _fitted(self.number, dtype))
        if self.kind == "complex" and dtype.kind != "complex":
            raise ProgramError(f"a complex number does not fit {dtype}: cast the other operand")
        if self.position is not None:
            return node("number", dtype, (), self.position)
        formula = self.as_float if dtype.kind in ("float", "complex") else self.as_integer
        if formula is None:
            raise ProgramError(
                f"a number that may have a fraction does not fit {dtype}: use a cast"
            )
        return carry(formula, dtype)


def _fitted(number: Any, dtype: DType) -> Value:
    """The constant that stands for a literal: in float32, if `dtype` is a half."""
    if dtype.kind in ("float", "complex"):
        wide = complex(number)
        parts = [const(part, dtype.carrier.part).number for part in (wide.real, wide.imag)]
        overflows = cmath.isfinite(wide) and not cmath.isfinite(complex(*parts))
        if not overflows and (dtype.kind == "complex" or not isinstance(number, complex)):
            return const(wide if dtype.kind == "complex" else wide.real, dtype.carrier)
    elif not isinstance(number, complex) and dtype.min <= number <= dtype.max and number % 1 == 0:
        return const(number, dtype)
    raise ProgramError(
        f"{quoted(number)} does not fit {dtype}: cast the other operand to a type that holds it"
    )


def _power(base: Any, exponent: Any) -> Number:
    if isinstance(base, complex) or isinstance(exponent, complex):
        raise ValueError
    approximate = math.pow(base, exponent)
    exact = isinstance(base, int) and isinstance(exponent, int) and exponent >= 0
    return base**exponent if exact else approximate


def _shift_left(number: int, count: int) -> int:
    if count > 1024:
        raise OverflowError
    return number << count


_FOLDS: dict[str, Callable[..., Any]] = {
    "Identity": operator.pos,
    "Neg": operator.neg,
    "Abs": abs,
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "RealDiv": operator.truediv,
    "Pow": _power,
}
_INTEGER_FOLDS: dict[str, Callable[..., Any]] = {
    **_FOLDS,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Invert": operator.invert,
    "LeftShift": _shift_left,
    "RightShift": operator.rshift,
}


def fold(op: str, operands: list[Untyped]) -> Untyped | None:
    """An operator on literals, so that the result can be checked against the type it meets.

    Whole numbers stay exact. What this declines is computed by the op itself, in float64.
    """
    folds = _INTEGER_FOLDS if all(x.kind == "int" for x in operands) else _FOLDS
    if op not in folds or any(x.number is None for x in operands):
        return None
    try:
        result = folds[op](*(x.number for x in operands))
        complex(result)  # Whole numbers may not outgrow float64.
    except (ArithmeticError, ValueError):
        return None
    return Untyped.literal(result)
