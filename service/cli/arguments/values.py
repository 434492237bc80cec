"""Numbers and lists as people write them on a command line."""

import ast
import cmath
import contextlib
import json
import re

import numpy as np

from compiler.dtypes import parse_dtype
from compiler.errors import quoted
from compiler.request import Limits
from kernelmill.arrays import Array, Number
from kernelmill.bodies import Inputs, TensorType, named
from service.errors import UsageError

_NON_FINITE = re.compile(r"(?<![\w\"'])[+-]?(nan|inf|infinity)\b", re.IGNORECASE)


def read_value(text: str, place: str, dtype: str | None) -> Array | Number:
    """A Python number, or a list as an array of `dtype`. Errors call the word `place`."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if not text.startswith("["):
        return _number(text, place)
    if dtype is None:
        raise UsageError(f"{place} is a list, so it needs --dtype, such as --dtype float32")
    from service.api.reading.json_input import read_array

    element, rank = parse_dtype(dtype), Limits().rank
    data = _list(text, place)
    if element.kind == "complex":
        data = _as_pairs(data, rank)
    return read_array(data, element, None, place, rank)


def _as_pairs(data: object, depth: int) -> object:
    """Each number as the API's [real, imaginary] pair. On a command line [1, 2] is two numbers."""
    if isinstance(data, list):
        return [_as_pairs(item, depth - 1) for item in data] if depth else data
    return [data.real, data.imag] if isinstance(data, complex) else [data, 0]


def _number(text: str, place: str) -> Number:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number: Number | None = None
    for parse in (int, lambda digits: int(digits, 0), float, complex):
        with contextlib.suppress(ValueError):
            number = parse(text)
            break
    shown = place if place == quoted(text) else f"{place}={quoted(text)}"
    if number is None and "," in text:
        raise UsageError(f"{shown} is ambiguous: write a number as 1.5, and a list as [1,5]")
    if number is None:
        raise UsageError(f"{shown} is not a number, a [list] or a file that exists")
    if not isinstance(number, int) and cmath.isinf(number) and "inf" not in text.lower():
        raise UsageError(f"{shown} is too large for any dtype; write inf for infinity")
    return number


def _list(text: str, place: str) -> object:
    """Parse a list that is written as JSON or Python would print it."""
    text = _NON_FINITE.sub(lambda word: f'"{word[0]}"', text)
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return parse(text)
    raise UsageError(
        f"{place} is not a list of numbers: write it with commas and in quotes, as '[1, 2.5]'"
    )


def check_dtype_applies(dtype: str | None, inputs: Inputs) -> None:
    """Refuse a --dtype that no input takes. It converts nothing, so it would be ignored."""
    arrays = [value for _, value in named(inputs) if isinstance(value, np.ndarray)]
    if dtype is None or not arrays or any(isinstance(v, TensorType) for _, v in named(inputs)):
        return
    wanted = parse_dtype(dtype).name
    has_numbers = len(arrays) < len(inputs)
    others = [array.dtype.name for array in arrays if not (has_numbers and array.dtype == bool)]
    if others and wanted not in others:
        raise UsageError(
            f"--dtype is {wanted}, but the file holds {others[0]}, and files keep their dtype; "
            f"to convert one, use an expression with cast(x, to='{wanted}')"
        )
