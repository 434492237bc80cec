"""The dtype that NumPy 2 computes mixed operands in."""

import functools
from collections.abc import Sequence

from compiler.dtypes import (
    BOOLEAN,
    COMPLEX64,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    sized,
)
from compiler.frontend.arrays.untyped import KINDS, WIDEST, Operand, highest_kind, kind_of
from compiler.frontend.builder import implicit_cast
from compiler.ir.value import Value


def smallest_float(dtype: DType) -> DType:
    """The float that holds an integer dtype, as in `sqrt(i)`. Floats and complex types stay."""
    return dtype if is_inexact(dtype) else sized("float", min(64, 2 * dtype.bits))


def is_inexact(dtype: DType) -> bool:
    return dtype.kind in ("float", "complex")


@functools.cache
def promote(a: DType, b: DType) -> DType:
    if a is b or b is BOOLEAN:
        return a
    if a is BOOLEAN:
        return b
    if a.is_integer and b.is_integer:
        if a.kind == b.kind:
            return a if a.bits > b.bits else b
        signed, unsigned = (a, b) if a.kind == "signed" else (b, a)
        bits = max(signed.bits, 2 * unsigned.bits)
        return FLOAT64 if bits > 64 else sized("signed", bits)
    parts = [smallest_float(x).part for x in (a, b)]
    bits = max(part.bits for part in parts)
    if "complex" in (a.kind, b.kind):
        return sized("complex", 2 * bits)
    if bits > 16:
        return sized("float", bits)
    return b if a.is_integer else a if b.is_integer else FLOAT32


def result_type(operands: Sequence[Operand]) -> DType:
    """As NumPy's. An untyped number counts only if its kind is higher than the tensors'."""
    kind = highest_kind(operands)
    dtypes = [x.dtype for x in operands if isinstance(x, Value)]
    if not dtypes:
        return WIDEST[kind]
    # Floats go first: int8 with uint8 is int16, yet each fits the float16 that they meet.
    dtype = functools.reduce(promote, sorted(dtypes, key=is_inexact, reverse=True))
    if KINDS.index(kind) <= KINDS.index(kind_of(dtype)):
        return dtype
    return promote(dtype, COMPLEX64) if dtype.kind == "float" else WIDEST[kind]


def promoted(*tensors: Value) -> list[Value]:
    dtype = result_type(tensors)
    return [implicit_cast(x, dtype) for x in tensors]


def inexact(x: Value) -> Value:
    """Integers and bools as float64, as in a mean."""
    return x if is_inexact(x.dtype) else implicit_cast(x, FLOAT64)


def accumulating(x: Value) -> Value:
    """Bools and narrow integers in 64 bits, as in a sum."""
    return (
        x
        if is_inexact(x.dtype)
        else implicit_cast(x, UINT64 if x.dtype.kind == "unsigned" else INT64)
    )


def is_same_kind(source: DType, target: DType) -> bool:
    """Whether NumPy's `same_kind` casting allows this conversion, as `x += y` needs."""
    order = ("bool", "unsigned", "signed", "float", "complex")
    return order.index(source.kind) <= order.index(target.kind)
