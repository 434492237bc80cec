"""NumPy's elementwise functions that are not universal functions."""

import functools
import math
from typing import Any

from compiler.dtypes import BOOLEAN
from compiler.errors import ProgramError, quoted
from compiler.frontend.arrays import conversion
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Arrays,
    FixedInt,
    Flag,
    Type,
    Word,
)
from compiler.frontend.arrays.conversion import as_operand, truth
from compiler.frontend.arrays.indexing import get_item
from compiler.frontend.arrays.masks import nonzero
from compiler.frontend.arrays.promotion import inexact, is_inexact, is_same_kind, result_type
from compiler.frontend.arrays.untyped import Operand, kind_of, on_numbers, shape_of, typed, widest
from compiler.frontend.builder import implicit_cast
from compiler.frontend.extents import bound_of, is_bounded, storage
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.table import function
from compiler.frontend.functions.tensorflow import op_function
from compiler.frontend.functions.ufuncs import (
    UFUNCS,
    absolute,
    add,
    divide,
    equal,
    logical_and,
    logical_or,
    multiply,
    subtract,
)
from compiler.frontend.tensors import broadcast_to
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value


@function("np.where", elementwise=True)
def _where(
    condition: AnyOperand, x: AnyOperand | None = None, y: AnyOperand | None = None
) -> object:
    if x is None and y is None:
        return nonzero(widest(condition))
    if x is None or y is None:
        raise ProgramError("where takes both of x and y, or neither")
    return where(condition, x, y)


def where(condition: Operand, x: Operand, y: Operand) -> Operand:
    choose, dtype = functools.partial(op, "SelectV2", truth(condition)), result_type([x, y])
    if isinstance(x, Value) or isinstance(y, Value) or dtype is BOOLEAN:
        return choose(typed(x, dtype), typed(y, dtype))
    return on_numbers("SelectV2", choose, dtype, [x, y])


@function("np.select")
def select(condlist: Arrays, choicelist: list[Any], default: AnyOperand = 0) -> Operand:
    if not isinstance(choicelist, list | tuple) or len(choicelist) != len(condlist):
        raise ProgramError("select needs a list with one choice for each condition")
    choices = [*map(as_operand, choicelist)]
    dtype = result_type([*choices, default])
    result = typed(default, dtype)
    for condition, chosen in zip(condlist[::-1], choices[::-1], strict=True):
        result = op("SelectV2", condition, typed(chosen, dtype), result)
    return result


@function("np.clip", elementwise=True)
def clip(
    a: AnyOperand,
    a_min: AnyOperand | None = None,
    a_max: AnyOperand | None = None,
    *,
    min: AnyOperand | None = None,
    max: AnyOperand | None = None,
) -> Operand:
    """If the limits cross, the upper one wins. The op ClipByValue takes the lower one."""
    least, most = a_min if min is None else min, a_max if max is None else max
    if isinstance(a, Value):
        if a.dtype.is_integer:
            least = None if type(least) is int and least <= a.dtype.min else least
            most = None if type(most) is int and most >= a.dtype.max else most
        a = implicit_cast(a, result_type([x for x in (a, least, most) if x is not None]))
    a = a if least is None else ufuncs.maximum(a, least)
    return a if most is None else ufuncs.minimum(a, most)


@function("np.round np.around", elementwise=True)
def round_to(a: AnyOperand, decimals: FixedInt = 0) -> Operand:
    if kind_of(a) == "int" and decimals >= 0:
        return a
    if decimals == 0:
        return ufuncs.rint(a)
    if abs(decimals) > 308:
        raise ProgramError("round's decimals must be from -308 to 308")
    forth, back = (multiply, divide) if decimals > 0 else (divide, multiply)
    factor = 10.0 ** abs(decimals)
    result = back(ufuncs.rint(forth(a, factor)), factor)
    return conversion.astype(result, widest(a).dtype) if kind_of(a) == "int" else result


@function("np.astype", elementwise=True)
def astype(
    x: AnyOperand,
    dtype: Type | None = None,
    *,
    order: Word = "K",
    copy: Flag = True,
    **attrs: object,
) -> object:
    """With `to=` it is the op Cast."""
    if dtype is None:
        return op_function("Cast")([x], attrs)
    if attrs:
        raise ProgramError(f"astype has no argument {quoted(next(iter(attrs)))}")
    if order != "K" and not copy:
        raise ProgramError("whether astype copies for an order is not known: leave out copy=False")
    return conversion.astype(x, dtype)


@function("np.copy", elementwise=True)
def copy(a: AnyOperand, order: Word = "K") -> Operand:
    return a


@function("np.real", elementwise=True)
def real(val: AnyOperand) -> Operand:
    return _part("Real", val) if kind_of(val) == "complex" else val


@function("np.imag", elementwise=True)
def imag(val: AnyOperand) -> Operand:
    if kind_of(val) == "complex":
        return _part("Imag", val)
    if isinstance(val, Value):
        return op("ZerosLike", val)
    zero = 0.0 if kind_of(val) == "float" else 0
    # An array of untyped numbers, such as `where(mask, 1, 2)`, keeps its shape.
    return where(equal(val, val), zero, zero) if shape_of(val) else zero


def _part(name: str, z: Operand) -> Operand:
    if isinstance(z, Value):
        return op(name, z)
    return on_numbers(name, functools.partial(op, name), result_type([z]), [z])


@function("np.angle", elementwise=True)
def angle(z: AnyOperand, deg: Flag = False) -> Operand:
    radians = _part("Angle", z) if kind_of(z) == "complex" else UFUNCS["arctan2"](0, z)
    return multiply(radians, 180 / math.pi) if deg else radians


@function("np.sinc", elementwise=True)
def sinc(x: AnyOperand) -> Operand:
    radians = multiply(math.pi, x)
    return where(equal(x, 0), 1.0, divide(UFUNCS["sin"](radians), radians))


@function("np.isreal", elementwise=True)
def isreal(x: AnyOperand) -> Operand:
    return equal(imag(x), 0)


@function("np.iscomplex", elementwise=True)
def iscomplex(x: AnyOperand) -> Operand:
    return ufuncs.not_equal(imag(x), 0)


@function("np.isposinf", elementwise=True)
def isposinf(x: AnyOperand) -> Operand:
    return equal(x, math.inf)


@function("np.isneginf", elementwise=True)
def isneginf(x: AnyOperand) -> Operand:
    return equal(x, -math.inf)


@function("np.isclose", elementwise=True)
def isclose(
    a: AnyOperand,
    b: AnyOperand,
    rtol: AnyOperand = 1e-5,
    atol: AnyOperand = 1e-8,
    equal_nan: Flag = False,
) -> Operand:
    b = inexact(b) if isinstance(b, Value) else multiply(b, 1.0)
    near = ufuncs.less_equal(absolute(subtract(a, b)), add(atol, multiply(rtol, absolute(b))))
    close = logical_or(logical_and(near, ufuncs.isfinite(b)), equal(a, b))
    return logical_or(close, logical_and(ufuncs.isnan(a), ufuncs.isnan(b))) if equal_nan else close


@function("np.nan_to_num", elementwise=True)
def nan_to_num(
    x: Array,
    *,
    nan: AnyOperand = 0.0,
    posinf: AnyOperand | None = None,
    neginf: AnyOperand | None = None,
) -> Value:
    if not is_inexact(x.dtype):
        return x
    if x.dtype.kind == "complex":
        parts = [op(part, x) for part in ("Real", "Imag")]
        return op("Complex", *[nan_to_num(y, nan=nan, posinf=posinf, neginf=neginf) for y in parts])
    # A half is computed in float32, where it may be finite and yet round to infinity.
    x = conversion.astype(x, x.dtype)
    highest = x.dtype.largest if posinf is None else posinf
    lowest = -x.dtype.largest if neginf is None else neginf
    result = op("SelectV2", op("IsNan", x), conversion.astype(nan, x.dtype), x)
    for infinity, instead in ((math.inf, highest), (-math.inf, lowest)):
        result = op(
            "SelectV2", op("Equal", x, infinity), conversion.astype(instead, x.dtype), result
        )
    return result


@function("np.divmod divmod", elementwise=True)
def divide_with_remainder(x1: AnyOperand, x2: AnyOperand) -> tuple[Operand, Operand]:
    return ufuncs.floor_divide(x1, x2), ufuncs.remainder(x1, x2)


@function("np.polyval")
def polyval(p: Array, x: AnyOperand) -> Operand:
    if len(p.shape) != 1:
        raise ProgramError(f"polyval's p must be a vector, not of shape {list(p.shape)}")
    if is_bounded(p) and not is_bounded(point := typed(x, result_type([p, x]))):
        builder, terms = current().builder, current().builder.packed(implicit_cast(p, point.dtype))

        def step(at: Value, total: Value) -> list[Value]:
            term = op("GatherV2", storage(terms), at, axis=0, mode="clip")
            return [widest(add(multiply(total, point), term))]

        length, first = builder.length_of(p.shape[0]), op("ZerosLike", point)
        return builder.loop(length, [first], step, bound_of(p.shape[0]))[0]
    current().spend(20 * p.shape[0])
    total: Operand = op("ZerosLike", widest(x))
    for at in range(p.shape[0]):
        total = add(multiply(total, x), as_operand(get_item(p, at)))
    return total


def in_place(result: Operand, like: Value, what: str, any_shape: bool = False) -> Value:
    """The result in the dtype and shape of `like`, as `like += ...` or `out=like` stores it."""
    value = result if isinstance(result, Value) else typed(result, result_type([like, result]))
    if not is_same_kind(value.dtype, like.dtype):
        raise ProgramError(
            f"{what} cannot store {value.dtype} in an array of {like.dtype}: "
            "give the result a name of its own, as in x = x + y"
        )
    if (
        not any_shape
        and (is_bounded(value) or is_bounded(like))
        and len(value.shape) == len(like.shape)
    ):
        value = broadcast_to(value, like.shape)
    elif not any_shape and value.shape != like.shape:
        raise ProgramError(
            f"{what} cannot store shape {list(value.shape)} in an array of {list(like.shape)}: "
            "give the result a name of its own, as in x = x + y"
        )
    return value if value.dtype is like.dtype else conversion.astype(value, like.dtype)
