"""What the compiler is asked. Every type here is hashable, so a request can key a memo."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple, cast, get_args

from compiler.errors import ProgramError, quoted

Shape = tuple[int, ...]
# The numbers that a part of a program has computed, and that planning the rest needs.
Reading = tuple[int, ...]
NumberKind = Literal["bool", "int", "float", "complex"]
# How exact a product of float32 must be: see docs/precision.md. Each allows all that those before
# it do.
Precision = Literal["highest", "high", "medium"]

HOST = "host"

_MODEL_OPS = 50_000
# Python's parser holds the interpreter's lock throughout, which stops a service's other work.
_MODEL_EXPRESSION_BYTES = 256 * 1024


def as_shape(sizes: list[int] | None) -> Shape | None:
    return None if sizes is None else tuple(sizes)


def parse_precision(word: object, default: Precision = "highest") -> Precision:
    if word is None:
        return default
    if word not in get_args(Precision):
        raise ProgramError(
            f'the precision must be "highest", "high" or "medium", not {quoted(word)}'
        )
    return cast(Precision, word)


class Program(NamedTuple):
    """An op with its attributes or an expression, from `Program.of`; or `Program.imported`."""

    op: str | None = None
    expr: str | None = None
    # Each attribute has its repr too, since 1, 1.0 and True are equal as keys but differ in
    # meaning.
    attrs: tuple[tuple[str, Hashable, str], ...] = ()
    # A model is checked once, when it is loaded, and so may be far larger than a request's text.
    is_model: bool = False
    # An imported model's format, and what that format's importer wrote for its tracer.
    format: str | None = None
    source: str = ""
    # Whether it draws random numbers from a seed, a uint64 operand between its inputs and weights.
    takes_seed: bool = False

    @classmethod
    def imported(cls, format: str, source: str, takes_seed: bool = False) -> Program:
        return cls(is_model=True, format=format, source=source, takes_seed=takes_seed)

    @property
    def text_length(self) -> int:
        return len(self.expr or self.source)

    @classmethod
    def of(
        cls,
        op: str | None = None,
        expr: str | None = None,
        attrs: Mapping[str, object] | None = None,
    ) -> Program:
        if (op is None) == (expr is None):
            raise ProgramError('give one of "op" and "expr"')
        if attrs and expr is not None:
            raise ProgramError(
                '"attrs" goes with "op"; in an expression write them as keywords, '
                "as in sum(x, axis=0)"
            )
        frozen = {name: _freeze(name, value) for name, value in (attrs or {}).items()}
        return cls(op, expr, tuple((name, value, repr(value)) for name, value in frozen.items()))


def _freeze(name: str, value: object, depth: int = 0) -> Hashable:
    if isinstance(value, list | tuple) and depth < 2:
        return tuple(_freeze(name, item, depth + 1) for item in value)
    if not isinstance(value, str | int | float | None):
        raise ProgramError(
            f"attribute {quoted(name)} must be a number, a word, or a list of those or of lists, "
            f"and cannot hold {quoted(value)}"
        )
    return value


class Operand(NamedTuple):
    """One input as the caller described it. What is None comes from the request's defaults."""

    name: str | None = None
    dtype: str | None = None
    shape: Shape | None = None
    # Set for a bare number with no dtype of its own, which is then typed as a literal is.
    number: NumberKind | None = None
    # A name for each axis whose size is declared to vary. Kernels then serve all such sizes.
    size_names: tuple[str | None, ...] = ()
    # Its elements, in row-major order, if they decide a shape or a count: see `ValuesNeeded`.
    values: tuple[bool | int | float | complex, ...] | None = None
    # Whether it is the same in every call, as a weight is. A plan may then have set-ups.
    constant: bool = False


class Request(NamedTuple):
    program: Program
    operands: tuple[Operand, ...] = ()
    dtype: str | None = None
    shape: Shape | None = None
    # What the program's probes have given so far: see `frontend/readings.py`.
    readings: tuple[Reading, ...] = ()
    precision: Precision = "highest"
    # If it is not 0, the length of the buffers of inputs that grow: see `planning/growth.py`.
    room: int = 0

    def without_constants(self) -> Request:
        """The request with no operand marked constant, so that its plan has no set-ups."""
        return self._replace(operands=tuple(x._replace(constant=False) for x in self.operands))


class Limits(NamedTuple):
    rank: int = 16
    operands: int = 32
    expression_bytes: int = 16 * 1024
    expression_ops: int = 1000
    scalar_instructions: int = 200_000

    def for_models(self) -> Limits:
        return self._replace(
            operands=max(self.operands, _MODEL_OPS),
            expression_bytes=max(self.expression_bytes, _MODEL_EXPRESSION_BYTES),
            expression_ops=max(self.expression_ops, _MODEL_OPS),
            scalar_instructions=max(self.scalar_instructions, 20 * _MODEL_OPS),
        )
