"""Recognising a float tensor that was dequantised from bytes, and recovering those bytes."""

from __future__ import annotations

import math
from typing import NamedTuple

from compiler.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import mul, sub
from compiler.frontend.tensors import cast, permuted, reshaped, scalar
from compiler.frontend.tracing import op
from compiler.ir.rewrite import chain_end
from compiler.ir.sizes import surely_equal
from compiler.ir.value import Value, node, padded
from compiler.request import Shape

BYTES = (UINT8, INT8)

_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
# These ops only copy elements of their first operand.
MOVES = (*_RESHAPES, "Transpose", "StridedSlice", "BroadcastTo", "Tile", "GatherV2", "MirrorPad")


class Quantised(NamedTuple):
    """The tensor `(data - zero) * scale`. The zero point and the scale broadcast to the data."""

    data: Value
    zero: Value
    scale: Value

    @property
    def is_per_tensor(self) -> bool:
        return not self.zero.shape and not self.scale.shape

    @property
    def centred(self) -> Value:
        return centred(self.data, self.zero)

    @property
    def real(self) -> Value:
        return scaled(self.centred, self.scale)

    def as_bytes(self, dtype: DType) -> Quantised:
        """The same tensor, with its data and zero point both shifted by 128 if need be."""
        if self.data.dtype is dtype:
            return self
        return Quantised(shifted_by_128(self.data), shifted_by_128(self.zero), self.scale)

    def is_alike_along(self, *axes: int) -> bool:
        """Whether neither the zero point nor the scale varies along these axes."""
        shapes = [padded(x.shape, len(self.data.shape)) for x in (self.zero, self.scale)]
        return all(surely_equal(shape[axis], 1) for shape in shapes for axis in axes)

    def permuted(self, order: Shape) -> Quantised:
        return Quantised._make(
            permuted(reshaped(x, padded(x.shape, len(order))), order) if x.shape else x
            for x in self
        )

    def reshaped(self, shape: Shape) -> Quantised | None:
        """None if the reshape cuts or joins an axis that the zero point or the scale is along."""
        zero, scale = (_along_same_axis(x, self.data.shape, shape) for x in (self.zero, self.scale))
        if zero is None or scale is None:
            return None
        return Quantised(reshaped(self.data, shape), zero, scale)


def _along_same_axis(parameter: Value, old: Shape, new: Shape) -> Value | None:
    if not parameter.shape:
        return parameter
    sizes = padded(parameter.shape, len(old))
    along = [axis for axis, size in enumerate(sizes) if not surely_equal(size, 1)]
    for axis, size in enumerate(new if len(along) == 1 else ()):
        is_same_place = surely_equal(math.prod(new[:axis]), math.prod(old[: along[0]]))
        if is_same_place and surely_equal(size, parameter.size):
            return reshaped(parameter, (size, *[1] * (len(new) - axis - 1)))
    return None


def centred(data: Value, zero: Value) -> Value:
    wide = cast(data, INT32)
    return wide if is_zero(zero) else sub(wide, cast(zero, INT32))


def scaled(steps: Value, scale: Value) -> Value:
    """Integers times their scale, in the form that `quantising.py` folds a further scale into."""
    return mul(implicit_cast(steps, scale.dtype), scale)


def is_zero(x: Value) -> bool:
    return _number(x) == 0


def _number(x: Value) -> float | None:
    """The value of all of a tensor's elements, if the program states it."""
    source = chain_end(x, lambda y: y.op in ("Reshape", "BroadcastTo"))
    if source.op == "Cast" and source.dtype.is_integer:
        return 0 if _number(source.args[0]) == 0 else None
    if source.op == "table" and len(set(source.attr)) == 1:
        return node("const", source.dtype, (), source.attr[0]).number  # type: ignore[no-any-return]
    return source.attr.number if source.op == "literal" else None


def as_scalar_if_uniform(parameter: Value) -> Value:
    """A scale or a zero point as a scalar, if it is known to be the same everywhere."""
    if (number := _number(parameter)) is not None:
        return scalar(number, parameter.dtype)
    return reshaped(parameter, ()) if parameter.size == 1 else parameter


def is_usual_scale(scale: Value) -> bool:
    """Whether the importer has marked a scale as positive and moderate (`reading/scales.py`)."""
    return chain_end(scale, lambda x: x.op in ("Reshape", "Transpose")).op == "Identity"


def shifted_by_128(x: Value) -> Value:
    """Converts int8 to the uint8 that is greater by 128, or the reverse."""
    other, top_bit = (INT8, 128) if x.dtype is UINT8 else (UINT8, -128)
    if (number := _number(x)) is not None and not x.shape:
        return scalar(number - top_bit, other)
    return x.args[0].args[0] if is_shifted_by_128(x) else cast(op("BitwiseXor", x, top_bit), other)


def is_shifted_by_128(x: Value) -> bool:
    match x:
        case Value("Cast", (Value("BitwiseXor", (y, bit)),)) if {x.dtype, y.dtype} == set(BYTES):
            return _number(bit) in (128, -128) and not bit.shape
    return False


def quantised_form(x: Value) -> Quantised | None:
    """The bytes that a float32 tensor was dequantised from, rearranged as it has been since."""
    moves = []
    while x.op in (*MOVES, "MaxPool") or (x.op == "PadV2" and is_zero(x.args[1])):
        moves.append(x)
        x = x.args[0]
    form = _dequantised(x)
    for move in reversed(moves):
        form = None if form is None else _moved(form, move)
    return form


def _dequantised(x: Value) -> Quantised | None:
    match x:
        case Value("Mul", (Value("implicit_cast", (steps,)), scale)) if x.dtype is FLOAT32:
            match steps:
                case Value("Cast", (data,)):
                    zero = scalar(0, data.dtype)
                case Value("Sub", (Value("Cast", (data,)), Value("Cast", (zero,)))):
                    pass
                case _:
                    return None
            is_bytes = steps.dtype is INT32 and data.dtype in BYTES and zero.dtype is data.dtype
            return Quantised(data, zero, scale) if is_bytes and data.shape == x.shape else None
    return None


def _moved(form: Quantised, move: Value) -> Quantised | None:
    attrs, rank = dict(move.attr), len(move.shape)
    if move.op in _RESHAPES:
        return form.reshaped(move.shape)
    if move.op == "Transpose":
        order = range(rank)[::-1] if attrs["perm"] is None else attrs["perm"]
        return form.permuted(tuple(axis % rank for axis in order))
    if not form.is_per_tensor or (move.op == "MaxPool" and not is_usual_scale(form.scale)):
        return None
    others = [form.zero] if move.op == "PadV2" else move.args[1:]
    return form._replace(data=op(move.op, form.data, *others, **attrs))
