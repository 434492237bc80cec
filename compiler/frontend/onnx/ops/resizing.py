"""Resize, one axis at a time. Kernels work out the source positions, in float64."""

import functools
import math
from typing import Any, NamedTuple

from compiler.dtypes import FLOAT32, FLOAT64, INT32
from compiler.errors import ProgramError
from compiler.frontend.arrays.conversion import broadcast_to, iota, reshaped
from compiler.frontend.arrays.tracing import op
from compiler.frontend.builder import carry
from compiler.frontend.onnx.ops.common import (
    Numbers,
    add,
    as_float,
    axes_of,
    cast,
    div,
    less,
    mul,
    numbers_of,
    on_axis,
    one_of,
    pairs_of,
    scalar,
    select,
    sizes_of,
    sub,
    within,
)
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.ir.sizes import surely_equal
from compiler.ir.value import Value, const

_TRANSFORMS = (
    "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
    "tf_half_pixel_for_nn tf_crop_and_resize"
).split()
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


class _Axis(NamedTuple):
    at: int
    size: int
    resized: int
    # None if it is the ratio of the two sizes.
    scale: float | None
    region: tuple[float, float] = (0, 1)

    def unscaled(self, x: Value) -> Value:
        return div(mul(x, self.size), self.resized) if self.scale is None else div(x, self.scale)


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys's kernel, at a distance that is not negative."""
    near = add(mul(mul(sub(mul(distance, a + 2), a + 3), distance), distance), 1)
    far = mul(sub(mul(add(mul(sub(distance, 5), distance), 8), distance), 4), a)
    return select(less(distance, 1), near, select(less(distance, 2), far, 0))


def linear_weight(distance: Value) -> Value:
    return op("Relu", sub(1, distance))


def _sources(axis: _Axis, transform: str) -> Value:
    """Where each element of the result lies on the input's axis."""
    x, (start, end), last = cast(iota(axis.resized), FLOAT64), axis.region, axis.size - 1
    match transform:
        case "asymmetric":
            return axis.unscaled(x)
        case "tf_half_pixel_for_nn":
            return axis.unscaled(add(x, 0.5))
        case "tf_crop_and_resize" if axis.resized == 1:
            return mul(add(x, (start + end) / 2), last)
        case "tf_crop_and_resize":
            return mul(add(div(mul(x, end - start), axis.resized - 1), start), last)
        case "align_corners" | "pytorch_half_pixel" if axis.resized == 1:
            return x
        case "align_corners":
            return div(mul(x, last), axis.resized - 1)
    centred = sub(axis.unscaled(add(x, 0.5)), 0.5)
    if transform == "half_pixel_symmetric":
        covered = axis.unscaled(scalar(axis.resized, FLOAT64))
        return add(centred, div(sub(axis.size, covered), 2))
    return centred


def _take(x: Value, axis: int, places: Value) -> Value:
    return op("GatherV2", x, cast(places, INT32), axis=axis, mode="clip")


def _nearest(x: Value, axis: _Axis, transform: str, rounding: str) -> Value:
    times = axis.resized // axis.size
    is_whole = axis.resized == times * axis.size and axis.scale in (None, times)
    is_centred = transform in _TRANSFORMS[:3] and rounding.startswith("round")
    if is_whole and (is_centred or (transform, rounding) == ("asymmetric", "floor")):
        # Each element is just repeated, which needs no positions.
        before, after = x.shape[: axis.at], x.shape[axis.at + 1 :]
        spaced = reshaped(x, (*before, axis.size, 1, *after))
        repeated = broadcast_to(spaced, (*before, axis.size, times, *after))
        return reshaped(repeated, (*before, axis.resized, *after))
    sources = _sources(axis, transform)
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    name = "Ceil" if rounding in ("round_prefer_floor", "ceil") else "Floor"
    return _take(x, axis.at, op(name, add(sources, shift)))


def _filtered(
    x: Value, axis: _Axis, sources: Value, cubic_a: float | None, antialias: int, is_inside: int
) -> Value:
    """The weighted sum of the neighbours of each source. Antialiasing stretches the filter."""
    shrink = min(1, axis.scale or axis.resized / axis.size) if antialias else 1
    reach = math.ceil((1 if cubic_a is None else 2) / shrink)

    def weight(places: Value, sources: Value) -> Value:
        distance = mul(op("Abs", sub(places, sources)), shrink)
        weights = linear_weight(distance) if cubic_a is None else cubic_weight(distance, cubic_a)
        return select(within(places, 0, axis.size - 1), weights, 0) if is_inside else weights

    def spread(weights: Value) -> Value:
        after = [1] * (len(x.shape) - 1 - axis.at)
        return carry(reshaped(weights, (*weights.shape, *after)), x.dtype)

    if shrink == 1:  # A few taps, written out, make one elementwise kernel for all the axes.
        taps = [add(op("Floor", sources), offset) for offset in range(1 - reach, reach + 1)]
        weights = [weight(places, sources) for places in taps]
        if is_inside:
            weights = [div(one, functools.reduce(add, weights)) for one in weights]
        pairs = zip(taps, weights, strict=True)
        return functools.reduce(add, [mul(_take(x, axis.at, at), spread(w)) for at, w in pairs])
    column = reshaped(sources, (axis.resized, 1))
    places = add(op("Floor", column), cast(iota(2 * reach, 1 - reach), FLOAT64))
    table = weight(places, column)
    table = div(table, op("Sum", table, axis=1, keepdims=True))
    return op("Sum", mul(_take(x, axis.at, places), spread(table)), axis=axis.at + 1)


def _is_given(x: Numbers | None) -> bool:
    return x is not None and (x.size if isinstance(x, Value) else len(x)) > 0


def _axes(
    x: Value, chosen: list[int], scales: Numbers | None, sizes: Value | None, policy: str
) -> list[_Axis]:
    old = [x.shape[at] for at in chosen]
    if _is_given(scales) == _is_given(sizes):
        raise ProgramError("it needs either scales or sizes")
    if sizes is not None and _is_given(sizes):
        new, factors = sizes_of(sizes, "the sizes"), list[float | None]([None] * len(old))
        if one_of(policy, "policy", "stretch", "not_larger", "not_smaller") != "stretch":
            ratios = [after / before for before, after in zip(old, new, strict=True)]
            factor = min(ratios) if policy == "not_larger" else max(ratios)
            new, factors = [math.floor(factor * size + 0.5) for size in old], [factor] * len(old)
    else:
        assert scales is not None
        given = [float(scale) for scale in numbers_of(scales, "the scales")]
        if not all(scale > 0 for scale in given):
            raise ProgramError("its scales must be positive")
        new, factors = [_scaled(*pair) for pair in zip(old, given, strict=True)], [*given]
    return [_Axis(*entries) for entries in zip(chosen, old, new, factors, strict=True)]


def _scaled(size: int, scale: float) -> int:
    """The product is in float32, as the scale is, so that 10 times 0.7 is 7."""
    if scale.is_integer():
        return size * int(scale)
    return int(const(size * scale, FLOAT32).number)


@onnx_op("Resize")
def resize(x: Value, *inputs: Value | None, version: int, **attrs: Any) -> Value:
    return upsample(x, *inputs, **attrs) if version < 11 else _resize(x, *inputs, **attrs)


@onnx_op("Upsample")
def upsample(x: Value, scales: Numbers | None, *, mode: str) -> Value:
    """Resize was this op under a new name in opset 10, where it could first shrink too."""
    mode = "linear" if mode == "bilinear" else mode
    return _resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")


def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Numbers | None = None,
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
    transform = one_of(coordinate_transformation_mode, "transformation", *_TRANSFORMS)
    resized = _axes(x, axes_of(axes, len(x.shape)), scales, sizes, keep_aspect_ratio_policy)
    is_crop = transform == "tf_crop_and_resize"
    if is_crop and roi is not None and _is_given(roi):
        regions = pairs_of(numbers_of(roi, "the region"))
        resized = [a._replace(region=b) for a, b in zip(resized, regions, strict=True)]
    is_nearest = one_of(mode, "mode", "nearest", "linear", "cubic") == "nearest"
    y, inside = x if is_nearest else as_float(x), []
    for axis in resized:
        is_same = surely_equal(axis.resized, axis.size) and axis.scale in (None, 1)
        if is_same and axis.region == (0, 1):
            continue
        if 0 in (axis.size, axis.resized):
            y = op("GatherV2", y, iota(axis.resized), axis=axis.at)
        elif is_nearest:
            rounding = nearest_mode or ("floor" if axis.resized >= axis.size else "ceil")
            y = _nearest(y, axis, transform, one_of(rounding, "nearest_mode", *_ROUNDINGS))
        else:
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            y = _filtered(y, axis, _sources(axis, transform), cubic_a, antialias, exclude_outside)
        if is_crop:
            is_inside = within(_sources(axis, transform), 0, axis.size - 1)
            inside.append(on_axis(is_inside, axis.at, len(x.shape)))
    for is_inside in inside:
        y = select(is_inside, y, carry(scalar(extrapolation_value, FLOAT64), y.dtype))
    return y if y.dtype is x.dtype else cast(op("Rint", y), x.dtype)
