"""A module as plain data. It travels as JSON, so planning needs no MLIR."""

import functools
import json
from typing import Any, NamedTuple

from compiler.dtypes import DType, parse_dtype


class Type(NamedTuple):
    """A tensor's type, with None for each size that is dynamic."""

    name: str
    shape: tuple[int | None, ...]

    @property
    def dtype(self) -> DType:
        return parse_dtype(self.name)

    @property
    def sizes(self) -> tuple[int, ...]:
        """For the ops whose results must be static."""
        return tuple(size for size in self.shape if size is not None)

    def __str__(self) -> str:
        return f"{self.name} [{', '.join('?' if n is None else str(n) for n in self.shape)}]"


class Operation(NamedTuple):
    """Values are numbered within their function. A region may be a function's name."""

    name: str
    operands: list[int]
    results: list[int]
    # A result that is a tuple has None as its type.
    types: list[Type | None]
    attributes: dict[str, Any]
    regions: list["Block | str"]


class Block(NamedTuple):
    parameters: list[int]
    operations: list[Operation]
    results: list[int]


class Module(NamedTuple):
    entry: str
    # Each parameter of the entry is a request's operand at this position, or 0 if that is None.
    arguments: list[int | None]
    functions: dict[str, Block]

    def as_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@functools.lru_cache(maxsize=16)
def from_text(text: str) -> Module:
    entry, arguments, functions = json.loads(text)
    return Module(entry, arguments, {name: _block(*block) for name, block in functions.items()})


def _block(parameters: list[int], operations: list[Any], results: list[int]) -> Block:
    return Block(parameters, [_operation(*fields) for fields in operations], results)


def _operation(
    name: str, operands: Any, results: Any, types: Any, attributes: Any, regions: Any
) -> Operation:
    types = [one and Type(one[0], tuple(one[1])) for one in types]
    regions = [one if isinstance(one, str) else _block(*one) for one in regions]
    return Operation(name, operands, results, types, attributes, regions)
