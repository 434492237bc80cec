"""The `hlo` ops that are not plain machine ops: casts, shapes, reductions, windows and products."""

import math
from typing import Literal, NamedTuple

from compiler.dtypes import UINT64, DType
from compiler.ir.value import Value, broadcast, combine, common_shape, const, node
from compiler.request import Shape

# Those with a dot arise after `hlo`: see `passes/rescale.py`.
Combiner = Literal[
    "add", "mul", "max", "min", "mean", "add.scaled", "add.scale", "mul.scaled", "mul.scale"
]


class Reduction(NamedTuple):
    combiner: Combiner
    axes: Shape


class Transposes(NamedTuple):
    a: bool
    b: bool


class PoolAxis(NamedTuple):
    """How windows slide along the height or the width."""

    size: int
    window: int
    stride: int
    before: int
    after: int

    @property
    def outputs(self) -> int:
        return max(0, (self.size + self.before + self.after - self.window) // self.stride + 1)


class Pooling(NamedTuple):
    height: PoolAxis
    width: PoolAxis
    channels_last: bool

    def output_shape(self, shape: Shape) -> Shape:
        plane = (self.height.outputs, self.width.outputs)
        return (shape[0], *plane, shape[3]) if self.channels_last else (*shape[:2], *plane)


def cast(x: Value, dtype: DType) -> Value:
    """The Cast op's conversion: defined for every pair of types and every value."""
    return x if x.dtype is dtype else combine("cast", dtype, (x,))


def count(elements: int) -> Value:
    """A number that comes from the shapes, and so is an argument of the kernel, not a constant."""
    return node("count", UINT64, (), elements)


def reshape(x: Value, shape: Shape) -> Value:
    if x.op == "reshape":
        x = x.args[0]
    return x if x.shape == shape else node("reshape", x.dtype, (x,), None, shape)


def identity(combiner: Combiner, dtype: DType, shape: Shape = ()) -> Value:
    """The value that `combiner` leaves its other operand unchanged by."""
    lowest, highest = (dtype.min, dtype.max) if dtype.is_integer else (-math.inf, math.inf)
    return const({"add": 0, "mul": 1, "max": lowest, "min": highest}[combiner], dtype, shape)


def reduce(x: Value, combiner: Combiner, axes: Shape) -> Value:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if x.size == 0:
        return identity(combiner, x.dtype, shape)
    if x.size == math.prod(shape):
        return reshape(x, shape)
    return node("reduce", x.dtype, (x,), Reduction(combiner, axes), shape)


def mean(x: Value, axes: Shape) -> Value:
    """One node, as the sum may be out of range where the mean is not. Its last operand divides."""
    total = reduce(x, "add", axes)
    terms = math.prod(x.shape[axis] for axis in axes)
    if x.size == 0 or terms == 1:
        nan = complex(math.nan, math.nan) if x.dtype.kind == "complex" else math.nan
        return total if terms else const(nan, x.dtype, total.shape)
    divisor = broadcast(cast(count(terms), x.dtype.part), x.shape)
    return node("reduce", x.dtype, (x, divisor), Reduction("mean", axes), total.shape)


def dot(a: Value, b: Value, transposes: Transposes) -> Value:
    """Products of the matrices in the last two axes, each at least 2 by 2; batches broadcast."""
    rows, columns = a.shape[-1 if transposes.a else -2], b.shape[-2 if transposes.b else -1]
    shape = (*common_shape([a.shape[:-2], b.shape[:-2]]), rows, columns)
    return node("dot", a.dtype, (a, b), transposes, shape)


def max_pool(x: Value, pooling: Pooling) -> Value:
    return node("max_pool", x.dtype, (x,), pooling, pooling.output_shape(x.shape))


def max_pool_grad(x: Value, grad: Value, pooling: Pooling) -> Value:
    if grad.size == 0:
        return const(0, x.dtype, x.shape)
    return node("max_pool_grad", x.dtype, (x, grad), pooling, x.shape)
