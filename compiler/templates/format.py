"""A template as JSON, for a cache. Reading one builds tuples of known types, and runs nothing.

It is one table, in which a tuple names the earlier rows that it holds. Kernels lose
their definitions, which only a compile needs: `families.with_definitions` makes those again.
"""

import json
from collections.abc import Sequence
from typing import Any

from compiler.dtypes import DType, parse_dtype
from compiler.errors import Fault, Place
from compiler.plan import (
    Abi,
    Append,
    Form,
    Growth,
    Kernel,
    Origin,
    Placeholder,
    Sequel,
    Setup,
    Tensor,
)
from compiler.request import Limits
from compiler.steps import Buffer, If, Launch, Repeat, Scalar, While
from compiler.templates.formulas import Instruction, Template, ValueRequest

_TUPLES: dict[str, Any] = {
    x.__name__: x
    for x in (
        *(
            tuple,
            Abi,
            Append,
            ValueRequest,
            Buffer,
            Fault,
            Growth,
            If,
            Kernel,
            Launch,
            Limits,
            Origin,
        ),
        *(Instruction, Place, Placeholder, Repeat, Scalar, Sequel, Setup, Tensor, While),
    )
}
_OBJECTS: dict[str, Any] = {
    "DType": parse_dtype,
    "Form": Form,
    "Template": Template,
    "type": _TUPLES.__getitem__,
}
_LEAVES = (int, str, bool, float, type(None))


class _NotData(Exception):
    pass


def encode(template: Template, origin: Origin) -> bytes | None:
    """The template as JSON, or None if one of its sizes is a Python function of the others."""
    table = _Table(origin)
    try:
        table.row_of((template, origin))
    except _NotData:
        return None
    return json.dumps(table.rows, separators=(",", ":")).encode()


def decode(text: bytes) -> tuple[Template, Origin] | None:
    """What `encode` was given, or None if the text is no template."""
    values: list[Any] = []
    try:
        for row in json.loads(text):
            if type(row) is not list:
                values.append(row)
                continue
            kind, parts = row[0], map(values.__getitem__, row[1:])
            is_tuple = kind in _TUPLES
            values.append(
                tuple.__new__(_TUPLES[kind], parts) if is_tuple else _OBJECTS[kind](*parts)
            )
        template, origin = values[-1]
    except (ValueError, TypeError, LookupError):
        return None
    return (template, origin) if (type(template), type(origin)) == (Template, Origin) else None


class _Table:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self.rows: list[Any] = []
        self._numbers: dict[object, int] = {}

    def row_of(self, value: Any) -> int:
        kind = type(value)
        if kind is bytes:
            return self.row_of(self._origin)
        is_leaf = kind in _LEAVES
        key = (kind, value) if is_leaf else (kind.__name__, *map(self.row_of, _parts(value)))
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self.rows)
            self.rows.append(value if is_leaf else key)
        return number


def _parts(value: object) -> Sequence[object]:
    match value:
        case tuple():
            assert type(value).__name__ in _TUPLES, f"the format lacks {type(value)}"
            return value
        case DType():
            return [value.name]
        case type():
            return [value.__name__]
        case Form():
            return [value.steps, value.sequel]
        case Template():
            return [tuple(value.constants), tuple(value.instructions)]
    raise _NotData
