"""Short spellings of our ops, and the reading of inputs that must be known when planning."""

import functools
from collections.abc import Sequence
from typing import Any

from compiler.dtypes import FLOAT64, parse_dtype
from compiler.errors import ProgramError, quoted
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.graph import Constant
from compiler.frontend.onnx.planning import planned
from compiler.frontend.onnx.shapes import constant
from compiler.frontend.tensors import permuted
from compiler.frontend.tracing import op
from compiler.ir.sizes import is_size
from compiler.ir.value import Number, Value
from compiler.ops.attributes import resolve_axis

# Some lists of numbers are an attribute in one opset, and an input in another.
InputOrAttribute = Value | Sequence[Any]

add = functools.partial(op, "AddV2")
sub = functools.partial(op, "Sub")
mul = functools.partial(op, "Mul")
div = functools.partial(op, "Div")
less = functools.partial(op, "Less")
equal = functools.partial(op, "Equal")
both = functools.partial(op, "LogicalAnd")


def as_float(x: Value) -> Value:
    return x if x.dtype.kind == "float" else implicit_cast(x, FLOAT64)


def literal(tensor: Constant) -> Value:
    dtype, numbers = parse_dtype(tensor.dtype), tensor.numbers
    if dtype.kind == "complex":
        numbers = list(map(complex, numbers[::2], numbers[1::2]))
    return constant(numbers, dtype, tuple(tensor.shape))


def within(x: Value, least: Value | Number, most: Value | Number) -> Value:
    return both(op("GreaterEqual", x, least), op("LessEqual", x, most))


def clipped(x: Value, least: Value | Number, most: Value | Number) -> Value:
    return op("Minimum", op("Maximum", x, least), most)


def before_and_after(pads: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs up a list that has the start of each axis and then the end of each, as pads do."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def known_numbers(given: InputOrAttribute, what: str) -> list[Any]:
    """Numbers that are needed when planning. `what` names them in an error."""
    return [*planned(given, what).flat] if isinstance(given, Value) else list(given)


def known_sizes(given: InputOrAttribute, what: str) -> list[int]:
    numbers = known_numbers(given, what)
    if not all(map(is_size, numbers)):
        raise ProgramError(f"{what} must be whole numbers")
    return numbers


def known_number(given: Value | Number, what: str) -> Any:
    numbers = known_numbers(given, what) if isinstance(given, Value) else [given]
    if len(numbers) != 1:
        raise ProgramError(f"{what} must be one number, not {len(numbers)}")
    return numbers[0]


def known_axes(given: InputOrAttribute | None, rank: int) -> list[int]:
    """Distinct axes, counted from the front, in the given order. None means all of them."""
    numbers = range(rank) if given is None else known_sizes(given, "the axes")
    axes = [resolve_axis(int(axis), rank) for axis in numbers]
    if len(set(axes)) < len(axes):
        raise ProgramError(f"the axes {quoted(list(numbers))} name an axis twice")
    return axes


def with_bias(x: Value, bias: Value | None) -> Value:
    return x if bias is None else add(x, implicit_cast(bias, x.dtype))


def to_channels_first(x: Value) -> Value:
    return permuted(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def to_channels_last(x: Value) -> Value:
    return permuted(x, [0, *range(2, len(x.shape)), 1])
