"""Reading images at positions that a tensor gives."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from compiler.dtypes import INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.arrays.indexing import slice_axis
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import add, as_float, both, clipped, div, mul, sub, within
from compiler.frontend.onnx.ops.resizing import cubic_weight, linear_weight
from compiler.frontend.onnx.ops.sliding import slides_of, window_of
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import cast, on_axis, positions_on, reshaped, select
from compiler.frontend.tracing import op
from compiler.ir.value import Value

# A tap is a whole position on one axis, and its weight if it has one.
_Tap = tuple[Value, Value | None]

_MOST_TAPS = 256


def _taps(source: Value, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [(op("Rint", source), None)]
    offsets = (0, 1) if mode == "linear" else (-1, 0, 1, 2)
    places = [add(op("Floor", source), offset) for offset in offsets]
    weight = linear_weight if mode == "linear" else functools.partial(cubic_weight, a=-0.75)
    return [(place, weight(op("Abs", sub(place, source)))) for place in places]


def _sampled(images: Value, taps: Sequence[Sequence[_Tap]]) -> Value:
    """Samples images of shape [batch, channels, *sizes] to [batch, channels, points].

    The images are 0 outside their bounds. Each spatial axis has taps of shape [batch, 1, points].
    """
    batch, channels, *sizes = images.shape
    if math.prod(map(len, taps)) > _MOST_TAPS:
        raise ProgramError(f"{len(sizes)} spatial axes are too many for this mode")
    pixels, terms = reshaped(images, (batch, channels, math.prod(sizes))), []
    for corner in itertools.product(*taps):
        pairs = [(place, size) for (place, _), size in zip(corner, sizes, strict=True)]
        flat = cast(pairs[0][0], INT64)
        for place, size in pairs[1:]:
            flat = add(mul(flat, size), cast(place, INT64))
        is_inside = functools.reduce(both, [within(place, 0, size - 1) for place, size in pairs])
        term = select(is_inside, op("TakeAlongAxis", pixels, flat, axis=2, mode="clip"), 0)
        weights = [implicit_cast(weight, term.dtype) for _, weight in corner if weight is not None]
        terms.append(functools.reduce(mul, [*weights, term]))
    return functools.reduce(add, terms)


def _reflected(place: Value, size: int, align_corners: int) -> Value:
    start, span = (0, size - 1) if align_corners else (-0.5, size)
    if span == 0:
        return mul(place, 0)
    folded = sub(span, op("Abs", sub(op("FloorMod", sub(place, start), 2 * span), span)))
    return add(folded, start)


@onnx_op("GridSample")
def grid_sample(
    x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int
) -> Value:
    mode = choice(mode.removeprefix("bi"), "its mode", "linear", "nearest", "cubic")
    choice(padding_mode, "its padding_mode", "zeros", "border", "reflection")
    (batch, channels, *sizes), (_, *points, rank) = x.shape, grid.shape
    grid = implicit_cast(
        reshaped(grid, (batch, 1, math.prod(points), len(sizes))), grid.dtype.carrier
    )

    def inside(place: Value, size: int) -> Value:
        place = _reflected(place, size, align_corners) if padding_mode == "reflection" else place
        return place if padding_mode == "zeros" else clipped(place, 0, size - 1)

    def taps(axis: int, size: int) -> list[_Tap]:
        shifted = add(
            reshaped(slice_axis(grid, 3, rank - 1 - axis, rank - axis), grid.shape[:3]), 1
        )
        source = div(mul(shifted, size - 1) if align_corners else sub(mul(shifted, size), 1), 2)
        # ONNX Runtime reflects the nearest position only after rounding it, which decides ties.
        if mode == "linear":
            return _taps(inside(source, size), mode)
        return [(inside(place, size), weight) for place, weight in _taps(source, mode)]

    y = _sampled(x if mode == "nearest" else as_float(x), list(map(taps, range(rank), sizes)))
    return reshaped(implicit_cast(y, x.dtype), (batch, channels, *points))


@onnx_op("DeformConv")
def deformable_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: list[int] | None = None,
    **sliding: Any,
) -> Value:
    batch, channels, *sizes = x.shape
    results, window = weights.shape[0], window_of(weights, kernel_shape)
    rank, plane, images = len(sizes), offsets.shape[2:], batch * offset_group
    offsets = implicit_cast(reshaped(offsets, (images, *window, rank, *plane)), x.dtype.carrier)
    grid, taps = (*window, *plane), []
    for axis, slide in enumerate(slides_of(sizes, window, **sliding)):
        start = sub(mul(positions_on(grid, rank + axis, INT64), slide.stride), slide.before)
        usual = cast(
            add(start, mul(positions_on(grid, axis, INT64), slide.dilation)), offsets.dtype
        )
        moved = add(usual, reshaped(slice_axis(offsets, 1 + rank, axis, axis + 1), (images, *grid)))
        taps.append(_taps(reshaped(moved, (images, 1, math.prod(grid))), "linear"))
    patches = _sampled(reshaped(x, (images, channels // offset_group, *sizes)), taps)
    if mask is not None:
        patches = mul(patches, reshaped(mask, (images, 1, math.prod(grid))))
    patches = reshaped(patches, (batch, group, -1, math.prod(plane)))
    y = op("MatMul", reshaped(weights, (group, results // group, -1)), patches)
    y = reshaped(y, (batch, results, *plane))
    return y if bias is None else add(y, on_axis(bias, 1, len(y.shape)))
