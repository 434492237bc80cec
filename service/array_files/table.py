"""A CSV of numbers as a matrix, or as columns that its header names."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from compiler.dtypes import DType
from compiler.errors import quoted
from kernelmill.arrays import Array
from service.array_files.base import ArrayFileError
from service.array_files.cells import CellError, decimal_mark, is_name, read_cells

Row = tuple[int, list[str]]  # A line's number, and its cells.

_CELLS_AT_ONCE = 2**16  # As strings, cells take ten times the memory of their values.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#)")  # A spreadsheet's #DIV/0! is a failed cell.
_ONE_NUMBER = re.compile(r"-?[\d.]+,\d+|-?\d{1,3}(,\d{3})+(\.\d+)?")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


class Table:
    """A CSV file, which errors call `label`. With no `dtype`, its values are float64."""

    keeps_order = True

    def __init__(self, path: Path, label: str, dtype: DType | None) -> None:
        self._label, self._dtype = label, dtype
        try:
            with path.open(encoding="utf-8-sig") as file:
                self._lines = file.readlines()
        except UnicodeDecodeError:
            raise ArrayFileError(f"{label} is not UTF-8 text; save it as CSV in UTF-8") from None
        self._delimiter = _delimiter(self._lines)
        self._header, self._first_line, first = self._find_header()
        self._width = len(self._header or first)
        # pandas and R write their row labels under an empty name.
        self._columns = range(1 if self._header[:1] == [""] else 0, self._width)
        self.names = [name for name in self._header if name]

    def matrix(self) -> Array:
        """All the values. One column is a vector, and so is one row with no header."""
        values = self._read(self._columns)
        is_vector = values.shape[1] == 1 or (len(values) == 1 and not self._header)
        return values.reshape(-1) if is_vector else values

    def read(self, names: Sequence[str]) -> list[Array]:
        for name in names:
            if self.names.count(name) > 1:
                raise ArrayFileError(f"{self._label} has two columns called {quoted(name)}")
        return list(self._read([self._header.index(name) for name in names]).T)

    def _rows(self, first_line: int = 1) -> Iterator[Row]:
        """The rows that are neither empty nor comments, without their empty cells at the end."""
        lines = self._lines[first_line - 1 :]
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        line = first_line
        try:
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells and not (len(cells) == 1 and _COMMENT.match(cells[0])):
                    yield line, cells
                line = first_line + reader.line_num
        except csv.Error as error:
            raise self._error(line, f"it is not CSV ({error})") from None

    def _find_header(self) -> tuple[list[str], int, list[str]]:
        """The header, if any, then the number and cells of the first line of values."""
        above: list[list[str]] = []
        comment: list[str] = []
        rows = self._rows()
        for line, cells in rows:
            cells = [cell.strip() for cell in cells]
            if _COMMENT.match(cells[0]) and (cells[0] != "#" or self._delimiter == " "):
                comment = list(filter(None, [cells[0].lstrip("# "), *cells[1:]]))
            elif _is_header(cells, above):
                above.append(cells)
            else:
                if not above and len(cells) > 1 and _counts_from_zero(cells):
                    self._refuse_if_labels(line, next(rows, None))
                # Titles are narrower than the header, and a line of units comes after it.
                header = max(above if len(cells) > 1 else above[::-1], key=len, default=[])
                if len(header) == 1 < len(cells) and not self._may_be_split(cells):
                    header = []
                if not header and len(comment) == len(cells):  # As numpy.savetxt writes one.
                    header = comment
                return header, line, cells
        raise ArrayFileError(f"{self._label} has no line of numbers")

    def _may_be_split(self, cells: list[str]) -> bool:
        """Whether the cells could be one number with a comma inside it, such as 1,5 or 1,234.5."""
        return bool(_ONE_NUMBER.fullmatch(self._delimiter.join(cells)))

    def _refuse_if_labels(self, line: int, below: Row | None) -> None:
        if below and all("." in cell for cell in below[1]):
            raise self._error(
                line,
                "0, 1, … may be values, or the header that pandas gives unnamed columns. "
                "If it is a header, delete it; if not, put a line of names above it",
            )

    def _read(self, columns: Sequence[int]) -> Array:
        mark = "."
        if self._delimiter in ";\t":  # These are used where the comma is the decimal mark.
            cells = (
                cell for _, row in self._rows(self._first_line) for cell in self._pick(row, columns)
            )
            mark = decimal_mark(cells, usual="." if self._delimiter == "\t" else "")
        rows, blocks = self._rows(self._first_line), []
        while block := list(itertools.islice(rows, _CELLS_AT_ONCE // self._width + 1)):
            picked: list[str] = []
            for line, row in block:
                if len(row) > self._width:
                    raise self._too_wide(line, row)
                picked += self._pick(row, columns)
            try:
                blocks.append(read_cells(picked, self._dtype, mark))
            except CellError as error:
                row_index, column = divmod(error.index, len(columns))
                line, cause = block[row_index][0], str(error)
                if line == self._first_line and self.names and len(columns) > 1:
                    cause += f"; to read only some columns, name each as {self._label}:NAME"
                raise self._error(line, cause, columns[column]) from None
            last_line, last = block[-1]
        if _TOTAL.fullmatch(last[0].strip()):
            raise self._error(last_line, f"{quoted(last[0])} marks a row of totals: delete it")
        if self._width == 1:
            self._refuse_gaps(last_line)
        return np.concatenate(blocks).reshape(-1, len(columns))

    def _refuse_gaps(self, last_line: int) -> None:
        """Refuse an empty line in a single column, since that is how an empty cell is saved."""
        for line in range(self._first_line - bool(self._header), last_line):
            if not self._lines[line - 1].strip(' \t\n"'):
                raise self._error(line, "it is empty: delete it, or write nan for a missing value")

    def _pick(self, row: list[str], columns: Sequence[int]) -> list[str]:
        if columns == range(len(row)):
            return row
        return [row[column] if column < len(row) else "" for column in columns]

    def _too_wide(self, line: int, row: list[str]) -> ArrayFileError:
        standard = "the header" if self._header else f"line {self._first_line}"
        advice = "; a number must have no comma inside it" if self._delimiter == "," else ""
        return self._error(
            line, f"it has {len(row)} cells, but {standard} has {self._width}{advice}"
        )

    def _error(self, line: int, cause: str, column: int | None = None) -> ArrayFileError:
        place = f"{self._label}, line {line}"
        if column is not None:
            name = self._header[column] if self._header else ""
            place += f", column {quoted(name) if name else column + 1}"
        return ArrayFileError(f"{place}: {cause}")


def _delimiter(lines: Sequence[str]) -> str:
    """The delimiter of the last lines that hold a digit. Titles above a table may hold anything."""
    data = (line for line in reversed(lines) if re.search(r"\d", line) and line[0] != "#")
    sample = [re.sub(r'"[^"]*"', "", line).strip(" \n") for line in itertools.islice(data, 9)]
    for delimiter in ";\t,|":
        if 2 * sum(delimiter in line.strip() for line in sample) >= max(len(sample), 1):
            return delimiter
    # numpy.savetxt separates by spaces, but 1 234 is one number in much of the world.
    is_spaced = any(re.search(r"[\d.] +(?!\d{3}\b)[-+.\d]", line) for line in sample)
    return " " if is_spaced else ","


def _is_header(cells: list[str], above: list[list[str]]) -> bool:
    """Whether the line, under the lines `above`, is a header, a title or units."""
    if not above and cells[0] == "" and _counts_from_zero(cells[1:]):
        return True
    follows_one_cell = above and len(above[-1]) == len(cells) == 1
    if follows_one_cell and re.search(r"\s-?\d[\d.]*$", cells[0]):  # A bad value: "about 5".
        return False
    return all(is_name(cell) or cell in ("", "#") for cell in cells)


def _counts_from_zero(cells: list[str]) -> bool:
    return cells == [str(index) for index in range(len(cells))]
