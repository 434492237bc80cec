"""Making tensors of what a text can write: numbers, lists of them, and tensors of other dtypes."""

from typing import Any

from compiler.dtypes import BOOLEAN, INT64, UINT64, DType
from compiler.errors import LimitError, ProgramError
from compiler.frontend.arrays.promotion import is_inexact, promoted, result_type
from compiler.frontend.arrays.untyped import (
    Operand,
    Untyped,
    dtype_alone,
    is_number,
    is_operand,
    kind_of,
    shape_of,
    typed,
    widest,
)
from compiler.frontend.counts import is_literal
from compiler.frontend.tensors import cast, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value
from compiler.request import Shape


def describe(x: object) -> str:
    """The kind of thing that `x` is, for a message. Its value may be huge, and is never shown."""
    if is_operand(x):
        if isinstance(x, Value) and x.shape:
            return f"an array of {x.dtype}"
        return "an array" if isinstance(x, Untyped) and x.shape else f"a number ({kind_of(x)})"
    words = {str: "text", tuple: "a tuple", list: "a list", DType: "a dtype", slice: "a slice"}
    other = getattr(x, "description", "a function or a module")
    return str(x) if x is None or x is ... else words.get(type(x), other)


def as_operand(x: object) -> Operand:
    if is_operand(x):
        return x
    if isinstance(x, list | tuple):
        return array(x)
    raise ProgramError(f"an array or a number is needed here, not {describe(x)}")


def as_tensor(x: object) -> Value:
    if isinstance(x, Value):
        return x
    operand = as_operand(x)
    if isinstance(operand, Untyped) and operand.shape:
        return typed(operand, dtype_alone(operand))
    return widest(operand)


def array(x: object, dtype: DType | None = None) -> Value:
    """A tensor from a number, a tensor or nested lists, as NumPy's `array` makes it."""
    if not isinstance(x, list | tuple):
        return widest(as_operand(x)) if dtype is None else astype(as_operand(x), dtype)
    current().need_shapes("a list")
    leaves, shape = _flattened(x)
    if all(map(is_literal, leaves)):
        natural = result_type(leaves or [0.0])
        if natural is INT64 and max(leaves) > INT64.max:
            natural = UINT64
        dtype = dtype or natural
        exact = dtype if natural.is_integer and dtype.is_integer else natural
        for extreme in (min(leaves), max(leaves)) if exact.is_integer else ():
            typed(extreme, exact)
        return astype(current().builder.constant(leaves, exact, shape), dtype)
    items = promoted(*[array(leaf, dtype) for leaf in leaves])
    if any(item.shape != items[0].shape for item in items):
        raise ProgramError("the items of a list must have one shape to make an array")
    return reshaped(op("Pack", *items), shape + items[0].shape)


def _flattened(nested: list[Any] | tuple[Any, ...]) -> tuple[list[Any], Shape]:
    """The items of evenly nested lists, and the lists' lengths."""
    items: list[Any] = [nested]
    shape: Shape = ()
    while items and all(isinstance(item, list | tuple) for item in items):
        if len(shape) == current().limits.rank:
            raise LimitError(f"lists are nested past the limit of rank {len(shape)}")
        if any(len(item) != len(items[0]) for item in items):
            raise ProgramError("nested lists must have equal lengths to make an array")
        shape += (len(items[0]),)
        current().spend(len(items) * shape[-1])
        items = [inner for item in items for inner in item]
    return items, shape


def astype(x: Operand, dtype: DType) -> Value:
    """An explicit conversion, which rounds. A whole number must fit an integer dtype."""
    if not isinstance(x, Value) and kind_of(x) == "int" and dtype.is_integer and not shape_of(x):
        return typed(x, dtype)
    source = x.as_float if isinstance(x, Untyped) and is_inexact(dtype) else widest(x)
    return cast(source, dtype)


def truth(x: Operand) -> Value:
    return typed(bool(x), BOOLEAN) if is_number(x) else astype(x, BOOLEAN)
