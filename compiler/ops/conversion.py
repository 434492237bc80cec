"""Copying, converting and rounding."""

from compiler.dtypes import ALL, FLOAT, REAL
from compiler.ir import machine
from compiler.ir.hlo import tensor
from compiler.ir.value import Value, const
from compiler.math import exact
from compiler.ops.attributes import ResultType
from compiler.ops.table import op


@op("Identity", ALL, aliases=("copy",))
def identity(input: Value) -> Value:
    """A copy of the input."""
    return input


@op("ZerosLike", ALL)
def zeros_like(x: Value) -> Value:
    """Zeros of the type and shape of x."""
    return const(0, x.dtype, x.shape)


@op("OnesLike", ALL)
def ones_like(x: Value) -> Value:
    """Ones of the type and shape of x."""
    return const(1, x.dtype, x.shape)


@op("Cast", ALL, aliases=("convert", "astype"))
def cast(x: Value, *, to: ResultType) -> Value:
    """x as another dtype, rounded once. Floats truncate and saturate to integers; integers wrap."""
    return tensor.cast(x, to)


@op("Ceil", FLOAT)
def ceil(x: Value) -> Value:
    """The lowest whole number that is not below x."""
    return machine.ceil(x)


@op("Floor", FLOAT)
def floor(x: Value) -> Value:
    """The highest whole number that is not above x."""
    return machine.floor(x)


@op("Trunc", FLOAT)
def trunc(x: Value) -> Value:
    """x without its fraction."""
    return machine.trunc(x)


@op("Rint", FLOAT, aliases=("round_nearest_even",))
def rint(x: Value) -> Value:
    """The nearest whole number, ties to even."""
    return machine.rint(x)


@op("Round", REAL)
def round_to_even(x: Value) -> Value:
    """The nearest whole number, ties to even. Integers are unchanged."""
    return x if x.dtype.is_integer else machine.rint(x)


@op("NextAfter", FLOAT, widens_halves=False)
def next_after(x1: Value, x2: Value) -> Value:
    """The neighbour of x1 in the direction of x2, in their own dtype."""
    return exact.next_after(x1, x2)
