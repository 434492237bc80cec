"""Logic, and the bits of integers."""

from compiler.dtypes import BOOL, INTEGER, UINT8
from compiler.ir.hlo.tensor import cast
from compiler.ir.machine import popcount
from compiler.ir.value import Value
from compiler.math import exact
from compiler.ops.table import Condition, op


@op("LogicalAnd", BOOL)
def logical_and(x: Condition, y: Condition) -> Value:
    """x and y."""
    return x & y


@op("LogicalOr", BOOL)
def logical_or(x: Condition, y: Condition) -> Value:
    """x or y."""
    return x | y


@op("LogicalNot", BOOL)
def logical_not(x: Condition) -> Value:
    """not x."""
    return ~x


@op("BitwiseAnd", BOOL | INTEGER, aliases=("and",))
def bitwise_and(x: Value, y: Value) -> Value:
    """The bits set in both x and y."""
    return x & y


@op("BitwiseOr", BOOL | INTEGER, aliases=("or",))
def bitwise_or(x: Value, y: Value) -> Value:
    """The bits set in x or y."""
    return x | y


@op("BitwiseXor", BOOL | INTEGER, aliases=("xor", "logical_xor"))
def bitwise_xor(x: Value, y: Value) -> Value:
    """The bits set in just one of x and y."""
    return x ^ y


@op("Invert", BOOL | INTEGER, aliases=("not", "bitwise_not"))
def invert(x: Value) -> Value:
    """Every bit of x, flipped."""
    return ~x


@op("LeftShift", INTEGER, aliases=("shift_left",))
def left_shift(x: Value, y: Value) -> Value:
    """x << y. The count is read as unsigned, and the width or more gives 0."""
    return exact.shift_left(x, y)


@op("RightShift", INTEGER, aliases=("shift_right",))
def right_shift(x: Value, y: Value) -> Value:
    """x >> y: arithmetic on signed types, logical on unsigned ones."""
    return shift_right_arithmetic(x, y) if x.dtype.kind == "signed" else shift_right_logical(x, y)


@op("ShiftRightArithmetic", INTEGER)
def shift_right_arithmetic(x: Value, y: Value) -> Value:
    """x >> y, filling with the top bit. The count is read as unsigned."""
    return exact.shift_right_arithmetic(x, y)


@op("ShiftRightLogical", INTEGER)
def shift_right_logical(x: Value, y: Value) -> Value:
    """x >> y, filling with zeros. The count is read as unsigned."""
    return exact.shift_right_logical(x, y)


@op("PopulationCount", INTEGER, aliases=("popcnt", "popcount"))
def population_count(x: Value) -> Value:
    """How many bits of x are set, as uint8."""
    return cast(popcount(x), UINT8)
