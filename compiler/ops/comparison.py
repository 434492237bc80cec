"""Comparing values, and choosing between them."""

from compiler.dtypes import ALL, FLOAT, REAL
from compiler.ir import machine
from compiler.ir.machine import eq, ne, select
from compiler.ir.value import Value
from compiler.ops.table import Condition, op


@op("Equal", ALL, aliases=("eq",))
def equal(x: Value, y: Value) -> Value:
    """x == y."""
    return eq(x, y)


@op("NotEqual", ALL, aliases=("ne",))
def not_equal(x: Value, y: Value) -> Value:
    """x != y, which is true if either is NaN."""
    return ne(x, y)


@op("Less", REAL, aliases=("lt",))
def less(x: Value, y: Value) -> Value:
    """x < y."""
    return x < y


@op("LessEqual", REAL, aliases=("le",))
def less_equal(x: Value, y: Value) -> Value:
    """x <= y."""
    return x <= y


@op("Greater", REAL, aliases=("gt",))
def greater(x: Value, y: Value) -> Value:
    """x > y."""
    return x > y


@op("GreaterEqual", REAL, aliases=("ge",))
def greater_equal(x: Value, y: Value) -> Value:
    """x >= y."""
    return x >= y


@op("IsFinite", FLOAT)
def is_finite(x: Value) -> Value:
    """Whether x is neither infinite nor NaN."""
    return machine.is_finite(x)


@op("IsInf", FLOAT)
def is_inf(x: Value) -> Value:
    """Whether x is infinite."""
    return machine.is_inf(x)


@op("IsNan", FLOAT)
def is_nan(x: Value) -> Value:
    """Whether x is NaN."""
    return machine.is_nan(x)


@op("SelectV2", ALL, aliases=("where", "select"))
def select_v2(condition: Condition, t: Value, e: Value) -> Value:
    """t where the condition holds, and e elsewhere."""
    return select(condition, t, e)


@op("Maximum", REAL)
def maximum(x: Value, y: Value) -> Value:
    """The larger of x and y. NaN propagates, and -0 is below +0."""
    return machine.maximum(x, y)


@op("Minimum", REAL)
def minimum(x: Value, y: Value) -> Value:
    """The smaller of x and y. NaN propagates, and -0 is below +0."""
    return machine.minimum(x, y)


@op("ClipByValue", REAL, aliases=("clip",))
def clip_by_value(t: Value, clip_value_min: Value, clip_value_max: Value) -> Value:
    """maximum(minimum(t, clip_value_max), clip_value_min)."""
    return machine.maximum(machine.minimum(t, clip_value_max), clip_value_min)


@op("Relu", REAL)
def relu(features: Value) -> Value:
    """maximum(features, 0)."""
    return select(features <= 0, 0, features)


@op("Relu6", REAL)
def relu6(features: Value) -> Value:
    """The features, clipped to between 0 and 6."""
    return select(features > 6, 6, relu(features))


@op("ReluGrad", REAL)
def relu_grad(gradients: Value, features: Value) -> Value:
    """The gradients where the features are above 0, and 0 elsewhere."""
    return select(features > 0, gradients, 0)
