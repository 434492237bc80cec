"""Real tensors that are known to be dequantised bytes, and how such tensors are quantised again.

A graph in QDQ form computes in floats between pairs of QuantizeLinear and DequantizeLinear. An op
whose operands came from bytes can work on those instead, and leave the scales to its result:

    Quantize(Relu(Conv(Dequantize(x, s), Dequantize(w, t)) + bias), u)
    clamp(round(IntegerConv(x, w) * (s * t / u) + bias / u))

The two differ only in float32's rounding, and so only where a result is within that of a tie.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from compiler.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import add, div, less, mul, sub
from compiler.frontend.tensors import cast, permuted, reshaped, scalar, select
from compiler.frontend.tracing import op
from compiler.ir.rewrite import chain_end, walk
from compiler.ir.sizes import surely_equal
from compiler.ir.value import Value, node, padded
from compiler.ops.table import OPS
from compiler.request import Shape

BYTES = (UINT8, INT8)

# A float32 near this is a whole number, and adding to it rounds the addend into its lowest bits.
_ROUNDER = 1.5 * 2**23
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
# Each element of these is one of their first operand's.
_MOVES = (*_RESHAPES, "Transpose", "StridedSlice", "BroadcastTo", "Tile", "GatherV2", "MirrorPad")
# A scale is folded into a sum this many additions deep, which is more than any layer has.
_DEEPEST_SUM = 4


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
        return Quantised(flipped(self.data), flipped(self.zero), self.scale)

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
    """Whole steps times their size, in the form that `quantise` folds its own scale into."""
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


def simplest(parameter: Value) -> Value:
    """A scale or a zero point as a scalar, if it is known to be the same everywhere."""
    if (number := _number(parameter)) is not None:
        return scalar(number, parameter.dtype)
    return reshaped(parameter, ()) if parameter.size == 1 else parameter


def _is_usual(scale: Value) -> bool:
    """Whether the importer has marked it as positive and of a usual size."""
    return chain_end(scale, lambda x: x.op in ("Reshape", "Transpose")).op == "Identity"


def _is_foldable(factor: Value) -> bool:
    """Whether it is a usual scale or the product of two, so that dividing it cannot overflow."""
    return all(map(_is_usual, factor.args if factor.op == "Mul" else [factor]))


def flipped(x: Value) -> Value:
    """int8 as uint8 that is greater by 128, or the reverse."""
    other, top_bit = (INT8, 128) if x.dtype is UINT8 else (UINT8, -128)
    if (number := _number(x)) is not None and not x.shape:
        return scalar(number - top_bit, other)
    return x.args[0].args[0] if is_flipped(x) else cast(op("BitwiseXor", x, top_bit), other)


def is_flipped(x: Value) -> bool:
    match x:
        case Value("Cast", (Value("BitwiseXor", (y, bit)),)) if {x.dtype, y.dtype} == set(BYTES):
            return _number(bit) in (128, -128) and not bit.shape
    return False


def quantised_form(x: Value) -> Quantised | None:
    """The bytes that a float32 tensor was dequantised from, moved as it has been since."""
    moves = []
    while x.op in (*_MOVES, "MaxPool") or (x.op == "PadV2" and is_zero(x.args[1])):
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
    if not form.is_per_tensor or (move.op == "MaxPool" and not _is_usual(form.scale)):
        return None
    others = [form.zero] if move.op == "PadV2" else move.args[1:]
    return form._replace(data=op(move.op, form.data, *others, **attrs))


def quantise(x: Value, zero: Value, scale: Value) -> Value:
    """float32 as bytes of the zero point's type.

    Those are computed as uint8, which is what processors multiply, and a reader sees through that.
    """
    if zero.dtype is INT8:
        return flipped(quantise(x, flipped(zero), scale))
    if scale.shape or zero.shape or not _is_usual(scale):
        return rounded(div(x, scale), zero)
    if (form := quantised_form(x)) is not None:
        form = form.as_bytes(UINT8)
        if form.scale is scale and form.zero is zero:
            return form.data
    if x.op == "ConcatV2":
        return op(x.op, *(quantise(piece, zero, scale) for piece in x.args), **dict(x.attr))
    least, most = _range_of_steps(zero)
    while (bound := _bound_of(x)) is not None:
        steps = _clamped(div(bound, scale), least, most)
        least, most = (least, steps) if x.op == "Minimum" else (steps, most)
        x = x.args[0]
    x = x if (form := quantised_form(x)) is None else form.real
    # All 256 results of a function of one byte may be ties, so that keeps its exact division.
    if _is_function_of_one(x):
        return _rounded(div(x, scale), zero, least, most)
    folded = _in_steps(x, scale, _DEEPEST_SUM)
    return _rounded(_over(x, scale) if folded is None else folded, zero, least, most)


def _over(x: Value, scale: Value) -> Value:
    """x / scale to within two roundings. Some processors divide 20 times as slowly."""
    return mul(x, div(1, scale))


def _bound_of(x: Value) -> Value | None:
    """What an op clamps at. That can join the clamp to a byte's range, as rounding keeps order."""
    if x.op == "Relu":
        return scalar(0, x.dtype)
    return x.args[1] if x.op in ("Maximum", "Minimum") and not x.args[1].shape else None


def _in_steps(x: Value, scale: Value, depth: int) -> Value | None:
    """x / scale, if the division can go into the scales that x has been multiplied by."""
    x = x if (form := quantised_form(x)) is None else form.real
    match x:
        case Value("Mul", (Value("implicit_cast" | "Conv2D" | "MatMul") as steps, own)) if (
            _is_foldable(own)
        ):
            return mul(steps, div(own, scale))
        case Value("Mul", operands) if depth:
            # The smaller factor takes the scale, as a gate for each channel does.
            small, large = operands if operands[0].shape != x.shape else operands[::-1]
            factor = _in_steps(small, scale, 0)
            return None if factor is None else mul(large, factor)
        case Value("AddV2" | "Sub" | "BiasAdd", operands) if depth:
            terms = [_in_steps(term, scale, depth - 1) for term in operands]
            if any(term is not None for term in terms):
                pairs = zip(operands, terms, strict=True)
                divided = [_over(own, scale) if term is None else term for own, term in pairs]
                return op(x.op, *divided, **dict(x.attr))
        case Value("Reshape", (inner,)) if depth:
            folded = _in_steps(inner, scale, depth - 1)
            return None if folded is None else reshaped(folded, x.shape)
    return None


def _is_function_of_one(x: Value) -> bool:
    """Whether it is an elementwise formula of scalars and one input, weight or tensor of bytes."""

    def operands(y: Value) -> list[Value]:
        is_formula = y.op in ("implicit_cast", *_MOVES) or (y.op in OPS and OPS[y.op].elementwise)
        if not is_formula or y.dtype in BYTES:
            return []
        return [z for z in y.args if not surely_equal(z.size, 1)]

    leaves = [y for y in walk([x], children=operands) if not operands(y)]
    return len(leaves) == 1 and (leaves[0].op == "input" or leaves[0].dtype in BYTES)


def rounded(steps: Value, zero: Value) -> Value:
    """The nearest whole steps, ties to even, plus the zero point, and saturated to its type."""
    if steps.dtype.carrier is FLOAT32 and zero.dtype.bits <= 16:
        return _rounded(implicit_cast(steps, FLOAT32), zero, *_range_of_steps(zero))
    whole = implicit_cast(op("Rint", steps), steps.dtype.carrier)
    return cast(add(whole, cast(zero, whole.dtype)), zero.dtype)  # A cast to an integer saturates.


def _range_of_steps(zero: Value) -> tuple[Value, Value]:
    offset = cast(zero, FLOAT32)
    return sub(zero.dtype.min, offset), sub(zero.dtype.max, offset)


def _clamped(x: Value, least: Value, most: Value) -> Value:
    """NaN becomes the least. Each of these selections is one instruction, where Maximum is not."""
    x = select(less(least, x), x, least)
    return select(less(x, most), x, most)


def _rounded(steps: Value, zero: Value, least: Value, most: Value) -> Value:
    bits = op("Bitcast", add(_clamped(steps, least, most), _ROUNDER), to=INT32)
    return cast(bits if is_zero(zero) else add(bits, cast(zero, INT32)), zero.dtype)
