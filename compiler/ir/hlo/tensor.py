"""The `hlo` ops that are not plain machine ops: casts, shapes, reductions and products."""

import math
from typing import Literal, NamedTuple

from compiler.dtypes import INT64, DType
from compiler.ir.value import Value, broadcast, combine, common_shape, const, is_shape, node
from compiler.request import Precision, Shape

# The combiners with a dot in their names are made by `passes/scalar/rescale.py` and
# `passes/split.py`.
Combiner = Literal[
    "add",
    "mul",
    "max",
    "min",
    "mean",
    "add.scaled",
    "add.scale",
    "mul.scaled",
    "mul.scale",
    "add.exp",
]


class Reduction(NamedTuple):
    combiner: Combiner
    axes: Shape


class Product(NamedTuple):
    """The attribute of `dot`."""

    precision: Precision = "highest"
    # If its depth is split, the number of ranges, which the result's first axis counts.
    splits: int | None = None


class Panels(NamedTuple):
    """The attribute of `packed_dot`, whose right operand is laid out as a backend wants it.

    Its shape is [panels, depth / group, columns in a panel, group], after an axis for the batch if
    each of its products has a matrix of its own. A group may also be one element of 32 bits.
    """

    # The steps of the depth that one instruction multiplies and adds.
    group: int
    # With several, each block of columns has its own panels, and A is [rows, blocks, depth].
    column_blocks: int = 1


# A sum of more products of bytes than this, each less its zero point, could overflow int32.
MOST_BYTE_PRODUCTS = (2**31 - 1) // 255**2
# A deeper product runs as a reduction, which can be split. One tile would be too long a task.
DEEPEST_TILED = 1 << 24


# The attribute of a cast that widens an operand of a product of halves. It tells that product from
# one of float32s, whose operand only happens to come from a half.
HALF_FACTOR = "factor"
# The same, in `hlo` only, where the program's own Cast has rounded the operand.
CAST_FACTOR = "cast factor"


def is_zero(x: Value) -> bool:
    """Whether it is the constant 0, with no sign."""
    return x.op == "const" and not x.attr


def cast(x: Value, dtype: DType) -> Value:
    """The Cast op's conversion: defined for every pair of types and every value."""
    return x if x.dtype is dtype else combine("cast", dtype, (x,))


def count(size: int, dtype: DType = INT64) -> Value:
    """An integer that comes from the shapes, and so is a kernel's argument, not a constant."""
    return node("count", dtype, (), size)


def reshape(x: Value, shape: Shape) -> Value:
    if x.op == "const":
        return node("const", x.dtype, (), x.attr, shape)
    x = before_reshape(x)
    return x if is_shape(x, shape) else node("reshape", x.dtype, (x,), None, shape)


def before_reshape(x: Value) -> Value:
    return x.args[0] if x.op == "reshape" else x


def identity(combiner: Combiner, dtype: DType, shape: Shape = ()) -> Value:
    """The value that `combiner` leaves its other operand unchanged by."""
    lowest, highest = (dtype.min, dtype.max) if dtype.is_integer else (-math.inf, math.inf)
    return const({"add": 0, "mul": 1, "max": lowest, "min": highest}[combiner], dtype, shape)


def sum_of_one(term: Value) -> Value:
    """The sum of one term. A sum starts from 0, so that it is never -0.0."""
    return term + 0 if term.dtype.kind in ("float", "complex") else term


def reduce(x: Value, combiner: Combiner, axes: Shape) -> Value:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if x.size == 0:
        return identity(combiner, x.dtype, shape)
    if x.size == math.prod(shape):
        return reshape(sum_of_one(x) if combiner == "add" and axes else x, shape)
    return node("reduce", x.dtype, (x,), Reduction(combiner, axes), shape)


def mean(x: Value, axes: Shape) -> Value:
    """A mean is one node, as the sum may overflow where it does not. Its last operand divides."""
    total = reduce(x, "add", axes)
    terms = math.prod(x.shape[axis] for axis in axes)
    if x.size == 0 or terms == 1:
        nan = complex(math.nan, math.nan) if x.dtype.kind == "complex" else math.nan
        return total if terms else const(nan, x.dtype, total.shape)
    divisor = broadcast(cast(count(terms), x.dtype.part), x.shape)
    return node("reduce", x.dtype, (x, divisor), Reduction("mean", axes), total.shape)


def dot(a: Value, b: Value, precision: Precision = "highest") -> Value:
    """Products of the matrices in the last two axes; batches broadcast."""
    batch = common_shape([a.shape[:-2], b.shape[:-2]])
    operands = tuple(broadcast(x, batch + x.shape[-2:]) for x in (a, b))
    return node("dot", a.dtype, operands, Product(precision), (*batch, a.shape[-2], b.shape[-1]))


def is_partial(x: Value) -> bool:
    """Whether its first axis counts the splits of a sum."""
    return x.op == "partial" or (x.op == "dot" and x.attr.splits is not None)


def precision_of(anchor: Value | None) -> Precision:
    """How inexact a product or an attention may be."""
    if anchor is None or anchor.op not in ("dot", "attention"):
        return "highest"
    precision: Precision = anchor.attr.precision
    return precision


def matrices(operand: Value) -> Value:
    """An operand of `dot`, before its batches were broadcast."""
    is_batched = operand.op == "broadcast" and operand.args[0].shape[-2:] == operand.shape[-2:]
    return operand.args[0] if is_batched else operand
