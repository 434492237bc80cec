"""A table's cells as numbers. One that is doubtful, or that the dtype cannot hold, is an error."""

import cmath
import contextlib
import re
from collections.abc import Iterable
from decimal import Decimal

import numpy as np

from compiler.dtypes import DType, parse_dtype
from compiler.errors import quoted
from kernelmill.arrays import Array, Number
from service.numbers import NUMPY_DTYPES, misfit, narrowed, overflow_threshold

_FLOAT64 = parse_dtype("float64")
_EXACT_INTEGERS = 2**53  # float64 holds every integer below this.
_BOOLS = {"true": True, "false": False}
_MISSING = re.compile(r"|[-?]+|#?n/?a|<na>|null|none|#[a-z/0]+[!?]", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[-+]?\d*([.,])\d+(e[-+]?\d+)?", re.IGNORECASE)


class CellError(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


def is_name(cell: str) -> bool:
    """Whether a cell can head a column. A malformed value, such as $5 or N/A, cannot."""
    is_value = cell.lower().lstrip("+-") in ("nan", "inf", "infinity", *_BOOLS)
    starts_with_letter = re.match(r"\W*[^\W\d]", cell) and not re.fullmatch(
        r"[A-Z]{3} [-\d.,]+", cell
    )
    return bool(starts_with_letter) and not is_value and not _MISSING.fullmatch(cell)


def decimal_mark(cells: Iterable[str], usual: str) -> str:
    """The mark of the first number that shows one, as 1,5 does and 1,500 does not, or `usual`."""
    for cell in map(str.strip, cells):
        if (found := _FRACTION.fullmatch(cell)) and not _GROUPED.fullmatch(cell):
            return found[1]
    return usual


def read_cells(cells: list[str], dtype: DType | None, mark: str) -> Array:
    """The cells' values, by default as float64. `mark` is the decimal mark, or empty if unknown."""
    element = dtype or _FLOAT64
    if (values := _read_at_once(cells, element, mark)) is not None:
        return values
    numbers = []
    for index, cell in enumerate(cells):
        try:
            numbers.append(_read_cell(cell.strip(), dtype, mark))
        except ValueError as error:
            raise CellError(index, str(error)) from None
    if element.kind == "float":
        return narrowed(np.array(numbers, np.float64), element)
    return np.array(numbers, NUMPY_DTYPES[element])


def _read_at_once(cells: list[str], dtype: DType, mark: str) -> Array | None:
    """The usual case at NumPy's speed, or None if any cell needs a closer look."""
    if mark != ".":
        if "." in "".join(cells):
            return None
        cells = [cell.replace(",", ".") for cell in cells] if mark else cells
    with contextlib.suppress(ValueError, OverflowError):
        if dtype.is_integer:
            return np.array(list(map(int, cells)), NUMPY_DTYPES[dtype])
        if dtype.kind == "float":
            wide = np.array(cells, np.float64)
            if not (np.abs(wide) >= min(overflow_threshold(dtype), _EXACT_INTEGERS)).any():
                return narrowed(wide, dtype)
    return None


def _read_cell(cell: str, dtype: DType | None, mark: str) -> Number:
    number = _parse(cell, mark)
    if isinstance(number, Decimal):
        is_whole = number.is_finite() and number.adjusted() < 20 and number == int(number)
        if dtype is None and cell.lstrip("+-").isdigit() and number != float(number):
            raise ValueError(f"float64 would round {quoted(cell)}: name the dtype to read it as")
        if dtype and dtype.kind not in ("float", "complex"):
            if number.is_finite() and number != number.to_integral_value():
                raise ValueError(f"{dtype} cannot hold {quoted(cell)}: it is not a whole number")
            number = int(number) if is_whole else float(number)
        else:
            number = float(number)
    if cmath.isinf(number) and "inf" not in cell.lower():
        raise ValueError(f"{quoted(cell)} is too large for any dtype; write inf for infinity")
    if reason := misfit(number, dtype or _FLOAT64):
        raise ValueError(f"{dtype or _FLOAT64} cannot hold {quoted(cell)}: {reason}")
    return number


def _parse(cell: str, mark: str) -> Decimal | Number:
    if cell.lower() in _BOOLS:
        return _BOOLS[cell.lower()]
    if _MISSING.fullmatch(cell):
        shown = f" ({quoted(cell)})" if cell else ""
        raise ValueError(f"the value is missing{shown}: write a number, or nan")
    text = cell.replace("\N{MINUS SIGN}", "-")
    if not set(text) & (set(".,") - {mark}):
        text = text.replace(",", ".")
        with contextlib.suppress(ValueError, ArithmeticError):
            float(text)  # Decimal alone would also take words such as sNaN.
            return Decimal(text)
        with contextlib.suppress(ValueError):
            if "j" in text[1:]:
                return complex(text)
    if re.fullmatch(r"[-+]?\d+([.,'\s\u2019]\d+)+", text):
        raise ValueError(
            f"{quoted(cell)} may have a decimal comma or a thousands separator: "
            "write numbers as 1234.5, with commas between them"
        )
    raise ValueError(f"{quoted(cell)} is not a plain number")
