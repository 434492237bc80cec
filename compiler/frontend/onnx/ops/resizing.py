"""Resize, one axis at a time. Kernels work out the source positions.

Positions that come from sizes are exact. Those that come from a scale or a region are rounded as
ONNX Runtime rounds them, in float32, so that a scale of 1/3 takes every third element although the
file holds a number just above a third.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import FLOAT32, FLOAT64, INT32, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import (
    InputOrAttribute,
    add,
    as_float,
    before_and_after,
    clipped,
    div,
    equal,
    known_axes,
    known_numbers,
    known_sizes,
    less,
    mul,
    sub,
    within,
)
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import broadcast_to, cast, iota, on_axis, reshaped, scalar, select
from compiler.frontend.tracing import op
from compiler.ir.sizes import computed, largest, surely_at_most, surely_equal
from compiler.ir.value import Value, const

_CENTRED_TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (
    *_CENTRED_TRANSFORMS,
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# ONNX Runtime takes a position that is this close to halfway between two elements as halfway.
_TIE_TOLERANCE = 1e-6
# From here on float32 cannot hold a position's fraction.
_LONGEST_IN_FLOAT32 = 2**22
# An interpolated integer that falls short of a whole number by rounding errors is that number.
_WHOLE_TOLERANCE = 2**-20


class _Axis(NamedTuple):
    at: int
    size: int
    resized: int
    # The scale is a number from the file, or else a ratio given as the new size and the old.
    scale: float | tuple[int, int]
    region: tuple[float, float] = (0, 1)

    @property
    def factor(self) -> float:
        return self.scale[0] / self.scale[1] if isinstance(self.scale, tuple) else self.scale

    def unscaled(self, x: Value) -> Value:
        """Divides by the scale in one division, so that the result is exact wherever it can be."""
        if isinstance(self.scale, tuple):
            return div(mul(x, self.scale[1]), self.scale[0])
        return div(x, self.scale)

    def is_scaled_by(self, times: int) -> bool:
        if isinstance(self.scale, tuple):
            return self.scale[0] == times * self.scale[1]
        return self.scale == times

    def is_unscaled(self, are_equal: Callable[[int, int], bool]) -> bool:
        return are_equal(*self.scale) if isinstance(self.scale, tuple) else self.scale == 1


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys's kernel, at a distance that is not negative."""
    near = add(mul(mul(sub(mul(distance, a + 2), a + 3), distance), distance), 1)
    far = mul(sub(mul(add(mul(sub(distance, 5), distance), 8), distance), 4), a)
    return select(less(distance, 1), near, select(less(distance, 2), far, 0))


def linear_weight(distance: Value) -> Value:
    return op("Relu", sub(1, distance))


def _sources(axis: _Axis, transform: str) -> Value:
    """Where each element of the result lies on the input's axis, as a float64."""
    is_from_sizes = isinstance(axis.scale, tuple) or transform == "align_corners"
    is_exact = is_from_sizes and transform != "tf_crop_and_resize"
    if is_exact or largest(axis.size, axis.resized) > _LONGEST_IN_FLOAT32:
        return _transformed(axis, transform, FLOAT64)
    if transform == "half_pixel_symmetric":
        exact = _transformed(axis, transform, FLOAT64)
        is_tie = equal(op("Rint", mul(exact, 2)), mul(exact, 2))
        return select(is_tie, exact, _symmetric_in_float32(axis))
    return cast(_transformed(axis, transform, FLOAT32), FLOAT64)


def _transformed(axis: _Axis, transform: str, dtype: DType) -> Value:
    x, last = cast(iota(axis.resized), dtype), axis.size - 1
    match transform:
        case "asymmetric":
            return axis.unscaled(x)
        case "tf_half_pixel_for_nn":
            return axis.unscaled(add(x, 0.5))
        case "tf_crop_and_resize":
            start, end = (scalar(edge, dtype) for edge in axis.region)
            if axis.resized == 1:
                return mul(add(x, div(add(start, end), 2)), last)
            return add(mul(start, last), div(mul(mul(x, sub(end, start)), last), axis.resized - 1))
        case "align_corners" | "pytorch_half_pixel" if axis.resized == 1:
            return x
        case "align_corners":
            return div(mul(x, last), axis.resized - 1)
        case "half_pixel_symmetric":
            return div(add(axis.unscaled(sub(mul(x, 2), axis.resized - 1)), last), 2)
    return sub(axis.unscaled(add(x, 0.5)), 0.5)


def _symmetric_in_float32(axis: _Axis) -> Value:
    """ONNX Runtime rounds the offset that centres the result, and then the position."""
    size = scalar(axis.size, FLOAT32)
    offset = mul(div(size, 2), sub(1, div(axis.resized, mul(size, axis.factor))))
    centres = axis.unscaled(add(cast(iota(axis.resized), FLOAT64), 0.5))
    return cast(cast(sub(add(cast(offset, FLOAT64), centres), 0.5), FLOAT32), FLOAT64)


def _take(x: Value, axis: int, places: Value) -> Value:
    return op("GatherV2", x, cast(places, INT32), axis=axis, mode="clip")


def _nearest(x: Value, axis: _Axis, transform: str, rounding: str) -> Value:
    times = axis.resized // axis.size
    is_whole = axis.resized == times * axis.size and axis.is_scaled_by(times)
    is_centred = transform in _CENTRED_TRANSFORMS and rounding.startswith("round")
    if is_whole and (is_centred or (transform, rounding) == ("asymmetric", "floor")):
        # Each element is just repeated, which needs no positions.
        before, after = x.shape[: axis.at], x.shape[axis.at + 1 :]
        spaced = reshaped(x, (*before, axis.size, 1, *after))
        repeated = broadcast_to(spaced, (*before, axis.size, times, *after))
        return reshaped(repeated, (*before, axis.resized, *after))
    sources = _sources(axis, transform)
    half = 0.5 + _TIE_TOLERANCE
    shift = {"round_prefer_floor": -half, "round_prefer_ceil": half}.get(rounding, 0)
    name = "Ceil" if rounding in ("round_prefer_floor", "ceil") else "Floor"
    return _take(x, axis.at, op(name, add(sources, shift)))


def _filtered(
    x: Value,
    axis: _Axis,
    sources: Value,
    cubic_a: float | None,
    antialias: int,
    exclude_outside: int,
) -> Value:
    """The weighted sum of the neighbours of each source. Antialiasing stretches the filter."""
    shrink = min(1, axis.factor) if antialias else 1
    reach = math.ceil((1 if cubic_a is None else 2) / shrink)

    def weight(places: Value, sources: Value) -> Value:
        distance = mul(op("Abs", sub(places, sources)), shrink)
        weights = linear_weight(distance) if cubic_a is None else cubic_weight(distance, cubic_a)
        return select(within(places, 0, axis.size - 1), weights, 0) if exclude_outside else weights

    def spread(weights: Value) -> Value:
        after = [1] * (len(x.shape) - 1 - axis.at)
        return implicit_cast(reshaped(weights, (*weights.shape, *after)), x.dtype)

    if shrink == 1:  # A few unrolled taps make one elementwise kernel for all the axes.
        taps = [add(op("Floor", sources), offset) for offset in range(1 - reach, reach + 1)]
        weights = [weight(places, sources) for places in taps]
        if exclude_outside:
            weights = [div(one, functools.reduce(add, weights)) for one in weights]
        pairs = zip(taps, weights, strict=True)
        return functools.reduce(add, [mul(_take(x, axis.at, at), spread(w)) for at, w in pairs])
    column = reshaped(sources, (axis.resized, 1))
    places = add(op("Floor", column), cast(iota(2 * reach, 1 - reach), FLOAT64))
    table = weight(places, column)
    table = div(table, op("Sum", table, axis=1, keepdims=True))
    return op("Sum", mul(_take(x, axis.at, places), spread(table)), axis=axis.at + 1)


def _rounded_like(x: Value, dtype: DType) -> Value:
    return clipped(op("Floor", add(x, 0.5)), float(dtype.min), float(dtype.max))


def _is_given(x: InputOrAttribute | None) -> bool:
    return x is not None and (x.size if isinstance(x, Value) else len(x)) > 0


def _axes(
    x: Value, chosen: list[int], scales: InputOrAttribute | None, sizes: Value | None, policy: str
) -> list[_Axis]:
    old = [x.shape[at] for at in chosen]
    if _is_given(scales) == _is_given(sizes):
        raise ProgramError("it needs either scales or sizes")
    if sizes is not None and _is_given(sizes):
        new = known_sizes(sizes, "the sizes")
        ratios = list(zip(new, old, strict=True))
        if choice(policy, "its policy", "stretch", "not_larger", "not_smaller") != "stretch":
            choose = min if policy == "not_larger" else max
            after, before = choose(ratios, key=lambda ratio: ratio[0] / ratio[1])
            new = [(2 * after * size + before) // (2 * before) for size in old]
            ratios = [(after, before)] * len(old)
        factors: Sequence[float | tuple[int, int]] = ratios
    else:
        assert scales is not None
        given = [float(scale) for scale in known_numbers(scales, "the scales")]
        if not all(scale > 0 for scale in given):
            raise ProgramError("its scales must be positive")
        new, factors = [_scaled(*pair) for pair in zip(old, given, strict=True)], given
    return [_Axis(*entries) for entries in zip(chosen, old, new, factors, strict=True)]


def _scaled(size: int, scale: float) -> int:
    """A scaled size. It is multiplied in float32, as the scale is, so that 10 times 0.7 is 7."""
    if scale.is_integer():
        return size * int(scale)
    return computed(lambda n: int(const(n * scale, FLOAT32).number), size)


@onnx_op("Resize")
def resize(x: Value, *inputs: Value | None, version: int, **attrs: Any) -> Value:
    return upsample(x, *inputs, **attrs) if version < 11 else _resize(x, *inputs, **attrs)


@onnx_op("Upsample")
def upsample(x: Value, scales: InputOrAttribute | None, *, mode: str) -> Value:
    """Resize was this op under a new name in opset 10, where it could first shrink too."""
    mode = "linear" if mode == "bilinear" else mode
    return _resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")


def _ordered(axes: Sequence[_Axis]) -> list[_Axis]:
    """Shrinks first, then grows the last axis before others, as its gather costs the most."""
    grows = [not surely_at_most(axis.resized, axis.size) for axis in axes]
    shrinking = [axis for axis, is_growing in zip(axes, grows, strict=True) if not is_growing]
    return [*shrinking, *sorted(itertools.compress(axes, grows), key=lambda axis: -axis.at)]


def _resize(
    x: Value,
    roi: Value | None = None,
    scales: InputOrAttribute | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    transform = choice(coordinate_transformation_mode, "its transformation", *_TRANSFORMS)
    resized = _axes(x, known_axes(axes, len(x.shape)), scales, sizes, keep_aspect_ratio_policy)
    is_crop = transform == "tf_crop_and_resize"
    if is_crop and roi is not None and _is_given(roi):
        regions = before_and_after(known_numbers(roi, "the region"))
        resized = [a._replace(region=b) for a, b in zip(resized, regions, strict=True)]
    is_nearest = choice(mode, "its mode", "nearest", "linear", "cubic") == "nearest"
    # Stretching an axis to its own size moves nothing, so one plan can serve that size and others.
    is_stretched = _is_given(sizes) and keep_aspect_ratio_policy == "stretch"
    needs_guards = not is_stretched or transform == "tf_half_pixel_for_nn"
    are_equal = operator.eq if needs_guards else surely_equal
    if not is_crop and all(are_equal(axis.resized, axis.size) for axis in resized):
        return x  # As in ONNX Runtime and PyTorch, even if the scales are not quite 1.
    y, inside = x if is_nearest else as_float(x), []
    # ONNX Runtime antialiases integers from the last axis, and rounds them after each.
    rounds_each_axis = antialias and y.dtype is not x.dtype
    for axis in (
        sorted(resized, key=lambda axis: -axis.at) if rounds_each_axis else _ordered(resized)
    ):
        if axis.is_unscaled(are_equal) and axis.region == (0, 1):
            continue
        if 0 in (axis.size, axis.resized):
            y = op("GatherV2", y, iota(axis.resized), axis=axis.at)
        elif is_nearest:
            rounding = nearest_mode or ("ceil" if axis.factor < 1 else "floor")
            y = _nearest(y, axis, transform, choice(rounding, "its nearest_mode", *_ROUNDINGS))
        else:
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            y = _filtered(y, axis, _sources(axis, transform), cubic_a, antialias, exclude_outside)
            y = _rounded_like(y, x.dtype) if rounds_each_axis else y
        if is_crop:
            is_inside = within(_sources(axis, transform), 0, axis.size - 1)
            inside.append(on_axis(is_inside, axis.at, len(x.shape)))
    for is_inside in inside:
        y = select(is_inside, y, implicit_cast(scalar(extrapolation_value, FLOAT64), y.dtype))
    if y.dtype is x.dtype:
        return y
    # ONNX Runtime cuts linear results towards zero. It has no cubic for integers, so we round.
    whole = op("Rint", y)
    if mode == "linear":
        whole = select(less(op("Abs", sub(y, whole)), _WHOLE_TOLERANCE), whole, y)
    return cast(whole, x.dtype)
