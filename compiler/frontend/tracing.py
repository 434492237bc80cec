"""The state of the trace in progress, which the functions of the language add their ops to."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from compiler.dtypes import BOOLEAN, COMPLEX128, FLOAT64, DType
from compiler.errors import LimitError, Place, ProgramError
from compiler.frontend.bounded import BoundedBuilder
from compiler.frontend.builder import Builder
from compiler.frontend.counts import as_size, is_count
from compiler.frontend.inputs import Input
from compiler.ir.value import Number, Value
from compiler.ops.table import OPS, Op
from compiler.request import Limits
from compiler.stopping import checkpoint

# Planning has a budget of steps. A step is a piece of syntax that is interpreted, or an item of a
# list that is made or read.
_LEAST_STEPS = 60_000
_STEPS_PER_OP = 40
_LIST_ROOM = 2**20


class MustUnroll(Exception):
    """What a loop or a branch computes has to be known when planning.

    The loop must then be unrolled, or the branch decided. With `may_peel`, peeling off the loop's
    first trip may be enough.
    """

    def __init__(self, flow: Hashable, reason: str, may_peel: bool = False) -> None:
        self.flow, self.reason, self.may_peel = flow, reason, may_peel


class TracingContext:
    """What one trace of a program has built and found out so far."""

    def __init__(
        self, limits: Limits, inputs: Sequence[Input], default: DType | None, ranked: bool = True
    ) -> None:
        self.builder = BoundedBuilder(limits)
        self.limits = limits
        self.inputs = inputs
        # The request's dtype, which a bare number takes when nothing else gives it one.
        self.default = default
        self.ranked = ranked
        # Whether a size that only a run can tell may be given to an array as an extent.
        self.makes_extents = True
        self.ops = 0
        self.steps_left = _LEAST_STEPS + _STEPS_PER_OP * limits.expression_ops
        # The loop or the branch that each piece of state, and each result, belongs to.
        self.flows: dict[Value, Hashable] = {}
        # The values of loops' counters whose ranges are known when planning.
        self.counters: set[Value] = set()
        # The loop state that stands for a Python int, but may have wrapped in int64.
        self.wrapping: set[Value] = set()
        # The loops and branches that are being traced, each with the serial number that it began
        # at. An array or a list with a lower number was made before it.
        self.bodies: list[tuple[Hashable, int]] = []
        # The token is a bool that is always true. It depends on the body's checks that no value
        # depends on, such as assertions, so computing it runs them.
        self.token: Value | None = None
        # The final condition of each outermost loop that may never end. Such a loop must run even
        # if no output uses it.
        self.loop_flags: tuple[Value, ...] = ()
        # A number for each array whose identity a loop or a branch has to track.
        self.identities: dict[Hashable, int] = {}
        # The arrays that may share their memory with others.
        self.sharing: set[Any] = set()
        # Each loop's most trips, or None for no bound, by the serial number that its body began at.
        self.trips: dict[int, int | None] = {}
        # The appends to lists that grow, and the bytes for a list whose loop has no bound.
        self.appends: list[Any] = []
        self.list_room = _LIST_ROOM
        # The results that are in no cell yet, and that NumPy would lay out in C order.
        self.row_major: set[object] = set()
        # Whether a body has needed an array whose size has no bound, and whether such an array may
        # be given a guessed bound.
        self.lacks_room = self.guesses_room = False
        # The bool scalars that stand for Python's bools: bare inputs, and comparisons of untyped
        # numbers. In arithmetic they count as untyped too.
        self.python_bools: set[Value] = set()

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
        """Takes steps from the budget, which bounds the time and memory that any text can take."""
        checkpoint.get()()
        self.steps_left -= steps
        if self.steps_left < 0:
            raise LimitError("the expression takes too many steps to plan: send it in parts")

    def count_op(self) -> None:
        self.ops += 1
        if self.ops > self.limits.expression_ops:
            raise LimitError(
                f"the expression is over the limit of {self.limits.expression_ops} ops"
            )

    @contextlib.contextmanager
    def body(self, flow: Hashable, began: int) -> Iterator[None]:
        """The context for tracing a loop's body or a branch's arm, which has a token of its own."""
        token, self.token = self.token, None
        self.bodies.append((flow, began))
        try:
            with self.builder.body():
                yield
        finally:
            self.bodies.pop()
            self.token = token

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """The context for tracing ops that come from this place in the source."""
        outer, self.builder.place = self.builder.place, place
        try:
            yield
        finally:
            self.builder.place = outer

    def changing(self, serial: int, what: str) -> None:
        """Raises if a body, which is traced only once, changes an object that is older than it."""
        if self.bodies and serial < self.bodies[-1][1]:
            raise MustUnroll(self.bodies[-1][0], f"it changes {what}")

    def fail_if(self, is_wrong: Value, cause: str) -> None:
        """Makes the run fail if it gets here and the bool is true, even if no output needs that."""
        self.add_token(self.builder.check(self.builder.scalar(True, BOOLEAN), is_wrong, cause))

    def add_token(self, token: Value) -> None:
        self.token = token if self.token is None else op("LogicalAnd", self.token, token)

    def need_shapes(self, what: str) -> None:
        if not self.ranked:
            raise ProgramError(f"{what} needs shapes: only elementwise kernels are unranked")


_current: ContextVar[TracingContext] = ContextVar("tracing")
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
