"""The types of attributes. A parser says in its docstring what it takes, or raises TypeError."""

from collections.abc import Container
from typing import Annotated, Any

from compiler.dtypes import DType, parse_dtype
from compiler.errors import ProgramError, quoted
from compiler.ir.sizes import Symbolic
from compiler.request import Shape


def _whole(value: object) -> int:
    """a whole number"""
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


def _optional_whole(value: object) -> int | None:
    """a whole number, or null"""
    return None if value is None else _whole(value)


def _optional_numbers(value: object) -> Shape | None:
    """a list of whole numbers, or null"""
    return None if value is None else _numbers(value)


def _bounds(value: object) -> tuple[int | None, ...]:
    """a list of whole numbers, with null for an open end"""
    return tuple(map(_optional_whole, value if isinstance(value, tuple | list) else [value]))


def _mask(value: object) -> int:
    """a whole number whose bit i is for entry i"""
    if _whole(value) < 0:
        raise TypeError
    return int(_whole(value))


def _pairs(value: object) -> tuple[tuple[int, int], ...]:
    """a list of [before, after]"""
    if not isinstance(value, tuple | list):
        raise TypeError
    nested = [_numbers(item) for item in value if isinstance(item, tuple | list)]
    flat = [number for pair in nested for number in pair] if nested else _numbers(value)
    if len(flat) % 2 or (nested and [len(pair) for pair in nested] != [2] * len(value)):
        raise TypeError
    return tuple(zip(flat[::2], flat[1::2], strict=True))


def _real(value: object) -> int | float:
    """a number"""
    return value if isinstance(value, float) and not value.is_integer() else _whole_or_huge(value)


def _optional_real(value: object) -> int | float | None:
    """a number, or null"""
    return None if value is None else _real(value)


def _whole_or_huge(value: object) -> int | float:
    return value if isinstance(value, float) and abs(value) >= 2**63 else _whole(value)


def _text(value: object) -> str:
    """text of at most 1,000 characters"""
    if not isinstance(value, str) or len(value) > 1000:
        raise TypeError
    return value


def _window(value: object) -> Shape:
    """one or more whole numbers from 1 to 2^30"""
    sizes = _numbers(value)
    if not sizes or not all(1 <= size <= 2**30 for size in sizes):
        raise TypeError
    return sizes


def _padding(value: object) -> str | int:
    """SAME, VALID, EXPLICIT or a whole number that is not negative"""
    if isinstance(value, str):
        return _word(value, "SAME", "VALID", "EXPLICIT")
    if _whole(value) < 0:
        raise TypeError
    return int(_whole(value))


def _mirror_mode(value: object) -> str:
    """REFLECT or SYMMETRIC"""
    return _word(value, "REFLECT", "SYMMETRIC")


def _gather_mode(value: object) -> str:
    """error, where a negative index counts from the end, or clip, which clamps to the axis"""
    return _word(value, "ERROR", "CLIP").lower()


def _scatter_mode(value: object) -> str:
    """error, where a negative index counts from the end, or drop, which skips any off the axis"""
    return _word(value, "ERROR", "DROP").lower()


def _side(value: object) -> str:
    """left or right"""
    return _word(value, "LEFT", "RIGHT").lower()


def _norm(value: object) -> str:
    """backward or forward, for the direction that divides by the length, or ortho"""
    return _word(value, "BACKWARD", "FORWARD", "ORTHO").lower()


def _data_format(value: object) -> str:
    """NHWC or NCHW"""
    word = _word(value, "NHWC", "NCHW", "NWC", "NCW", "NDHWC", "NCDHW")
    return "NHWC" if word.endswith("C") else "NCHW"


Flag = Annotated[bool, _flag]
ResultType = Annotated[DType, _dtype]
Whole = Annotated[int, _whole]
OptionalWhole = Annotated[int | None, _optional_whole]
Real = Annotated[Any, _real]
OptionalReal = Annotated[Any, _optional_real]
Text = Annotated[str, _text]
Axis = Annotated[int, _axis]
Axes = Annotated[Shape | None, _axes]
Numbers = Annotated[Shape, _numbers]
OptionalNumbers = Annotated[Shape | None, _optional_numbers]
Bounds = Annotated[tuple[int | None, ...], _bounds]
Mask = Annotated[int, _mask]
Pairs = Annotated[tuple[tuple[int, int], ...], _pairs]
MirrorMode = Annotated[str, _mirror_mode]
GatherMode = Annotated[str, _gather_mode]
ScatterMode = Annotated[str, _scatter_mode]
Side = Annotated[str, _side]
Norm = Annotated[str, _norm]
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


def resolve_axis(axis: int, rank: int) -> int:
    return resolve_axes((axis,), rank)[0]


def other_axes(rank: int, axes: Container[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def checked_sizes(name: str, sizes: Shape) -> Shape:
    if any(size < 0 for size in sizes):
        raise ProgramError(f"{name} {quoted(list(sizes))} has a negative size")
    return sizes
