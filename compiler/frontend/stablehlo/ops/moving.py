"""Ops that make, reshape, slice, join and pad, with their dynamic forms."""

from collections.abc import Sequence

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np

from compiler.dtypes import INT32, INT64
from compiler.errors import ProgramError
from compiler.frontend.known import known
from compiler.frontend.stablehlo.module import Type
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.tensors import (
    Integers,
    clamped_indices,
    dilated_and_padded,
    request_operand,
    sliced,
    sliced_along,
)
from compiler.frontend.tensors import broadcast_to, permuted, positions_on, reshaped, scalar
from compiler.frontend.tracing import current, op
from compiler.ir.hlo.movement import inverse_order
from compiler.ir.hlo.slices import Stretch, take_slice, update_slice
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value


@rule("constant", "chlo.constant", "arith.constant")
def constant(*, elements: str | int, result: Type) -> Value:
    if isinstance(elements, int):
        return request_operand(elements)
    numbers = np.frombuffer(bytes.fromhex(elements), result.name).tolist()
    if not result.shape:
        return scalar(numbers[0], result.dtype)
    return current().builder.constant(numbers, result.dtype, result.sizes)


@rule("iota")
def iota(*, iota_dimension: int, result: Type) -> Value:
    return broadcast_to(positions_on(result.sizes, iota_dimension, result.dtype), result.sizes)


@rule("dynamic_iota")
def dynamic_iota(shape: Value, *, iota_dimension: int, result: Type) -> Value:
    return iota(iota_dimension=iota_dimension, result=result._replace(shape=_shape(shape)))


def _shape(shape: Value) -> tuple[int, ...]:
    sizes = tuple(known(shape, "a shape"))
    if any(size < 0 for size in sizes):
        raise ProgramError(f"the shape {list(map(hint_of, sizes))} has a negative size")
    return sizes


@rule("get_dimension_size")
def get_dimension_size(x: Value, *, dimension: int) -> Value:
    if x.shape[dimension] > INT32.max:
        raise ProgramError(f"the size {hint_of(x.shape[dimension])} does not fit int32")
    return scalar(x.shape[dimension], INT32)


@rule("set_dimension_size")
def set_dimension_size(x: Value, size: Value, *, dimension: int) -> Value:
    return sliced_along(x, dimension, 0, known(size, "a size"))


@rule("reshape")
def reshape(x: Value, *, result: Type) -> Value:
    return reshaped(x, result.sizes)


@rule("dynamic_reshape")
def dynamic_reshape(x: Value, shape: Value) -> Value:
    return reshaped(x, _shape(shape))


@rule("broadcast")
def broadcast(x: Value, *, broadcast_sizes: Integers) -> Value:
    return broadcast_to(x, [*broadcast_sizes, *x.shape])


@rule("broadcast_in_dim")
def broadcast_in_dim(x: Value, *, broadcast_dimensions: Integers, result: Type) -> Value:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = permuted(x, inverse_order(broadcast_dimensions))
    spaced = [sizes.get(axis, 1) for axis in range(len(result.shape))] if x.shape else []
    return broadcast_to(reshaped(x, spaced), result.sizes)


@rule("dynamic_broadcast_in_dim")
def dynamic_broadcast_in_dim(
    x: Value, shape: Value, *, broadcast_dimensions: Integers, result: Type
) -> Value:
    result = result._replace(shape=_shape(shape))
    return broadcast_in_dim(x, broadcast_dimensions=broadcast_dimensions, result=result)


@rule("transpose")
def transpose(x: Value, *, permutation: Integers) -> Value:
    return permuted(x, permutation)


@rule("reverse")
def reverse(x: Value, *, dimensions: Integers) -> Value:
    return op("ReverseV2", x, axis=dimensions) if dimensions else x


@rule("concatenate")
def concatenate(*inputs: Value, dimension: int) -> Value:
    return op("ConcatV2", *inputs, axis=dimension)


@rule("slice")
def take(x: Value, *, start_indices: Integers, limit_indices: Integers, strides: Integers) -> Value:
    spans = zip(start_indices, limit_indices, strides, x.shape, strict=True)
    if not all(0 <= start <= stop <= size and step > 0 for start, stop, step, size in spans):
        raise ProgramError(f"the slice does not lie within {list(map(hint_of, x.shape))}")
    return sliced(x, start_indices, limit_indices, strides)


@rule("real_dynamic_slice")
def real_dynamic_slice(x: Value, starts: Value, limits: Value, strides: Value) -> Value:
    """JAX gives a slice of symbolic size a start that may be data, and start + size as limit."""
    steps = known(strides, "a stride")
    if limits.op == "AddV2" and starts in limits.args and all(step == 1 for step in steps):
        sizes = known(limits.args[limits.args[0] is starts], "a slice's size")
        each = [sliced_along(starts, 0, axis, axis + 1) for axis in range(len(sizes))]
        return dynamic_slice(x, *(reshaped(one, ()) for one in each), slice_sizes=sizes)
    begin, end = known(starts, "a slice's start"), known(limits, "a slice's limit")
    return take(x, start_indices=begin, limit_indices=end, strides=steps)


@rule("dynamic_slice")
def dynamic_slice(x: Value, *starts: Value, slice_sizes: Integers) -> Value:
    box = _box(x, starts, slice_sizes)
    return x if x.shape == tuple(slice_sizes) else current().builder.built(take_slice(x, box))


@rule("dynamic_update_slice")
def dynamic_update_slice(x: Value, update: Value, *starts: Value) -> Value:
    box = _box(x, starts, update.shape)
    return (
        update if x.shape == update.shape else current().builder.built(update_slice(x, update, box))
    )


def _box(x: Value, starts: Sequence[Value], sizes: Integers) -> list[Stretch]:
    """A start is clamped, so that the slice lies within its tensor."""
    box = []
    for start, size, whole in zip(starts, sizes, x.shape, strict=True):
        if not 0 <= size <= whole:
            raise ProgramError(
                f"a slice of {hint_of(size)} does not fit an axis of {hint_of(whole)}"
            )
        box.append(Stretch.fixed(0, size))
        if size != whole:
            box[-1] = box[-1]._replace(start=clamped_indices(start, 0, whole - size, INT64))
    return box


@rule("pad")
def pad(
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Integers,
    edge_padding_high: Integers,
    interior_padding: Integers,
) -> Value:
    if any(gap < 0 for gap in interior_padding):
        raise ProgramError("interior padding cannot be negative")
    edges = list(zip(edge_padding_low, edge_padding_high, strict=True))
    return dilated_and_padded(x, fill, edges, [gap + 1 for gap in interior_padding])


@rule("dynamic_pad")
def dynamic_pad(x: Value, fill: Value, *paddings: Value) -> Value:
    low, high, interior = (known(one, "padding") for one in paddings)
    return pad(x, fill, edge_padding_low=low, edge_padding_high=high, interior_padding=interior)
