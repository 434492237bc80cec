"""The program that is being traced, which the functions of the language add their ops to."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar

from compiler.dtypes import COMPLEX128, FLOAT64, DType
from compiler.errors import LimitError, ProgramError
from compiler.frontend.arrays.counts import as_size, is_count
from compiler.frontend.builder import Builder
from compiler.frontend.inputs import Input
from compiler.ir.value import Number, Value
from compiler.ops.table import OPS, Op
from compiler.request import Limits

# A step is a piece of syntax that is interpreted, or an item of a list that is made or read.
_LEAST_STEPS = 60_000
_STEPS_PER_OP = 40


class MustUnroll(Exception):
    """Something that varies from trip to trip of a loop has to be known when planning."""

    def __init__(self, loop: Hashable, reason: str) -> None:
        self.loop, self.reason = loop, reason


class Tracing:
    def __init__(
        self, limits: Limits, inputs: Sequence[Input], default: DType | None, ranked: bool = True
    ) -> None:
        self.builder = Builder(limits)
        self.limits = limits
        self.inputs = inputs
        # The request's dtype, which a bare number takes when nothing else gives it one.
        self.default = default
        self.ranked = ranked
        self.ops = 0
        self.steps_left = _LEAST_STEPS + _STEPS_PER_OP * limits.expression_ops
        # The loop that each piece of loop state belongs to, and each counter's number of trips.
        self.loops: dict[Value, Hashable] = {}
        self.trips: dict[Value, int] = {}
        # The loops that are being traced, each with the serial number at which it began.
        self.counting: list[tuple[Hashable, int]] = []
        # Bare bools, and comparisons of numbers alone. In arithmetic they count as untyped.
        self.plain_bools: set[Value] = set()

    @property
    def has_doubles(self) -> bool:
        return any(x.dtype in (FLOAT64, COMPLEX128) for x in self.inputs)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def spend(self, steps: int) -> None:
        """Bounds the time and the memory that any text can take."""
        self.steps_left -= steps
        if self.steps_left < 0:
            raise LimitError("the expression takes too many steps to plan: send it in parts")

    def count_op(self) -> None:
        self.ops += 1
        if self.ops > self.limits.expression_ops:
            raise LimitError(
                f"the expression is over the limit of {self.limits.expression_ops} ops"
            )

    def changing(self, serial: int, what: str) -> None:
        """A loop that is traced once cannot change a list or an iterator from before it."""
        if self.counting and serial < self.counting[-1][1]:
            raise MustUnroll(self.counting[-1][0], f"it changes {what}")

    def need_shapes(self, what: str) -> None:
        if not self.ranked:
            raise ProgramError(f"{what} needs shapes: only elementwise kernels are unranked")


_current: ContextVar[Tracing] = ContextVar("tracing")
current = _current.get


def op(name: str, *operands: Value | Number, **attrs: object) -> Value:
    """An op with one result. A Python number takes the dtype of the tensors beside it."""
    builder = current().builder
    values = [
        x if isinstance(x, Value) else _scalar(builder, x, _dtype_among(OPS[name], operands))
        for x in operands
    ]
    return builder.call(name, *values, **attrs)


def _dtype_among(callee: Op, operands: Sequence[Value | Number]) -> DType:
    others = callee.conditions | callee.indices
    return next(
        x.dtype for at, x in enumerate(operands) if isinstance(x, Value) and at not in others
    )


def _scalar(builder: Builder, number: Number, dtype: DType) -> Value:
    return (
        builder.size(as_size(number), dtype) if is_count(number) else builder.scalar(number, dtype)
    )
