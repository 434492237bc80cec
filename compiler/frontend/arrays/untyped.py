"""Numbers that have no dtype yet: literals, sizes, bare inputs, and formulas of those alone.

A literal is a Python number, a size is a `Count` or a `Symbolic`, and the others are `Untyped`. As
in NumPy, such a weak number takes the dtype of the tensor that it meets.
"""

import cmath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from compiler.dtypes import (
    BOOLEAN,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
)
from compiler.errors import ProgramError, quoted
from compiler.frontend.arrays.python_numbers import fold, interval_of
from compiler.frontend.builder import implicit_cast
from compiler.frontend.counts import as_count, as_size, is_count
from compiler.frontend.extents import Extent
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import Symbolic
from compiler.ir.value import Number, Value, const, node
from compiler.request import NumberKind, Shape

KINDS: tuple[NumberKind, ...] = ("bool", "int", "float", "complex")
WIDEST = {"bool": BOOLEAN, "int": INT64, "float": FLOAT64, "complex": COMPLEX128}
_NARROW = {"bool": BOOLEAN, "int": INT32, "float": FLOAT32, "complex": COMPLEX64}

# In float64 these ops lose no more than a rounding, so their float form can be computed from the
# operands' float forms.
_NEVER_CANCEL = frozenset(
    {"Identity", "Neg", "Abs", "Mul", "Square", "Pow", "Maximum", "Minimum", "SelectV2"}
)
_SMALL_LITERAL = 2**32


@dataclass(frozen=True, eq=False, slots=True)
class Untyped:
    """A formula in float64 or complex128, and if it is whole, in int64 too."""

    kind: NumberKind
    as_float: Value
    as_integer: Value | None = None
    # The request's default dtype, which the number takes if it never meets a tensor.
    default: DType | None = None

    @classmethod
    def bare(cls, position: int, kind: NumberKind) -> "Untyped":
        as_float = node("number", COMPLEX128 if kind == "complex" else FLOAT64, (), position)
        as_integer = node("number", INT64, (), position) if kind == "int" else None
        return cls(kind, as_float, as_integer, current().default)

    @classmethod
    def whole(cls, value: Value) -> "Untyped":
        return cls("int", implicit_cast(value, FLOAT64), value)

    @property
    def shape(self) -> Shape:
        return self.as_float.shape

    @property
    def is_exact(self) -> bool:
        """Whether the int64 is the number itself, and so cannot have wrapped."""
        return self.as_integer is not None and self.as_float is implicit_cast(
            self.as_integer, FLOAT64
        )

    @property
    def formula(self) -> Value:
        return self.as_float if self.as_integer is None else self.as_integer


Weak = Number | Untyped
Operand = Value | Weak


def is_number(x: object) -> TypeGuard[Number]:
    """Whether it is a literal or a size."""
    return isinstance(x, int | float | complex | Symbolic)


def is_operand(x: object) -> TypeGuard[Operand]:
    return isinstance(x, Value | Untyped) or is_number(x)


def shape_of(x: Operand) -> Shape:
    return x.shape if isinstance(x, Value | Untyped) else ()


def kind_of(x: Operand | DType) -> NumberKind:
    if isinstance(x, Untyped):
        return x.kind
    if isinstance(x, Value | DType):
        dtype = x.dtype if isinstance(x, Value) else x
        return "int" if dtype.kind in ("signed", "unsigned") else dtype.kind
    if isinstance(x, int | Symbolic):
        return "bool" if isinstance(x, bool) else "int"
    return "float" if isinstance(x, float) else "complex"


def highest_kind(operands: Sequence[Operand]) -> NumberKind:
    return max(map(kind_of, operands), key=KINDS.index)


def dtype_alone(x: Weak) -> DType:
    """The dtype of a number that never meets a tensor."""
    if (
        isinstance(x, Untyped)
        and x.default
        and KINDS.index(kind_of(x.default)) >= KINDS.index(x.kind)
    ):
        return x.default
    kind = kind_of(x)
    if isinstance(x, Untyped) and x.as_integer is not None:
        interval = interval_of(x.as_integer, reads_inputs=True)
        if interval.is_from_data or interval.may_wrap:
            return INT64
    return (WIDEST if kind != "int" and current().has_doubles else _NARROW)[kind]


def settled(x: Operand) -> Value:
    """A tensor as it is, and a number in the dtype that it takes alone."""
    return x if isinstance(x, Value) else typed(x, dtype_alone(x))


def widest(x: Operand) -> Value:
    """A tensor as it is, and a number as NumPy makes an array of it."""
    if isinstance(x, Value):
        return x
    return typed(x, UINT64 if type(x) is int and x > INT64.max else WIDEST[kind_of(x)])


def typed(x: Operand, dtype: DType) -> Value:
    """A number in a dtype, which it must fit. A tensor is cast implicitly."""
    if isinstance(x, Value):
        if x.dtype.kind == "complex" and dtype.kind != "complex":
            raise ProgramError(f"real numbers are needed here, not {x.dtype}")
        return implicit_cast(x, dtype)
    if is_count(x):
        if kind_of(dtype) in ("bool", "int") and dtype is not INT64:
            _check_range(x, x, dtype)
        return current().builder.size(as_size(x), dtype)
    if not isinstance(x, Untyped):
        return node("literal", dtype, (), _fitted(x, dtype))
    if x.kind == "complex" and dtype.kind != "complex":
        raise ProgramError(f"a complex number does not fit {dtype}: cast the other operand")
    formula = x.formula
    if formula.op == "number":
        return node("number", dtype, (), formula.attr)
    if formula.op == "SelectV2" and all(
        y.op == "literal" and not y.attr.args for y in formula.args[1:]
    ):
        choices = [typed(y.attr.number, dtype) for y in formula.args[1:]]
        return op("SelectV2", formula.args[0], *choices)
    if dtype.kind in ("float", "complex"):
        return implicit_cast(x.as_float, dtype)
    if x.as_integer is None:
        why = "outgrows int64" if x.kind == "int" else "may have a fraction"
        raise ProgramError(f"a number that {why} does not fit {dtype}: use a cast")
    return implicit_cast(_checked_integer(x, x.as_integer, dtype), dtype)


def _checked_integer(x: Untyped, whole: Value, dtype: DType) -> Value:
    """The number in int64, with a check at run time unless it surely fits the dtype."""
    builder, (least, most, may_wrap, is_from_data) = current().builder, interval_of(whole, True)
    if may_wrap and not x.is_exact:
        error = op("Abs", op("Sub", x.as_float, implicit_cast(whole, FLOAT64)))
        is_near = op("Less", error, op("AddV2", op("Mul", op("Abs", x.as_float), 2.0**-40), 0.5))
        whole = builder.check(whole, op("LogicalNot", is_near), "a whole number outgrows int64")
    if not is_from_data and least == most:
        _check_range(least, most, dtype)
    tests = [op("Less", whole, int(dtype.min))] if least < dtype.min else []
    tests += [op("Greater", whole, int(dtype.max))] if most > dtype.max else []
    for is_outside in tests:
        whole = builder.check(whole, is_outside, f"a whole number does not fit {dtype}")
    return whole


def size_as_number(size: Any) -> Weak:
    """A size as the text sees it: a count or, if only a run can tell, a formula."""
    return Untyped.whole(size.length) if isinstance(size, Extent) else as_count(size)


def _check_range(least: int, most: int, dtype: DType) -> None:
    if least < dtype.min or most > dtype.max:
        raise _misfit(least if least < dtype.min else most, dtype)


def _misfit(number: Number, dtype: DType) -> ProgramError:
    return ProgramError(
        f"{quoted(number)} does not fit {dtype}: cast the other operand to a type that holds it"
    )


def _fitted(number: Any, dtype: DType) -> Value:
    """The constant that stands for a literal: in float32, if `dtype` is a half."""
    if dtype.kind in ("float", "complex"):
        wide = complex(number)
        is_large = max(abs(wide.real), abs(wide.imag)) > FLOAT32.largest and cmath.isfinite(wide)
        parts = (const(part, dtype.carrier.part).number for part in (wide.real, wide.imag))
        overflows = is_large and not cmath.isfinite(complex(*parts))
        if not overflows and (dtype.kind == "complex" or not isinstance(number, complex)):
            return const(wide if dtype.kind == "complex" else wide.real, dtype.carrier)
    elif not isinstance(number, complex) and dtype.min <= number <= dtype.max and number % 1 == 0:
        return const(number, dtype)
    raise _misfit(number, dtype)


def on_numbers(
    name: str, compute: Callable[..., Value], dtype: DType, numbers: Sequence[Weak]
) -> Operand:
    """The op `name` on untyped numbers alone. Its result is untyped too, or a bool.

    `compute` builds the op, and `dtype` is the widest of the kind that it is computed in.
    """
    literals = [x for x in numbers if is_number(x)]
    if len(literals) == len(numbers) and (folded := fold(name, literals)) is not None:
        return folded
    default = next((x.default for x in numbers if isinstance(x, Untyped) and x.default), None)
    is_shifted = name in ("AddV2", "Sub") and any(
        is_count(x) or (isinstance(x, int) and abs(x) < _SMALL_LITERAL) for x in literals
    )
    if dtype is INT64 and (name in _NEVER_CANCEL or is_shifted):
        integers = [unchecked_integer(x) for x in numbers]
        as_integer = None if any(x is None for x in integers) else compute(*integers)
        if as_integer is not None and _stays_whole(as_integer):
            return Untyped("int", implicit_cast(as_integer, FLOAT64), as_integer, default)
        return Untyped("int", compute(*[typed(x, FLOAT64) for x in numbers]), as_integer, default)
    result = compute(*[typed(x, dtype) for x in numbers])
    if result.dtype is BOOLEAN:
        current().python_bools.update([result] * (not result.shape))
        return result
    if result.dtype.is_integer:
        as_float = implicit_cast(result, FLOAT64)
        if name in ("AddV2", "Sub", "LeftShift") and not _stays_whole(result):
            as_float = _unless_wrapped(as_float, name, *[typed(x, FLOAT64) for x in numbers])
        return Untyped("int", as_float, implicit_cast(result, INT64), default)
    return Untyped(kind_of(result), result, None, default)


def _stays_whole(result: Value) -> bool:
    """Whether a formula of loops' counters and state surely fits int64."""
    return bool(current().builder.ranges) and not interval_of(result).may_wrap


def _unless_wrapped(exact: Value, name: str, x: Value, y: Value) -> Value:
    """The exact result as a float or, where int64 has wrapped, the op's result in float64."""
    rounded = op("Mul", x, op("Pow", 2.0, y)) if name == "LeftShift" else op(name, x, y)
    return op("SelectV2", op("GreaterEqual", op("Abs", rounded), 2.0**63), rounded, exact)


def unchecked_integer(x: Weak) -> Value | None:
    """A whole number in int64, whose range is checked only if it is ever used as an integer."""
    if isinstance(x, Untyped):
        return x.as_integer
    return None if isinstance(x, int) and not INT64.min <= x <= INT64.max else typed(x, INT64)
