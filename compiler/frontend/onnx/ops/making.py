"""Ops that make a tensor from shapes and numbers."""

from compiler.dtypes import FLOAT32, INT64
from compiler.frontend.arrays.indexing import along
from compiler.frontend.functions.moving import band, tril, triu
from compiler.frontend.onnx.ops.common import add, constant, less, literal, number_of, sizes_of
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.onnx.program import Constant, dtype_of
from compiler.frontend.tensors import cast, full, reshaped, select
from compiler.frontend.tracing import op
from compiler.ir.sizes import is_size
from compiler.ir.value import Value


@onnx_op("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = x.shape[start:end]
    return constant(sizes, INT64, (len(sizes),))


@onnx_op("Size")
def size_of(x: Value) -> Value:
    return constant([x.size], INT64, ())


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Constant | None = None) -> Value:
    sizes = sizes_of(shape, "the shape")
    if value is None:
        return full(0, FLOAT32, sizes)
    return op("BroadcastTo", reshaped(literal(Constant(*value)), ()), shape=sizes)


@onnx_op("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (number_of(x, "a range's ends and step") for x in (start, limit, delta))
    return op("Range", start=first, limit=last, delta=step, dtype=start.dtype)


@onnx_op("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int = 0) -> Value:
    rows, columns = x.shape
    return cast(band("Equal", rows, columns, k), dtype_of(dtype) if dtype else x.dtype)


@onnx_op("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    return (triu if upper else tril)(x, 0 if k is None else number_of(k, "k"))


@onnx_op("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int, version: int) -> Value:
    count, indices = number_of(depth, "the depth"), cast(indices, INT64)
    count = count if is_size(count) else int(count)
    if version >= 11:
        indices = select(less(indices, 0), add(indices, count), indices)
    on, off = along(values, 0, 1, None), along(values, 0, None, 1)
    return op("OneHot", indices, on, off, depth=count, axis=axis)
