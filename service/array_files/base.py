"""What the readers have in common."""

from collections.abc import Sequence
from typing import Protocol

from compiler.errors import ProgramError
from kernelmill.arrays import Array


class ArrayFileError(ProgramError):
    """A file cannot be read as arrays. The message names the file and the cause."""


class UnusableDtypeError(ArrayFileError):
    """An array is sound, but no kernel takes its dtype. Others in its file may still be read."""


class NamedArrays(Protocol):
    """An archive's members, or a table's columns. Only those asked for are read."""

    names: list[str]
    keeps_order: bool  # Whether `names` is in the order that the writer gave.

    def read(self, names: Sequence[str]) -> list[Array]: ...
