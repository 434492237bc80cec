"""An input's `data` as an array. A value that the dtype cannot hold is an error with its place."""

import cmath
import contextlib
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from compiler.dtypes import DType
from compiler.errors import LimitError, ProgramError, quoted
from compiler.request import Shape
from kernelmill.arrays import Array, Number
from service.api.reading.json_text import ListText
from service.numbers import NUMPY_DTYPES, misfit, narrowed, overflow_threshold
from service.system.deadline import NO_DEADLINE, Deadline

_WORDS = {
    sign + word: float(sign + word)
    for sign in ("", "+", "-")
    for word in ("nan", "inf", "infinity")
}
_JSON_NAMES = {type(None): "null", dict: "an object", list: "a list"}
# From this size up, a number written with a point or an exponent may have been rounded in parsing.
_EXACT_FLOATS = 2**53


class _Place(NamedTuple):
    """Where some consecutive items of a list are in the request, for messages."""

    path: str
    first: int = 0

    def at(self, position: int, nesting: Shape) -> str:
        if not nesting:
            return self.path
        outer, *inner = np.unravel_index(position, nesting)
        return self.path + "".join(f"[{index}]" for index in (self.first + outer, *inner))


def is_list(data: object) -> bool:
    return isinstance(data, list | ListText)


def read_number(value: object, place: str) -> Number:
    if isinstance(value, str) and value.lower() in _WORDS:
        return _WORDS[value.lower()]
    if isinstance(value, str) and value.endswith(("j", "j)")):
        # A bare complex number is text, as with no dtype a pair would be read as two floats.
        with contextlib.suppress(ValueError):
            if not cmath.isinf(number := complex(value)) or "inf" in value:
                return number
    if isinstance(value, float) and math.isinf(value):
        raise ProgramError(f'{place} is too large for any dtype; write "inf" for infinity')
    if isinstance(value, int | float):
        return value
    raise ProgramError(
        f"{place} is {_JSON_NAMES.get(type(value)) or quoted(value)}, where a number belongs; "
        'only "nan", "inf" and "-inf" go in quotes'
    )


def read_array(
    data: object,
    dtype: DType,
    shape: Shape | None,
    place: str,
    max_rank: int,
    deadline: Deadline = NO_DEADLINE,
) -> Array:
    """Convert nested lists, or a flat list with its shape. A complex number is a pair."""
    if dtype.kind == "complex" and not is_list(data):
        number = read_number(data, place)
        parts = (number.real, number.imag) if isinstance(number, complex) else ()
        data = [part if math.isfinite(part) else str(part) for part in parts] or [data, 0]
    array = _read_nested(
        data, dtype.part, _Place(place), max_rank + (dtype.kind == "complex"), deadline
    )
    found = array.shape
    if dtype.kind == "complex" and array.size:
        if found[-1] != 2:
            raise ProgramError(
                f"{_Place(place).at(0, found[:-1])} has {found[-1]} numbers, "
                f"but each {dtype} value is a pair, [re, im]"
            )
        found = found[:-1]
    if shape is not None and not _fits(found, shape):
        raise ProgramError(
            f"{place} has the shape {list(found)}, but its stated shape is {list(shape)}: "
            f"give nested lists of that shape, or one flat list of {math.prod(shape):,} values"
        )
    try:
        return (
            array.reshape(-1).view(NUMPY_DTYPES[dtype]).reshape(found if shape is None else shape)
        )
    except ValueError:
        raise LimitError(f"the shape of {place} is too large to address") from None


def _read_nested(
    data: object, dtype: DType, place: _Place, max_depth: int, deadline: Deadline
) -> Array:
    """An array in the shape of the nesting."""
    if not isinstance(data, ListText):
        nesting, values, kinds = _flatten(data, place, max_depth)
        array = _convert_at_once(values, kinds, dtype)
        if array is None:
            array = _convert_each(values, dtype, place, nesting)
        return array.reshape(nesting)
    if max_depth == 0:
        raise _too_deep(place)
    parts: list[Array] = []
    count = 0
    for block in data.blocks(deadline):
        item = f"{place.path}[{count}]"
        if isinstance(block, ListText):
            part = _read_nested(block, dtype, _Place(item), max_depth - 1, deadline)[np.newaxis]
        else:
            part = _read_nested(block, dtype, _Place(place.path, count), max_depth, deadline)
        if parts and part.shape[1:] != parts[0].shape[1:]:
            raise ProgramError(
                f"{item} has the shape {list(part.shape[1:])}, but {place.path}[0] has "
                f"{list(parts[0].shape[1:])}; every row must have the same length"
            )
        parts.append(part)
        count += len(part)
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _too_deep(place: _Place) -> LimitError:
    return LimitError(f"{place.path} is nested more deeply than the limit on rank allows")


def _fits(found: Shape, shape: Shape) -> bool:
    if len(found) <= 1 and math.prod(found) == math.prod(shape):
        return True
    # Nested lists cannot show the sizes that follow a 0.
    return found == (shape[: len(found)] if 0 in found else shape)


def _flatten(data: object, place: _Place, max_depth: int) -> tuple[Shape, list[Any], set[type]]:
    """The nesting's shape, the values inside it, and their types."""
    nesting: Shape = ()
    level: list[Any] = [data]
    while level and type(level[0]) is list:
        if len(nesting) == max_depth:
            raise _too_deep(place)
        size = len(level[0])
        if set(map(type, level)) != {list} or set(map(len, level)) != {size}:
            odd = next(
                i for i, row in enumerate(level) if type(row) is not list or len(row) != size
            )
            has = f"has {len(level[odd])} items" if type(level[odd]) is list else "is not a list"
            raise ProgramError(
                f"{place.at(odd, nesting)} {has}, but {place.at(0, nesting)} is a list "
                f"of {size}; every row must have the same length"
            )
        nesting += (size,)
        level = level[0] if len(level) == 1 else list(itertools.chain.from_iterable(level))
    return nesting, level, set(map(type, level))


def _convert_at_once(values: list[Any], kinds: set[type], dtype: DType) -> Array | None:
    """Convert the usual case at NumPy's speed. Returns None if any value needs a closer look."""
    with contextlib.suppress(OverflowError):
        if dtype.kind == "float" and kinds <= {int, float}:
            wide = np.array(values, np.float64)
            if not values or np.abs(wide).max() < overflow_threshold(dtype):
                return narrowed(wide, dtype)
        elif kinds <= {int if dtype.is_integer else bool} and dtype.kind != "float":
            return np.array(values, NUMPY_DTYPES[dtype])
    return None


def _convert_each(values: list[Any], dtype: DType, place: _Place, nesting: Shape) -> Array:
    numbers = []
    for position, value in enumerate(values):
        try:
            numbers.append(_checked(value, dtype))
        except ProgramError as error:
            raise ProgramError(f"{place.at(position, nesting)}{error}") from None
    if dtype.kind == "float":
        return narrowed(np.array(numbers, np.float64), dtype)
    return np.array(list(map(int, numbers)), NUMPY_DTYPES[dtype])


def _checked(value: object, dtype: DType) -> Any:
    """The value as a number that the dtype holds. The caller adds the place to any error."""
    number = read_number(value, place="")
    if isinstance(number, bool) and dtype.kind != "bool":
        raise ProgramError(f" is {str(number).lower()}, but the dtype is {dtype}, not bool")
    reason = misfit(number, dtype)
    if (
        not reason
        and dtype.is_integer
        and isinstance(number, float)
        and abs(number) >= _EXACT_FLOATS
    ):
        reason = "it may have lost digits; write it with no point or exponent"
    if reason:
        raise ProgramError(f" is {quoted(value)}, which {dtype} cannot hold: {reason}")
    return number
