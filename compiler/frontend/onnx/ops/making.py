"""Ops that make a tensor from shapes and numbers."""

import math

from compiler.dtypes import FLOAT32, FLOAT64, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.indexing import slice_axis
from compiler.frontend.arrays.integers import divided_up, greater, minus
from compiler.frontend.functions.moving import band, tril, triu
from compiler.frontend.known import is_within_reach
from compiler.frontend.onnx.graph import Constant, dtype_of
from compiler.frontend.onnx.ops.common import add, div, known_number, less, literal, mul, sub
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.onnx.planning import given_tensors
from compiler.frontend.onnx.shapes import (
    as_extent,
    constant,
    extents_of,
    integers_of,
    size_or_length,
)
from compiler.frontend.tensors import cast, full, iota, reshaped, scalar, select
from compiler.frontend.tracing import current, op
from compiler.ir.rewrite import chain_end
from compiler.ir.sizes import is_size
from compiler.ir.value import Value


@onnx_op("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = [size_or_length(size) for size in x.shape[start:end]]
    return constant(sizes, INT64, (len(sizes),))


@onnx_op("Size")
def size_of(x: Value) -> Value:
    return constant([size_or_length(x.size)], INT64, ())


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Constant | None = None) -> Value:
    sizes = extents_of(shape, "the shape")
    if value is None:
        return full(0, FLOAT32, sizes)
    return op("BroadcastTo", reshaped(literal(Constant(*value)), ()), shape=sizes)


@onnx_op("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype, what = start.dtype, "a range's ends and step"
    start, limit, delta = (reshaped(x, ()) for x in (start, limit, delta))
    given = [_as_integer_if_plain(x) for x in (start, limit, delta)]
    if all(x.dtype.is_integer for x in given):
        (first,), (last,) = integers_of(given[0], what), integers_of(given[1], what)
        step = known_number(given[2], what)
        if not any(isinstance(x, Value) for x in (first, last)):
            return op("Range", start=first, limit=last, delta=step, dtype=dtype)
        if step == 0:
            raise ProgramError("its delta cannot be 0")
        distance = minus(last, first) if step > 0 else minus(first, last)
        count = divided_up(greater(distance, 0), abs(step))
        size = as_extent(count)
        size = known_number(count, "a range's length") if size is None else size
        return cast(add(mul(iota(size), step), first), dtype)
    if all(is_within_reach(x, given_tensors) for x in given):
        first, last, step = (known_number(x, what) for x in (start, limit, delta))
        return op("Range", start=first, limit=last, delta=step, dtype=dtype)
    # Only the length is needed when planning, so other floats need no other plan.
    start, limit, delta = (cast(x, FLOAT64) for x in (start, limit, delta))
    steps = div(sub(limit, start), delta)
    is_endless = op("LogicalNot", op("IsFinite", steps))
    steps = current().builder.check(
        steps, is_endless, "it needs finite ends, and a delta that is not 0"
    )
    size = known_number(op("Maximum", cast(op("Ceil", steps), INT64), 0), "a range's length")
    return cast(add(mul(cast(iota(size), FLOAT64), delta), start), dtype)


def _as_integer_if_plain(x: Value) -> Value:
    """Finds the integer behind a float, as PyTorch casts a length to float to end a range."""
    source = chain_end(x, lambda y: y.op == "Reshape")
    if x.dtype not in (FLOAT32, FLOAT64):
        return x
    if source.op == "Cast" and source.args[0].dtype.is_integer:
        return reshaped(source.args[0], ())
    number = source.attr.number if source.op == "literal" else math.nan
    return scalar(int(number), INT64) if number.is_integer() and abs(number) < 2**24 else x


@onnx_op("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int = 0) -> Value:
    rows, columns = x.shape
    return cast(band("Equal", rows, columns, k), dtype_of(dtype) if dtype else x.dtype)


@onnx_op("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    return (triu if upper else tril)(x, 0 if k is None else known_number(k, "k"))


@onnx_op("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int, version: int) -> Value:
    count, indices = known_number(depth, "the depth"), cast(indices, INT64)
    count = count if is_size(count) else int(count)
    if version >= 11:
        indices = select(less(indices, 0), add(indices, count), indices)
    on, off = slice_axis(values, 0, 1, None), slice_axis(values, 0, None, 1)
    return op("OneHot", indices, on, off, depth=count, axis=axis)
