"""The op table. Validation, `/v1/ops`, the op reference and the tests all read it."""

import inspect
import typing
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from compiler.dtypes import DType, DTypes
from compiler.errors import ProgramError, quoted
from compiler.ir.value import Value

Definition = TypeVar("Definition", bound=Callable[..., Value | tuple[Value, ...]])

# An operand that is bool whatever the type of the others.
Condition = typing.Annotated[Value, "bool"]
# An operand of any integer type, whatever the type of the others.
Indices = typing.Annotated[Value, "integer"]

REQUIRED = inspect.Parameter.empty

_ATTRIBUTE_ALIASES = {
    "dim": "axis",
    "axes": "axis",
    "keepdim": "keepdims",
    "dtype": "to",
    "dstt": "to",
    "type": "to",
    "outputtype": "to",
}


class Attribute(NamedTuple):
    name: str
    parse: Callable[[object], Hashable]
    default: object

    @property
    def description(self) -> str:
        return inspect.getdoc(self.parse) or ""


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    family: str
    summary: str
    inputs: tuple[str, ...]
    # Whether the one name in `inputs` stands for any number of operands, from one up.
    variadic: bool
    conditions: frozenset[int]
    indices: frozenset[int]
    attrs: tuple[Attribute, ...]
    dtypes: DTypes
    aliases: tuple[str, ...]
    max_ulps: int | None
    elementwise: bool
    widens_halves: bool
    rounds_operands: bool
    define: Callable[..., Any]

    def parse_attrs(self, given: Mapping[str, object]) -> tuple[tuple[str, Hashable], ...]:
        """Every attribute in its canonical form, with the defaults filled in."""
        known = {attr.name.replace("_", ""): attr.name for attr in self.attrs}
        values: dict[str, object] = {}
        for spelling, value in given.items():
            word = spelling.replace("_", "").lower()
            name = known.get(_ATTRIBUTE_ALIASES.get(word, word))
            if name is None:
                takes = ", ".join(known.values()) or "none"
                raise ProgramError(
                    f"{self.name} has no attribute {quoted(spelling)}; it takes {takes}"
                )
            if name in values:
                raise ProgramError(f"{self.name} was given attribute {name} twice")
            values[name] = value
        return tuple((attr.name, self._parse(attr, values)) for attr in self.attrs)

    def _parse(self, attr: Attribute, values: Mapping[str, object]) -> Hashable:
        value = values.get(attr.name, attr.default)
        if value is REQUIRED:
            raise ProgramError(f"{self.name} needs the attribute {attr.name}: {attr.description}")
        try:
            return attr.parse(value)
        except TypeError:
            raise ProgramError(
                f"{self.name}'s {attr.name} must be {attr.description}, not {quoted(value)}"
            ) from None


OPS: dict[str, Op] = {}
# Importers build these ops, and no request can name them.
INTERNAL_OPS: dict[str, Op] = {}


def _plain(default: object) -> object:
    """A default as a request would give it."""
    return default.name if isinstance(default, DType) else default


def op(
    name: str,
    dtypes: DTypes,
    *,
    aliases: tuple[str, ...] = (),
    max_ulps: int | None = 0,
    elementwise: bool = True,
    widens_halves: bool = True,
    rounds_operands: bool = False,
    is_internal: bool = False,
) -> Callable[[Definition], Definition]:
    """Add an op. Its function takes operands by position and attributes by keyword.

    It returns a value, or a tuple for several results.
    The docstring is the summary, and an attribute's annotation comes from `attributes`. The
    function sees halves as float32 unless `widens_halves` is off, and with `rounds_operands` they
    are first rounded to the half. `max_ulps` bounds the error in float32 and float64, and is None
    for an op that carries the error of its steps.
    """

    def declare(define: Definition) -> Definition:
        parameters = inspect.signature(define).parameters.values()
        operands = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        (INTERNAL_OPS if is_internal else OPS)[name] = Op(
            name=name,
            family=define.__module__.rpartition(".")[2],
            summary=" ".join((define.__doc__ or "").split()),
            inputs=tuple(p.name for p in operands),
            variadic=any(p.kind is p.VAR_POSITIONAL for p in operands),
            conditions=frozenset(i for i, p in enumerate(operands) if p.annotation is Condition),
            indices=frozenset(i for i, p in enumerate(operands) if p.annotation is Indices),
            attrs=tuple(
                Attribute(p.name, typing.get_args(p.annotation)[1], _plain(p.default))
                for p in parameters
                if p.kind is p.KEYWORD_ONLY
            ),
            dtypes=dtypes,
            aliases=aliases,
            max_ulps=max_ulps,
            elementwise=elementwise,
            widens_halves=widens_halves,
            rounds_operands=rounds_operands,
            define=define,
        )
        return define

    return declare
