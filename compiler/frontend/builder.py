"""Building the `tf` stage, a typed graph of ops. Every front end goes through this."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, INT64, DType, names
from compiler.errors import Fault, LimitError, Place, ProgramError, quoted
from compiler.frontend.names import find_op
from compiler.ir.hlo.flow import FLOW, TRIP, TensorBranch, TensorLoop, placeholder, results_of
from compiler.ir.provenance import current_provenance
from compiler.ir.rewrite import walk
from compiler.ir.sizes import Symbolic
from compiler.ir.value import Number, Value, const, node, to_bits
from compiler.ops.table import OPS, Op
from compiler.request import Limits, Shape

Attrs = tuple[tuple[str, Hashable], ...]

# A grid of 2^31 blocks covers this many elements in every schedule.
MOST_ELEMENTS = 2**38


def check_shape(shape: Shape, limits: Limits) -> None:
    if len(shape) > limits.rank:
        raise LimitError(f"rank {len(shape)} is over the limit of {limits.rank}")
    if any(size < 0 for size in shape):
        raise ProgramError(f"shape {quoted(list(shape))} has a negative size")
    if math.prod([size or 1 for size in shape]) > MOST_ELEMENTS:
        raise LimitError(f"shape {quoted(list(shape))} is over the limit of 2^38 elements")


def implicit_cast(value: Value, dtype: DType) -> Value:
    """`value` in another dtype, as promotion converts it.

    Halves are computed in float32. Unlike the op Cast, this does not round a value to a half.
    """
    if value.op == "bounded":
        return node("bounded", dtype, (implicit_cast(value.args[0], dtype),), None, value.shape)
    return (
        value if value.dtype is dtype else node("implicit_cast", dtype, (value,), None, value.shape)
    )


class _Typed(NamedTuple):
    """Stand-ins that have the types of an op's results, and whether the op can fail at run time."""

    results: Value | tuple[Value, ...]
    may_fail: bool


class Builder:
    """Adds ops to a graph, and checks their types.

    Sizes, in shapes and in attributes, may be `Symbolic`. Operands are never promoted.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        # Where the ops that are now being built come from. An error at run time names it.
        self.place = Place()
        self._traced: dict[Hashable, _Typed] = {}
        # The values that are in scope, which leaves out those of finished bodies. Each maps to what
        # was returned for it: the value itself, or a wrapper that has its place in the source.
        self._built: dict[Value, Value] = {}
        # For each body that is being traced, how much had been built when it began.
        self._bodies: list[int] = []

    def input(self, position: int, dtype: DType, shape: Shape) -> Value:
        return node("input", dtype, (), position, shape)

    def scalar(self, number: Number, dtype: DType) -> Value:
        """A constant, wrapped or rounded to the dtype's carrier. A size is a kernel argument."""
        if isinstance(number, Symbolic):
            return self.size(number, dtype)
        if dtype.is_integer and isinstance(number, float) and not number.is_integer():
            raise ProgramError(f"{number:g} is not a whole number, which {dtype} needs")
        return node("literal", dtype, (), const(number, dtype.carrier))

    def size(self, size: int, dtype: DType = INT64) -> Value:
        """A size as a scalar. It is a kernel argument, so another size compiles no new kernel."""
        return implicit_cast(node("count", INT64, (), size), dtype)

    def constant(self, numbers: Sequence[Number], dtype: DType, shape: Shape) -> Value:
        """A small tensor that is written into the kernel. `numbers` are in row-major order."""
        if len(numbers) == 1 or not numbers:
            one = self.scalar(numbers[0] if numbers else 0, dtype)
            return self.call("BroadcastTo", one, shape=shape)
        if dtype.kind == "complex":
            re = self.constant([x.real for x in numbers], dtype.part, shape)
            im = self.constant([x.imag for x in numbers], dtype.part, shape)
            return self.call("Complex", re, im)
        bits = tuple(to_bits(number, dtype.carrier) for number in numbers)
        return implicit_cast(node("table", dtype.carrier, (), bits, shape), dtype)

    def swapped(self, x: Value) -> Value:
        """`x` with its last two axes exchanged, if it has two."""
        if (rank := len(x.shape)) < 2:
            return x
        return self.call("Transpose", x, perm=(*range(rank - 2), rank - 1, rank - 2))

    def call(self, name: str, *operands: Value, **attrs: object) -> Value:
        """An op with one result, by name. Attributes are as in a request, or DTypes."""
        (result,) = self.call_all(name, *operands, **attrs)
        return result

    def call_all(self, name: str, *operands: Value, **attrs: object) -> tuple[Value, ...]:
        op = OPS.get(name) or find_op(name)
        return self.apply(op, operands, op.parse_attrs(attrs))

    def apply(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> tuple[Value, ...]:
        """The op's results, for attributes from `op.parse_attrs`."""
        key = (op, attrs, *[(x.dtype, x.shape) for x in operands])
        if (typed := self._traced.get(key)) is None:
            typed = self._traced[key] = self._result_types(op, operands, attrs)
        like = typed.results
        if not isinstance(like, Value):
            return self._all_built(results_of(node(op.name, BOOLEAN, tuple(operands), attrs), like))
        result = node(op.name, like.dtype, tuple(operands), attrs, like.shape)
        if typed.may_fail and self.place != Place() and result not in self._built:
            located = node("located", result.dtype, (result,), self.place, result.shape)
            self._built[result] = self.built(located)
        return (self.built(result),)

    def built(self, value: Value) -> Value:
        """Notes that a value is computed here, so that a later body does not compute it again."""
        if provenance := current_provenance():
            provenance.built(value, self.place)
        return self._built.setdefault(value, value)

    def _all_built(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(map(self.built, values))

    def check(self, x: Value, is_wrong: Value, cause: str) -> Value:
        """`x`, but the run fails if a result depends on an element where `is_wrong` is true."""
        is_wrong = self.call("BroadcastTo", is_wrong, shape=x.shape) if x.shape else is_wrong
        key = node("check", x.dtype, (x, is_wrong), Fault(cause), x.shape)
        checked = node("check", x.dtype, (x, is_wrong), Fault(cause, self.place), x.shape)
        return self._built.setdefault(key, self.built(checked))

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        """The context for tracing a body. What is built in it is computed only if the body runs."""
        self._bodies.append(len(self._built))
        try:
            yield
        finally:
            count = self._bodies.pop()
            while len(self._built) > count:
                self._built.popitem()

    @property
    def is_in_body(self) -> bool:
        return bool(self._bodies)

    def can_run_first(self, values: Sequence[Value]) -> bool:
        """Whether the values can be computed before the bodies that are being traced.

        They can if they use no loop's state, hold no loop or branch, and cannot fail.
        """
        if not self._bodies:
            return True
        outside = set(itertools.islice(self._built.values(), self._bodies[0]))
        return all(x.op not in ("state", "check", "located", *FLOW) for x in walk(values, outside))

    def closed(self, flow: TensorLoop | TensorBranch) -> tuple[Value, ...]:
        """The results of a loop or a branch whose bodies have been traced."""
        if not (provenance := current_provenance()):
            return self._all_built(flow.closed(self._built))
        roots = flow.following if isinstance(flow, TensorLoop) else flow.then + flow.otherwise
        provenance.traced(roots, self.place)
        results = flow.closed(self._built)
        provenance.closed(walk(roots, self._built), results, self.place)
        return self._all_built(results)

    def loop(
        self,
        trips: int | Value,
        initial: Sequence[Value],
        step: Callable[..., Sequence[Value]],
        most: int | None = None,
    ) -> tuple[Value, ...]:
        """`state = step(trip, *state)` for each int64 `trip` in range(trips), traced once.

        `trips` may be an int64 scalar, and `most` is then any bound that is known for it.
        """
        if not isinstance(trips, Value) and trips <= 0:
            return tuple(initial)
        return self._loop(trips, most, initial, step)

    def while_loop(
        self,
        initial: Sequence[Value],
        step: Callable[..., Sequence[Value]],
        most: int | None = None,
    ) -> tuple[Value, ...]:
        """As `loop`, for as long as the first value of the state, a bool scalar, is true."""
        return self._loop(None, most, initial, step)

    def _loop(
        self,
        count: int | Value | None,
        most: int | None,
        initial: Sequence[Value],
        step: Callable[..., Sequence[Value]],
    ) -> tuple[Value, ...]:
        trip, *state = map(placeholder, (TRIP, *initial))
        with self.body():
            following = tuple(step(trip, *state))
        return self.closed(TensorLoop(count, most, trip, tuple(state), tuple(initial), following))

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
    ) -> tuple[Value, ...]:
        """The results of the arm that a bool scalar picks. The other has no effect."""
        arms = []
        for arm in (then, otherwise):
            with self.body():
                arms.append(tuple(arm()))
        return self.closed(TensorBranch(condition, *arms))

    def _result_types(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> _Typed:
        """An op's definition is also its rule for the results' types and shapes."""
        dtype = _common_dtype(op, operands)
        stand_ins = [
            node("input", x.dtype.carrier if op.widens_halves else x.dtype, (), -1, x.shape)
            for x in operands
        ]
        traced = op.define(*stand_ins, **dict(attrs))
        named = [value for _, value in attrs if isinstance(value, DType)]

        def typed(result: Value) -> Value:
            check_shape(result.shape, self.limits)
            is_carried = dtype is not None and result.dtype is dtype.carrier and not named
            return self.input(-1, dtype if dtype and is_carried else result.dtype, result.shape)

        if not isinstance(traced, Value):
            return _Typed(tuple(map(typed, traced)), may_fail=False)
        return _Typed(
            typed(traced), bool(op.indices) and any(x.op == "check" for x in walk([traced]))
        )


def _common_dtype(op: Op, operands: Sequence[Value]) -> DType | None:
    """The type of the operands that are neither conditions nor indices, if there are any."""
    if len(operands) != len(op.inputs) and not (op.variadic and operands):
        raise ProgramError(
            f"{op.name} takes the operands ({', '.join(op.inputs)}), but was given {len(operands)}"
        )
    dtypes = []
    for at, operand in enumerate(operands):
        if at in op.conditions and operand.dtype is not BOOLEAN:
            raise ProgramError(f"{op.name}'s {op.inputs[at]} must be bool, not {operand.dtype}")
        if at in op.indices and not operand.dtype.is_integer:
            raise ProgramError(f"{op.name}'s {op.inputs[at]} must be integers, not {operand.dtype}")
        if at not in op.conditions and at not in op.indices and operand.dtype not in dtypes:
            dtypes.append(operand.dtype)
    if len(dtypes) > 1:
        raise ProgramError(
            f"{op.name} was given {dtypes[0]} and {dtypes[1]}, and dtypes never mix by "
            "themselves: convert one with Cast"
        )
    if dtypes and dtypes[0] not in op.dtypes:
        raise ProgramError(f"{op.name} does not take {dtypes[0]}; it takes {names(op.dtypes)}")
    return dtypes[0] if dtypes else None
