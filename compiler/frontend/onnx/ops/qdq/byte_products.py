"""Products and convolutions of two dequantised tensors, computed on their bytes in int32."""

import math
from collections.abc import Callable

from compiler.dtypes import FLOAT32, INT8, INT32, UINT8
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import mul, sub
from compiler.frontend.onnx.ops.qdq.tensors import Quantised, is_zero, quantised_form, scaled
from compiler.frontend.tensors import cast, full, on_axis
from compiler.frontend.tracing import op
from compiler.ir.hlo.tensor import MOST_BYTE_PRODUCTS
from compiler.ir.sizes import surely_at_most, surely_multiple
from compiler.ir.value import Value

# A function of this type convolves an image with weights, both in ONNX's layout.
Convolve = Callable[[Value, Value], Value]

# Processors and GPUs multiply this many adjacent bytes at once.
_WORD_BYTES = 4


def _operands(left: Value, right: Value, depth: int) -> tuple[Quantised, Quantised] | None:
    """The left operand as uint8 and the right as int8, which is how processors multiply them."""
    a, b = quantised_form(left), quantised_form(right)
    if a is None or b is None or not surely_at_most(depth, MOST_BYTE_PRODUCTS):
        return None
    return a.as_bytes(UINT8), b.as_bytes(INT8)


def product_of_bytes(left: Value, right: Value) -> Value | None:
    """`left @ right`, if both are dequantised matrices whose scales can be taken out of it."""
    if len(left.shape) < 2 or len(right.shape) < 2:
        return None
    if len(right.shape) > 2:
        return _of_batches(left, right)
    if (operands := _operands(left, right, right.shape[0])) is None:
        return None
    a, b = operands
    if a.zero.shape or not (a.is_alike_along(-1) and b.is_alike_along(-2)):
        return None
    return scaled(op("MatMul", a.centred, b.centred), mul(a.scale, b.scale))


def _of_batches(left: Value, right: Value) -> Value | None:
    """A batched product, whose integers are multiplied as floats so that attention can fuse it.

    If it is not part of an attention, a backend may make them integers again.
    """
    a, b = quantised_form(left), quantised_form(right)
    if a is None or b is None or not (a.is_per_tensor and b.is_per_tensor):
        return None
    steps = (implicit_cast(x.centred, FLOAT32) for x in (a.as_bytes(UINT8), b.as_bytes(INT8)))
    return mul(op("MatMul", *steps), mul(a.scale, b.scale))


def convolution_of_bytes(
    image: Value, weights: Value, convolve: Convolve, groups: int, is_transposed: bool = False
) -> Value | None:
    """The convolution, if both are dequantised and scales vary only between output channels."""
    rank, results = len(weights.shape), int(is_transposed)
    summed = [axis for axis in range(rank) if axis != results]
    if (operands := _operands(image, weights, math.prod(weights.shape[i] for i in summed))) is None:
        return None
    x, w = operands
    if not (x.is_per_tensor and w.is_alike_along(*summed)) or (is_transposed and groups > 1):
        return None
    scale = mul(x.scale, on_axis(w.scale, 1, rank) if w.scale.shape else w.scale)
    if groups > 1:
        # A group has too few channels to fill a word. Floats hold their short sums exactly.
        total = convolve(implicit_cast(x.centred, FLOAT32), implicit_cast(w.centred, FLOAT32))
        return mul(total, scale)
    return scaled(integer_convolution(x, w, convolve, is_transposed), scale)


def integer_convolution(
    x: Quantised, w: Quantised, convolve: Convolve, is_transposed: bool = False
) -> Value:
    """The int32 sums of a convolution that has one group."""
    rank, image, weights = len(x.data.shape), x.centred, cast(w.data, INT32)
    total = convolve(_in_words(image, 1), _in_words(weights, int(not is_transposed)))
    if is_zero(w.zero):
        return total
    # The weights' zero point multiplies the sum of each window, which all results share.
    ones = full(1, INT32, (1, 1, *weights.shape[2:]))
    sums = convolve(op("Sum", image, axis=1, keepdims=True), ones)
    zero = cast(w.zero, INT32)
    return sub(total, mul(sums, on_axis(zero, 1, rank) if zero.shape else zero))


def _in_words(x: Value, axis: int) -> Value:
    """Pads the channels with zeros, so that no 4-byte word holds parts of two pixels."""
    if surely_multiple(x.shape[axis], _WORD_BYTES):
        return x
    extra = -x.shape[axis] % _WORD_BYTES
    return op("Pad", x, paddings=[(0, extra * (at == axis)) for at in range(len(x.shape))])
