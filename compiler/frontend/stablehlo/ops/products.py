"""Matrix products, convolutions and batch normalisation."""

import string
from collections.abc import Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, INT64, DType
from compiler.errors import ProgramError
from compiler.frontend.known import known
from compiler.frontend.stablehlo.module import Type
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.tensors import Integers, Paddings, converted, dilated_and_padded
from compiler.frontend.tensors import broadcast_to, permuted, reshaped, scalar
from compiler.frontend.tracing import op
from compiler.ir.hlo.movement import inverse_order
from compiler.ir.hlo.windows import Slide
from compiler.ir.value import Value
from compiler.ops.attributes import other_axes
from compiler.passes.products.precision import exact


def _factors(lhs: Value, rhs: Value, result: DType) -> tuple[Value, Value]:
    """Products are in the result's type, unless that is a narrower float than an operand's."""
    floats = [x for x in (result, lhs.dtype, rhs.dtype) if x.kind == result.kind == "float"]
    dtype = max(floats, key=lambda x: x.bits, default=INT64 if result is BOOLEAN else result)
    if dtype.bits == 16 and len(set(floats)) > 1:
        dtype = dtype.carrier
    return converted(lhs, dtype), converted(rhs, dtype)


def _as_precise(factor: Value, precisions: Sequence[str]) -> Value:
    """JAX asks for HIGHEST where rounding would do harm, as in resizing and linear algebra."""
    return exact(factor) if "HIGHEST" in precisions else factor


@rule("dot_general", rounds=True)
def dot_general(
    lhs: Value,
    rhs: Value,
    *,
    dot_dimension_numbers: dict[str, Integers],
    precision_config: Sequence[str] = (),
    result: Type,
) -> Value:
    batch, depth, right_batch, right_depth = (
        dot_dimension_numbers[f"{side}_{kind}_dimensions"]
        for side in ("lhs", "rhs")
        for kind in ("batching", "contracting")
    )
    left = string.ascii_lowercase[: len(lhs.shape)]
    right = list(string.ascii_uppercase[: len(rhs.shape)])
    for left_axis, right_axis in zip([*batch, *depth], [*right_batch, *right_depth], strict=True):
        if lhs.shape[left_axis] != rhs.shape[right_axis]:
            raise ProgramError(
                f"axis {left_axis} of the left and {right_axis} of the right differ in size"
            )
        right[right_axis] = left[left_axis]
    letters = [left[axis] for axis in (*batch, *other_axes(len(left), [*batch, *depth]))]
    letters += [letter for letter in right if letter.isupper()]
    equation = f"{left},{''.join(right)}->{''.join(letters)}"
    lhs, rhs = _factors(lhs, rhs, result.dtype)
    product = op("Einsum", lhs, _as_precise(rhs, precision_config), equation=equation)
    return converted(product, result.dtype)


@rule("einsum", rounds=True)
def einsum(lhs: Value, rhs: Value, *, einsum_config: str, result: Type) -> Value:
    product = op("Einsum", *_factors(lhs, rhs, result.dtype), equation=einsum_config)
    return converted(product, result.dtype)


@rule("dot", rounds=True)
def dot(lhs: Value, rhs: Value, *, precision_config: Sequence[str] = (), result: Type) -> Value:
    lhs, rhs = _factors(lhs, rhs, result.dtype)
    return converted(op("MatMul", lhs, _as_precise(rhs, precision_config)), result.dtype)


@rule("convolution", "dynamic_conv", rounds=True)
def convolution(
    lhs: Value,
    rhs: Value,
    dynamic_padding: Value | None = None,
    *,
    dimension_numbers: dict[str, Any],
    window_strides: Integers = (),
    padding: Paddings = (),
    lhs_dilation: Integers = (),
    rhs_dilation: Integers = (),
    window_reversal: Sequence[bool] = (),
    batch_group_count: int,
    precision_config: Sequence[str] = (),
    result: Type,
) -> Value:
    """Our Conv2D finds the feature groups from the shapes."""
    dims, rank = dimension_numbers, len(lhs.shape) - 2
    if rank > 3:
        raise ProgramError(f"at most 3 spatial axes are supported, not {rank}")
    is_nchw = dims["input_feature_dimension"] == 1 and rank > 0 and batch_group_count == 1

    def arranged(batch: Any, spatial: Sequence[Any], feature: Any) -> list[Any]:
        return [batch, feature, *spatial] if is_nchw else [batch, *spatial, feature]

    def order(side: str) -> list[int]:
        parts = ("batch_dimension", "spatial_dimensions", "feature_dimension")
        return arranged(*(dims[f"{side}_{part}"] for part in parts))

    x, kernel = _factors(lhs, rhs, result.dtype)
    x = _batch_groups_as_features(permuted(x, order("input")), batch_group_count)
    features = (dims[f"kernel_{side}_feature_dimension"] for side in ("input", "output"))
    kernel = permuted(kernel, [*dims["kernel_spatial_dimensions"], *features])
    if any(window_reversal):
        kernel = op("ReverseV2", kernel, axis=[i for i in range(rank) if window_reversal[i]])
    ones = [1] * rank
    strides, dilations, spread = window_strides or ones, rhs_dilation or ones, lhs_dilation or ones
    padding = padding if dynamic_padding is None else known(dynamic_padding, "padding")
    edges = arranged((0, 0), padding or [(0, 0)] * rank, (0, 0))
    x = dilated_and_padded(x, scalar(0, x.dtype), edges, arranged(1, spread, 1))
    slides = map(Slide, x.shape[1 + is_nchw :], kernel.shape, strides, dilations)
    shape = arranged(x.shape[0], [slide.positions for slide in slides], kernel.shape[-1])
    if 0 in (*shape, *kernel.shape):
        y = broadcast_to(scalar(0, x.dtype), shape)
    else:
        if not rank:
            x, kernel = reshaped(x, [x.shape[0], 1, -1]), reshaped(kernel, [1, *kernel.shape])
        kernel = _as_precise(kernel, precision_config)
        attrs = {"strides": strides or 1, "dilations": dilations or 1, "padding": "VALID"}
        y = reshaped(
            op("Conv2D", x, kernel, data_format="NCHW" if is_nchw else "NHWC", **attrs), shape
        )
    return converted(permuted(y, inverse_order(order("output"))), result.dtype)


def _batch_groups_as_features(x: Value, groups: int) -> Value:
    """`x` has its features last."""
    if groups == 1:
        return x
    batch, *spatial, features = x.shape
    x = reshaped(x, [groups, batch // groups, *spatial, features])
    x = permuted(x, [*range(1, len(spatial) + 2), 0, len(spatial) + 2])
    return reshaped(x, [batch // groups, *spatial, groups * features])


def _by_feature(x: Value, axis: int, *vectors: Value) -> list[Value]:
    return [reshaped(v, [x.shape[axis], *[1] * (len(x.shape) - axis - 1)]) for v in vectors]


@rule("batch_norm_inference", rounds=True)
def batch_norm_inference(x: Value, *vectors: Value, epsilon: float, feature_index: int) -> Value:
    scale, offset, mean, variance = _by_feature(x, feature_index, *vectors)
    normal = op("Div", op("Sub", x, mean), op("Sqrt", op("AddV2", variance, epsilon)))
    return op("AddV2", op("Mul", scale, normal), offset)


@rule("batch_norm_training", rounds=True)
def batch_norm_training(
    x: Value, scale: Value, offset: Value, *, epsilon: float, feature_index: int
) -> list[Value]:
    axes = other_axes(len(x.shape), [feature_index])
    mean = op("Mean", x, axis=axes)
    variance = op(
        "Mean", op("SquaredDifference", x, *_by_feature(x, feature_index, mean)), axis=axes
    )
    vectors = scale, offset, mean, variance
    y = batch_norm_inference(x, *vectors, epsilon=epsilon, feature_index=feature_index)
    return [y, mean, variance]


@rule("batch_norm_grad", rounds=True)
def batch_norm_grad(x: Value, *others: Value, epsilon: float, feature_index: int) -> list[Value]:
    (scale, mean, variance), dy = _by_feature(x, feature_index, *others[:3]), others[3]
    axes = other_axes(len(x.shape), [feature_index])
    deviation = op("Sqrt", op("AddV2", variance, epsilon))
    normal = op("Div", op("Sub", x, mean), deviation)
    terms = op("Mul", dy, normal), dy
    slope, shift = (op("Mean", term, axis=axes, keepdims=True) for term in terms)
    centred = op("Sub", op("Sub", dy, shift), op("Mul", normal, slope))
    dx = op("Mul", op("Div", scale, deviation), centred)
    return [dx, *(op("Sum", term, axis=axes) for term in terms)]
