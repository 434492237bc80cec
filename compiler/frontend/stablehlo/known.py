"""Shape arithmetic: small tensors whose elements are worked out when planning.

They decide shapes, loop counts and branches. None of them reaches a result, which a kernel
computes again. A size stays a formula.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.dtypes import BOOLEAN, HALF, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.known import fold
from compiler.frontend.arrays.tracing import current
from compiler.frontend.model import Array
from compiler.ir.rewrite import walk
from compiler.ir.sizes import Symbolic, is_size
from compiler.ir.value import Value, const, node

# Enough for the paddings of any rank. Larger constants are weights.
MOST_ELEMENTS = 64


class Unknown(ProgramError):
    """A value depends on a tensor's data."""


def _quotient(x: Any, y: Any) -> Any:
    if not is_size(x):
        return x / y if y else None
    return (abs(x) // abs(y)) * (1 if (x >= 0) == (y >= 0) else -1) if y else None


def _remainder(x: Any, y: Any) -> Any:
    return abs(x) % abs(y) * (1 if x >= 0 else -1) if is_size(x) and y else None


def _folded(name: str) -> Callable[..., Any]:
    return lambda *numbers: fold(name, numbers)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{
        name: _folded(name)
        for name in "AddV2 Sub Mul Neg Abs Maximum Minimum BitwiseAnd BitwiseOr BitwiseXor Invert "
        "Equal NotEqual Less LessEqual Greater GreaterEqual".split()
    },
    "Cast": lambda x: x,
    "carry": lambda x: x,
    "Div": _quotient,
    "TruncateMod": _remainder,
    "Sign": lambda x: (x > 0) - (x < 0) if is_size(x) else None,
    "SelectV2": lambda condition, x, y: x if condition else y,
}
_MOVING: dict[str, Callable[..., Any]] = {
    "Reshape": lambda x, shape: x.reshape(shape),
    "BroadcastTo": np.broadcast_to,
    "Transpose": lambda x, perm: x.transpose(perm),
    "ConcatV2": lambda *pieces, axis: np.concatenate(pieces, axis),
    "StridedSlice": lambda x, begin, end, strides, **_: x[tuple(map(slice, begin, end, strides))],
    "Range": lambda limit, **_: range(limit),
    "Sum": lambda x, axis, **_: np.add.reduce(x, axis, initial=0),
    "Prod": lambda x, axis, **_: np.multiply.reduce(x, axis, initial=1),
}


class Formula:
    """Some values as a function of `parameters`. It may read small integer inputs if told to.

    Reading an input ties the plan to its elements.
    """

    def __init__(
        self, results: Sequence[Value], parameters: Sequence[Value] = (), *, reads_inputs: bool
    ) -> None:
        def operands(value: Value) -> Sequence[Value]:
            if not _is_small(value) or not _is_computable(value, reads_inputs):
                raise Unknown("it depends on a tensor's values")
            return value.args

        self._results, self._steps = results, walk(results, set(parameters), operands)

    def __call__(self, given: Mapping[Value, Array] | None = None) -> list[Array]:
        current().spend(len(self._steps))
        found = dict(given or {})
        for step in self._steps:
            found[step] = _evaluated(step, [found[arg] for arg in step.args])
        return [found[result] for result in self._results]


def known(value: Value, what: str) -> Any:
    """The elements as a number or nested lists. `what` says, for an error, what they decide."""
    try:
        return Formula([value], reads_inputs=True)()[0].tolist()
    except Unknown as error:
        raise ProgramError(f"{what} must be known when planning, but {error.cause}") from None


def constant(value: Value) -> Any:
    """The elements if they come from constants and shapes alone, and otherwise None."""
    try:
        return Formula([value], reads_inputs=False)()[0].tolist()
    except Unknown:
        return None


def _is_small(value: Value) -> bool:
    is_static = not any(isinstance(size, Symbolic) for size in value.shape)
    return is_static and value.size <= MOST_ELEMENTS


def _is_computable(value: Value, reads_inputs: bool) -> bool:
    if value.dtype.kind == "complex" or (value.dtype in HALF and value.op != "literal"):
        return False
    if value.op == "input":
        return reads_inputs and value.dtype.kind != "float"
    return value.op in ("literal", "count", "table", *_ELEMENTWISE, *_MOVING)


def _evaluated(value: Value, operands: list[Array]) -> Array:
    numbers: Any
    match value.op:
        case "literal":
            numbers = [value.attr.number]
        case "count":
            numbers = [value.attr]
        case "table":
            numbers = [node("const", value.dtype, (), bits).number for bits in value.attr]
        case "input":
            numbers = current().inputs[value.attr].known()
        case name if name in _MOVING:
            numbers = np.array(_MOVING[name](*operands, **dict(value.attr)), object).flat
        case name:
            places = (np.broadcast_to(x, value.shape) if value.shape else x for x in operands)
            numbers = map(_ELEMENTWISE[name], *map(operator.attrgetter("flat"), places))
    elements = [_in_dtype(number, value.dtype) for number in numbers]
    return np.array(elements, object).reshape(value.shape)


def _in_dtype(number: Any, dtype: DType) -> Any:
    if number is None or (dtype.is_integer and not is_size(number) and not math.isfinite(number)):
        raise Unknown("it is no number")
    if dtype is BOOLEAN:
        return bool(number)
    if not dtype.is_integer:
        return const(float(number), dtype.carrier).number
    if isinstance(number, float):
        return min(max(int(number), dtype.min), dtype.max)
    return number + 0 if dtype.min <= number <= dtype.max else const(int(number), dtype).number
