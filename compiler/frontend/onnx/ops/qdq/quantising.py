"""QuantizeLinear, with its scale and its clamp folded into the ops before it.

Dividing a real number by a scale gives it in *steps*, which are then rounded. If the number is a
sum of integers times other scales, one multiplication does both:

    Quantize(Relu(Conv(Dequantize(x, s), Dequantize(w, t)) + bias), u)
    clamp(round(IntegerConv(x, w) * (s * t / u) + bias / u))

The two differ only in float32's rounding, and so only where a result is within that of a tie.
"""

from compiler.dtypes import FLOAT32, INT8, INT32, UINT8
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import add, div, less, mul, sub
from compiler.frontend.onnx.ops.qdq.tensors import (
    BYTES,
    MOVES,
    is_usual_scale,
    is_zero,
    quantised_form,
    shifted_by_128,
)
from compiler.frontend.tensors import cast, reshaped, scalar, select
from compiler.frontend.tracing import op
from compiler.ir.rewrite import walk
from compiler.ir.sizes import surely_equal
from compiler.ir.value import Value
from compiler.ops.table import OPS

# A float32 near this is a whole number, and adding to it rounds the addend into its lowest bits.
_ROUNDER = 1.5 * 2**23
# A scale is folded into a sum this many additions deep, which is more than any layer has.
_DEEPEST_SUM = 4


def quantise_to_bytes(x: Value, zero: Value, scale: Value) -> Value:
    """Quantises float32 to the zero point's type.

    int8 is computed as uint8 and then shifted, as processors multiply unsigned activations. A
    product that reads the result undoes the shift.
    """
    if zero.dtype is INT8:
        return shifted_by_128(quantise_to_bytes(x, shifted_by_128(zero), scale))
    if scale.shape or zero.shape or not is_usual_scale(scale):
        return rounded(div(x, scale), zero)
    if (form := quantised_form(x)) is not None:
        form = form.as_bytes(UINT8)
        if form.scale is scale and form.zero is zero:
            return form.data
    if x.op == "ConcatV2":
        return op(
            x.op, *(quantise_to_bytes(piece, zero, scale) for piece in x.args), **dict(x.attr)
        )
    least, most = _range_of_steps(zero)
    while (bound := _clamp_bound(x)) is not None:
        steps = _clamped(div(bound, scale), least, most)
        least, most = (least, steps) if x.op == "Minimum" else (steps, most)
        x = x.args[0]
    x = x if (form := quantised_form(x)) is None else form.real
    # All 256 results of a function of one byte may be ties, so such a function divides exactly.
    if _is_unary_function(x):
        return _rounded_within(div(x, scale), zero, least, most)
    folded = _in_steps(x, scale, _DEEPEST_SUM)
    return _rounded_within(
        _times_reciprocal(x, scale) if folded is None else folded, zero, least, most
    )


def _times_reciprocal(x: Value, scale: Value) -> Value:
    """x / scale to within two roundings. Some processors divide 20 times as slowly."""
    return mul(x, div(1, scale))


def _clamp_bound(x: Value) -> Value | None:
    """The scalar that an op clamps at. Rounding keeps order, so it joins the byte's own clamp."""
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
                divided = [
                    _times_reciprocal(own, scale) if term is None else term for own, term in pairs
                ]
                return op(x.op, *divided, **dict(x.attr))
        case Value("Reshape", (inner,)) if depth:
            folded = _in_steps(inner, scale, depth - 1)
            return None if folded is None else reshaped(folded, x.shape)
    return None


def _is_foldable(factor: Value) -> bool:
    """Whether a factor is a usual scale or the product of two, so dividing it cannot overflow."""
    return all(map(is_usual_scale, factor.args if factor.op == "Mul" else [factor]))


def _is_unary_function(x: Value) -> bool:
    """Whether `x` is an elementwise formula of scalars and one input, weight or byte tensor."""

    def operands(y: Value) -> list[Value]:
        is_formula = y.op in ("implicit_cast", *MOVES) or (y.op in OPS and OPS[y.op].elementwise)
        if not is_formula or y.dtype in BYTES:
            return []
        return [z for z in y.args if not surely_equal(z.size, 1)]

    leaves = [y for y in walk([x], children=operands) if not operands(y)]
    return len(leaves) == 1 and (leaves[0].op == "input" or leaves[0].dtype in BYTES)


def rounded(steps: Value, zero: Value) -> Value:
    """The nearest whole steps, ties to even, plus the zero point, and saturated to its type."""
    if steps.dtype.carrier is FLOAT32 and zero.dtype.bits <= 16:
        return _rounded_within(implicit_cast(steps, FLOAT32), zero, *_range_of_steps(zero))
    whole = implicit_cast(op("Rint", steps), steps.dtype.carrier)
    return cast(add(whole, cast(zero, whole.dtype)), zero.dtype)  # A cast to an integer saturates.


def _range_of_steps(zero: Value) -> tuple[Value, Value]:
    offset = cast(zero, FLOAT32)
    return sub(zero.dtype.min, offset), sub(zero.dtype.max, offset)


def _clamped(x: Value, least: Value, most: Value) -> Value:
    """Clamps, with NaN going to `least`. Each select is one instruction, and Maximum is not."""
    x = select(less(least, x), x, least)
    return select(less(x, most), x, most)


def _rounded_within(steps: Value, zero: Value, least: Value, most: Value) -> Value:
    bits = op("Bitcast", add(_clamped(steps, least, most), _ROUNDER), to=INT32)
    return cast(bits if is_zero(zero) else add(bits, cast(zero, INT32)), zero.dtype)
