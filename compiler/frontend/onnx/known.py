"""Shape arithmetic: the values of small tensors that decide a shape, an attribute or a branch.

They are worked out on demand from the ops that were traced. Whole numbers may be `Symbolic`.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.dtypes import BOOLEAN, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.known import fold
from compiler.frontend.arrays.tracing import MustUnroll, current
from compiler.frontend.model import Array
from compiler.ir.rewrite import walk
from compiler.ir.sizes import Symbolic, hint_of, is_size, largest, smallest
from compiler.ir.value import Value, const, node

_MOST_ELEMENTS = 4096


def _truncated(x: Any, y: Any) -> Any:
    return (x // y if (x >= 0) == (y > 0) else -(-x // y)) if is_size(x) else x / y


def _larger(x: Any, y: Any) -> Any:
    return largest(x, y) if is_size(x) else max(x, y)


def _smaller(x: Any, y: Any) -> Any:
    return smallest(x, y) if is_size(x) else min(x, y)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{
        name: functools.partial(lambda name, *numbers: fold(name, numbers), name)
        for name in (
            "Neg Abs AddV2 Sub Mul FloorDiv FloorMod Pow Equal NotEqual Less LessEqual Greater "
            "GreaterEqual LogicalAnd LogicalOr LogicalNot BitwiseAnd BitwiseOr BitwiseXor"
        ).split()
    },
    **dict.fromkeys(("Identity", "Cast", "carry"), lambda x: x),
    "Div": _truncated,
    "TruncateMod": lambda x, y: x - y * _truncated(x, y) if is_size(x) else math.fmod(x, y),
    "Reciprocal": lambda x: _truncated(1, x) if is_size(x) else 1 / x,
    "Square": lambda x: x * x,
    "Maximum": _larger,
    "Minimum": _smaller,
    "Relu": lambda x: _larger(x, 0),
    "SelectV2": lambda condition, x, y: x if condition else y,
    "Sqrt": math.sqrt,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Rint": round,
}
_REDUCTIONS: dict[str, tuple[Callable[[Any, Any], Any], Any]] = {
    "Sum": (operator.add, 0),
    "Prod": (operator.mul, 1),
    "Max": (_larger, None),
    "Min": (_smaller, None),
    "Any": (operator.or_, False),
    "All": (operator.and_, True),
}


def _sliced(x: Array, *, begin: Any, end: Any, strides: Any, **masks: int) -> Array:
    assert not any(masks.values()), "the importer's slices have no masks"
    return x[tuple(map(slice, begin, end, strides or [1] * len(begin)))]


def _padded(x: Array, fill: Array, *, paddings: Any) -> Array:
    return np.pad(x, np.array(paddings, np.int64), constant_values=fill.item())


# Each takes the operands and the attributes. Its result is then given the op's shape.
_MOVING: dict[str, Callable[..., Any]] = {
    "Reshape": lambda x, **_: x,
    "Squeeze": lambda x, **_: x,
    "BroadcastTo": lambda x, shape: np.broadcast_to(x, tuple(map(int, shape))),
    "Tile": lambda x, multiples: np.tile(x, tuple(map(int, multiples))),
    "Transpose": lambda x, perm: x.transpose(perm),
    "ConcatV2": lambda *xs, axis: np.concatenate(xs, axis),
    "Pack": lambda *xs, axis: np.stack(xs, axis),
    "StridedSlice": _sliced,
    "PadV2": _padded,
    "GatherV2": lambda x, at, axis, **_: np.take(x, at.astype(np.int64), axis),
}
_SOURCES = ("literal", "count", "table", "input", "Range")

# A Value is one object for all plans, so its elements are kept for each trace apart.
_known = weakref.WeakKeyDictionary[object, dict[Value, Array]]()


def _remembered() -> dict[Value, Array]:
    return _known.setdefault(current(), {})


def _is_foldable(value: Value) -> bool:
    is_small = math.prod(hint_of(size) or 1 for size in value.shape) <= _MOST_ELEMENTS
    has_rule = any(value.op in x for x in (_SOURCES, _ELEMENTWISE, _REDUCTIONS, _MOVING))
    return is_small and has_rule and value.dtype.kind != "complex"


def is_decided_by_whole_numbers(x: Value) -> bool:
    """Whether `x` can be known, and from no float input, which would seldom be the same twice."""
    return all(
        _is_foldable(value) and not (value.op == "input" and value.dtype.kind == "float")
        for value in walk([x])
    )


def known(x: Value, what: str) -> Array:
    """The elements, as Python's numbers. `what` says, for an error, what they are needed as."""
    arrays = _remembered()
    order = walk([x], arrays, lambda value: value.args if _is_foldable(value) else ())
    for value in order:
        if value.op == "state":
            raise MustUnroll(value.attr[0], f"{what} changes from trip to trip")
        if not _is_foldable(value):
            raise ProgramError(
                f"{what} must be known when planning, but depends on a tensor's values: shapes "
                "and loop counts that depend on values are not supported"
            )
    for value in order:
        operands = [arrays[operand] for operand in value.args]
        try:
            flat = [_in_dtype(number, value.dtype) for number in _elements(value, operands)]
        except ProgramError:
            raise
        except (ArithmeticError, IndexError, TypeError, ValueError):
            raise ProgramError(f"{what} cannot be worked out: {value.op} has no result") from None
        arrays[value] = _array(flat).reshape([int(size) for size in value.shape])
    return arrays[x]


def _array(numbers: Sequence[Any]) -> Array:
    return np.fromiter(numbers, object, len(numbers))


def _elements(value: Value, operands: list[Array]) -> Any:
    match value.op:
        case "literal":
            return [value.attr.number]
        case "count":
            return [value.attr]
        case "table":
            return [node("const", value.dtype, (), bits).number for bits in value.attr]
        case "input":
            return current().inputs[value.attr].known()
        case "Range":
            attrs = dict(value.attr)
            return [attrs["start"] + at * attrs["delta"] for at in range(value.size)]
        case name if name in _ELEMENTWISE:
            return list(map(_ELEMENTWISE[name], *(x.flat for x in np.broadcast_arrays(*operands))))
        case name if name in _REDUCTIONS:
            (x,), (combine, start), axes = operands, _REDUCTIONS[name], dict(value.attr)["axis"]
            axes = tuple(range(x.ndim)) if axes is None else axes
            rows = np.moveaxis(x, axes, range(-len(axes), 0))
            rows = rows.reshape(int(value.size), math.prod(x.shape[axis] for axis in axes))
            return [functools.reduce(combine, row) if len(row) else start for row in rows]
    return np.asarray(_MOVING[value.op](*operands, **dict(value.attr)), object).flat


def _in_dtype(number: Any, dtype: DType) -> Any:
    """As a kernel would round or wrap it."""
    if number is None:
        raise ArithmeticError
    if dtype is BOOLEAN:
        return bool(number)
    if isinstance(number, Symbolic) and dtype.is_integer and dtype.min <= number <= dtype.max:
        return number
    plain = int(number) if dtype.is_integer or isinstance(number, Symbolic) else number
    return const(plain, dtype.carrier).number


def remember(x: Value, numbers: Sequence[Any]) -> Value:
    """Note the elements of a constant or a shape."""
    _remembered()[x] = _array(numbers).reshape(x.shape)
    return x


def is_known(x: Value) -> bool:
    return x in _remembered()
