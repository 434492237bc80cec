"""The kinds of argument that functions take. Each annotation carries its converter."""

import math
from typing import Annotated, Any

from compiler.dtypes import BFLOAT16, COMPLEX128, DTYPES, FLOAT64, INT64, DType, parse_dtype
from compiler.errors import LimitError, ProgramError, quoted
from compiler.frontend.arrays.conversion import as_operand, as_tensor, describe
from compiler.frontend.arrays.integers import as_scalar, at_run_time, extremes
from compiler.frontend.arrays.python_numbers import formula_value
from compiler.frontend.arrays.untyped import (
    Operand,
    Untyped,
    is_number,
    is_operand,
    kind_of,
    shape_of,
)
from compiler.frontend.counts import as_size, is_count
from compiler.frontend.extents import bounds_of, extents_in
from compiler.frontend.known import DependsOnData, elements, scalars, whole_inputs
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import is_size, largest, surely_at_most
from compiler.ir.value import Number, Value
from compiler.request import Shape

_MOST_ITEMS = 64
# An array whose size only a run can tell takes the memory of its bound, so bounds have a limit.
_LARGEST_BOUND = 1 << 26
_LEAST_ROOM = 1024
_NO_ROOM = (
    "within a loop, a size that data decides may be at most 1,024 or an input's longest axis: "
    "give it a bound of its own, as in min(n, 5000)"
)
_LETTERS = {"bool": "b", "signed": "i", "unsigned": "u", "float": "f", "complex": "c"}
_NUMPYS_WORDS = {f"{_LETTERS[x.kind]}{x.itemsize}": x for x in DTYPES if x is not BFLOAT16}
_NUMPYS_WORDS |= {"int": INT64, "float": FLOAT64, "complex": COMPLEX128}


def known_number(x: object, what: str) -> Number:
    """A number's value when planning. `what` names it in an error."""
    if is_number(x):
        return as_size(x) if is_count(x) else x
    if isinstance(x, Value | Untyped) and x.shape:
        raise DependsOnData(f"{what} must be known when planning as one number, not {describe(x)}")
    if isinstance(x, Untyped):
        return formula_value(x.formula, what)  # type: ignore[no-any-return]
    if isinstance(x, Value):
        return elements([x], what, scalars)[0].item()  # type: ignore[no-any-return]
    raise ProgramError(f"{what} must be a number, not {describe(x)}")


def known_int(x: object, what: str) -> int:
    number: Any = known_number(x, what)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if not is_size(number):
        raise ProgramError(f"{what} must be a whole number, not {quoted(number)}")
    if isinstance(number, int) and abs(number) >= 2**63:
        raise ProgramError(f"{what} is too large: {quoted(number)}")
    return as_size(number)


def known_ints(x: object, what: str) -> Shape:
    """One whole number or a list of them, known when planning. The list may be a small input."""
    if isinstance(x, Value) and x.op == "input" and len(x.shape) == 1 and x.shape[0] <= _MOST_ITEMS:
        x = current().inputs[x.attr].known()
    elif isinstance(x, Value) and len(x.shape) == 1 and x.shape[0] <= _MOST_ITEMS:
        x = elements([x], what, whole_inputs)[0].tolist()
    elif isinstance(x, list | tuple) and len(x) <= _MOST_ITEMS:
        # The items are worked out together, so that the program is cut at most once for them.
        formulas = [y.formula if isinstance(y, Untyped) else y for y in x]
        elements([y for y in formulas if isinstance(y, Value) and not y.shape], what, scalars)
    items = x if isinstance(x, list | tuple) else [x]
    if len(items) > _MOST_ITEMS:
        raise LimitError(f"{what} has {len(items)} items, over the limit of {_MOST_ITEMS}")
    return tuple(known_int(item, what) for item in items)


def size_or_extent(x: object, what: str) -> int:
    """A whole number, or an extent if only a run can tell the number and it has a bound."""
    length = at_run_time(x) if is_operand(x) and kind_of(x) == "int" else None
    if length is None or not current().makes_extents:
        return known_int(x, what)
    tracing, builder, (least, most) = current(), current().builder, extremes(length)
    if not surely_at_most(most, _LARGEST_BOUND):
        # A reading gives the true size, but only if it can be computed outside any loop or branch.
        needs_room = not builder.can_run_first([length])
        tracing.lacks_room |= needs_room
        if not (builder.only_types or (needs_room and tracing.guesses_room)):
            return known_int(x, what)
        most = largest(_LEAST_ROOM, *(size for y in tracing.inputs for size in y.shape or ()))
        length = builder.check(length, op("Greater", length, as_scalar(most)), _NO_ROOM)
    if not surely_at_most(0, least):
        length = builder.check(length, op("Less", length, 0), "a size is negative")
    return builder.extent(length, largest(most, 0))  # type: ignore[no-any-return]


def _sizes(x: object, what: str) -> Shape:
    items = x if isinstance(x, list | tuple) else [x]
    if len(items) > _MOST_ITEMS or not all(is_operand(y) and not shape_of(y) for y in items):
        return known_ints(x, what)
    shape = tuple(size_or_extent(item, what) for item in items)
    if not extents_in(shape) or current().builder.only_types:
        return shape
    return (
        shape
        if surely_at_most(math.prod(bounds_of(shape)), _LARGEST_BOUND)
        else known_ints(x, what)
    )


def _fixed_int(x: object, what: str) -> int:
    return int(known_int(x, what))


def _axes(x: object, what: str) -> Shape:
    return tuple(map(int, known_ints(x, what)))


def _flag(x: object, what: str) -> bool:
    if isinstance(x, str) and x.lower() in ("true", "false"):
        return x.lower() == "true"
    return bool(known_number(x, what))


def dtype_of(x: object, what: str) -> DType:
    """A dtype as NumPy reads it: `float` is float64, and "i8" has 8 bytes and not MLIR's 8 bits."""
    if isinstance(x, str):
        return _NUMPYS_WORDS.get(x.strip().lstrip("<=|")) or parse_dtype(x)
    found = getattr(x, "as_dtype", x)
    if not isinstance(found, DType):
        raise ProgramError(f"{what} must be a dtype, not {describe(x)}")
    return found


def _word(x: object, what: str) -> str:
    if not isinstance(x, str):
        raise ProgramError(f"{what} must be text, not {describe(x)}")
    return x


def _tensors(x: object, what: str) -> list[Value]:
    if isinstance(x, Value) and len(x.shape) > 1:
        current().spend(8 * int(x.shape[0]))
        x = [
            op("StridedSlice", x, begin=[at], end=[None], shrink_axis_mask=1)
            for at in range(x.shape[0])
        ]
    if not isinstance(x, list | tuple) or not x:
        raise ProgramError(f"{what} must be a list of arrays with at least one, such as [a, b]")
    current().spend(len(x))
    return [as_tensor(item) for item in x]


def choice(word: str, what: str, *choices: str) -> str:
    if word not in choices:
        raise ProgramError(f"{what} must be one of {', '.join(choices)}, not {quoted(word)}")
    return word


Array = Annotated[Value, lambda x, what: as_tensor(x)]
Arrays = Annotated[list[Value], _tensors]
# An array or a number. Unlike `Array`, this leaves a number with no dtype untyped.
AnyOperand = Annotated[Operand, lambda x, what: as_operand(x)]
Size = Annotated[int, known_int]
# A size that may be an extent.
Length = Annotated[int, size_or_extent]
Sizes = Annotated[Shape, _sizes]
# A whole number that the plan is tied to, even if it is a size.
FixedInt = Annotated[int, _fixed_int]
Axis = FixedInt
Axes = Annotated[Shape, _axes]
Flag = Annotated[bool, _flag]
Type = Annotated[DType, dtype_of]
Word = Annotated[str, _word]
