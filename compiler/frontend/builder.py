"""Building the `tf` stage, a typed graph of ops. Every front end goes through this."""

import math
from collections.abc import Callable, Hashable, Sequence

from compiler.dtypes import BOOLEAN, INT64, DType, names
from compiler.errors import LimitError, ProgramError, quoted
from compiler.frontend.names import find_op
from compiler.ir.counted import counted_loop, results_of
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


def carry(value: Value, dtype: DType) -> Value:
    """`value` as a `dtype` that, if a half, is not rounded below float32."""
    return value if value.dtype is dtype else node("carry", dtype, (value,), None, value.shape)


class Builder:
    """Sizes, in shapes and in attributes, may be `Symbolic`. Dtypes never mix by themselves."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._traced: dict[Hashable, Value | tuple[Value, ...]] = {}

    def input(self, position: int, dtype: DType, shape: Shape) -> Value:
        return node("input", dtype, (), position, shape)

    def scalar(self, number: Number, dtype: DType) -> Value:
        """A number, wrapped or rounded to the dtype's carrier. A size stays a kernel's argument."""
        if isinstance(number, Symbolic):
            return self.size(number, dtype)
        if dtype.is_integer and isinstance(number, float) and not number.is_integer():
            raise ProgramError(f"{number:g} is not a whole number, which {dtype} needs")
        return node("literal", dtype, (), const(number, dtype.carrier))

    def size(self, size: int, dtype: DType = INT64) -> Value:
        """A number that comes from the shapes, so that another value of it compiles nothing."""
        return carry(node("count", INT64, (), size), dtype)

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
        return carry(node("table", dtype.carrier, (), bits, shape), dtype)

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
        if isinstance(typed, Value):
            return (node(op.name, typed.dtype, tuple(operands), attrs, typed.shape),)
        return results_of(node(op.name, BOOLEAN, tuple(operands), attrs), typed)

    def loop(
        self, trips: int, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> tuple[Value, ...]:
        """`state = step(trip, *state)` for each int64 `trip` in range(trips), traced once."""

        def counting(trip: Value, *state: Value) -> Sequence[Value]:
            return [self.call("AddV2", trip, self.scalar(1, INT64)), *step(trip, *state)]

        return counted_loop(trips, [self.scalar(0, INT64), *initial], counting)[1:]

    def _result_types(
        self, op: Op, operands: Sequence[Value], attrs: Attrs
    ) -> Value | tuple[Value, ...]:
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

        return typed(traced) if isinstance(traced, Value) else tuple(map(typed, traced))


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
