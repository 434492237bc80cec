"""Whole numbers that come from shapes. Kernels take them as arguments, and not as constants."""

from typing import TypeGuard

from compiler.ir.sizes import Symbolic


class Count(int):
    """A size that is not `Symbolic` in this plan, so that the kernel is the same either way."""


def as_count(size: int) -> int:
    return size if isinstance(size, Symbolic) else Count(size)


def is_count(x: object) -> TypeGuard[int]:
    return isinstance(x, Count | Symbolic)


def is_literal(x: object) -> TypeGuard[bool | int | float | complex]:
    """Whether it is a Python number that does not come from a shape."""
    return type(x) in (bool, int, float, complex)


def as_size(number: int) -> int:
    """The number as shapes and attributes hold it: a plain int, or a `Symbolic`."""
    return number if isinstance(number, Symbolic) else int(number)
