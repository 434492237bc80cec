"""The types of attributes. A parser says in its docstring what it takes, or raises TypeError."""

from typing import Annotated

from compiler.dtypes import DType, parse_dtype
from compiler.errors import ProgramError
from compiler.ir.sizes import Symbolic
from compiler.request import Shape


def _whole(value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, Symbolic) or (type(value) is int and abs(value) < 2**63):
        return value
    raise TypeError


def _word(value: object, *choices: str) -> str:
    if not isinstance(value, str) or value.strip().upper() not in choices:
        raise TypeError
    return value.strip().upper()


def _flag(value: object) -> bool:
    """true or false"""
    if isinstance(value, str):
        return _word(value, "TRUE", "FALSE") == "TRUE"
    if value not in (0, 1):
        raise TypeError
    return bool(value)


def _dtype(value: object) -> DType:
    """a dtype's name"""
    if isinstance(value, DType):
        return value
    if not isinstance(value, str):
        raise TypeError
    return parse_dtype(value)


def _axis(value: object) -> int:
    """a whole number"""
    return int(_whole(value))


def _numbers(value: object) -> Shape:
    """a whole number or a list of them"""
    return tuple(map(_whole, value if isinstance(value, tuple | list) else [value]))


def _axes(value: object) -> Shape | None:
    """a whole number, a list of them, or null for all"""
    return None if value is None else tuple(map(int, _numbers(value)))


def _window(value: object) -> Shape:
    """1, 2 or 4 whole numbers from 1 to 2^30"""
    sizes = _numbers(value)
    if len(sizes) not in (1, 2, 4) or not all(1 <= size <= 2**30 for size in sizes):
        raise TypeError
    return sizes


def _padding(value: object) -> str | int:
    """SAME, VALID or a whole number that is not negative"""
    if isinstance(value, str):
        return _word(value, "SAME", "VALID")
    if _whole(value) < 0:
        raise TypeError
    return _whole(value)


def _data_format(value: object) -> str:
    """NHWC or NCHW"""
    return _word(value, "NHWC", "NCHW")


Flag = Annotated[bool, _flag]
ResultType = Annotated[DType, _dtype]
Axis = Annotated[int, _axis]
Axes = Annotated[Shape | None, _axes]
Numbers = Annotated[Shape, _numbers]
Window = Annotated[Shape, _window]
Padding = Annotated[str | int, _padding]
DataFormat = Annotated[str, _data_format]


def resolve_axes(axes: Shape | None, rank: int) -> Shape:
    """The axes counted from the front, in order."""
    if axes is None:
        return tuple(range(rank))
    for axis in axes:
        if not -rank <= axis < rank:
            allowed = f"from {-rank} to {rank - 1}" if rank else "absent"
            raise ProgramError(f"axis {axis} is out of range for rank {rank}: it must be {allowed}")
    resolved = sorted({axis % rank for axis in axes})
    if len(resolved) < len(axes):
        raise ProgramError(f"axis {list(axes)} names an axis twice")
    return tuple(resolved)
