"""What the compiler raises."""

import re
from typing import NamedTuple


class ProgramError(ValueError):
    """The request cannot be compiled as it stands. The message names the cause and the fix."""

    def __init__(self, cause: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(cause, line, column)
        self.cause = cause
        self.line = line
        self.column = column

    def __str__(self) -> str:
        if self.line is None:
            return self.cause
        return f"line {self.line}, column {self.column}: {self.cause}"


class LimitError(ProgramError):
    """The request is well formed, but larger than a limit allows."""


class TooManyTrips(LimitError):
    """Unrolling a loop has taken the program past a limit."""


class Failure(ProgramError):
    """An error that Python or NumPy would raise too, such as an index that is out of range.

    Inside a branch that data decides, it is raised only by a run that takes that branch.
    """


class ValuesNeeded(ProgramError):
    """The plan depends on the values of the input at `position`, which the request lacks.

    A caller that has the data puts them in that `Operand`, and plans again.
    """

    position: int


class SizesRefused(ProgramError):
    """The inputs' sizes break a constraint that the program itself states."""


class Place(NamedTuple):
    """Where a value came from: a line of a text, or a model's node."""

    line: int | None = None
    column: int | None = None
    node: str | None = None


class Fault(NamedTuple):
    """An error that a kernel can find in its data when it runs, and where in the program it is."""

    cause: str
    place: Place = Place()

    @property
    def is_index(self) -> bool:
        return bool(re.match(r"(an index|index -?\d+) is out of range", self.cause))

    def error(self) -> ProgramError:
        line, column, node = self.place
        return ProgramError(f"{node}: {self.cause}" if node else self.cause, line, column)


OUT_OF_RANGE = Fault("an index is out of range for its axis")


class CompilerError(RuntimeError):
    """A bug in the compiler or its toolchain, never a mistake in the request."""


def quoted(value: object, longest: int = 60) -> str:
    """A user's value for a message: escaped, and cut so that an error stays short."""
    text = repr(value)
    return text if len(text) <= longest else f"{text[:longest]}..."
