"""Pools, and the ops that undo pools and windows."""

import math
from collections.abc import Sequence
from typing import Any

from compiler.dtypes import INT64
from compiler.errors import ProgramError
from compiler.frontend.onnx.ops.common import div, equal, known_sizes
from compiler.frontend.onnx.ops.normalisation import p_norm
from compiler.frontend.onnx.ops.sliding import slides_of, window_attributes
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import full, iota, permuted, reshaped, select
from compiler.frontend.tracing import op
from compiler.ir.hlo.windows import Slide
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Number, Value


def _overhanging(slides: Sequence[Slide], ceil_mode: int, auto_pad: str) -> list[Slide]:
    """Adds padding for ceil mode, whose last window may overhang if it starts inside the input."""

    def extended(slide: Slide) -> Slide:
        start = slide.size + slide.before
        last = ceil_div(start + slide.after - slide.reach, slide.stride) * slide.stride
        last = last - slide.stride if last >= start else last
        return slide._replace(after=last + slide.reach - start)

    return [extended(x) if ceil_mode and auto_pad in ("", "NOTSET") else x for x in slides]


def _is_plain(slides: Sequence[Slide]) -> bool:
    """Whether our own MaxPool and AvgPool support these windows."""
    return len(slides) <= 3 and all(
        x.dilation == 1 and 0 <= x.before < x.window and 0 <= x.after < x.window for x in slides
    )


def _pool(name: str, x: Value, slides: Sequence[Slide]) -> Value:
    return op(name, x, ksize=[slide.window for slide in slides], **window_attributes(slides))


def _padded(x: Value, slides: Sequence[Slide], fill: Number) -> Value:
    return op("PadV2", x, fill, paddings=[(0, 0), (0, 0), *[(s.before, s.after) for s in slides]])


def _windows(x: Value, slides: Sequence[Slide], fill: Number) -> Value:
    """Each window's elements, along a new last axis."""
    windows = op(
        "ExtractWindows",
        _padded(x, slides, fill),
        window=[1, 1, *(slide.window for slide in slides)],
        strides=[1, 1, *(slide.stride for slide in slides)],
        dilations=[1, 1, *(slide.dilation for slide in slides)],
    )
    rank = len(x.shape)
    return reshaped(windows, (*windows.shape[:rank], math.prod(windows.shape[rank:])))


@onnx_op("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    outputs: int,
    ceil_mode: int = 0,
    storage_order: int = 0,
    **sliding: Any,
) -> list[Value]:
    slides = slides_of(x.shape[2:], kernel_shape, **sliding)
    slides = _overhanging(slides, ceil_mode, sliding["auto_pad"])
    if outputs == 1 and _is_plain(slides):
        return [_pool("MaxPool", x, slides)]
    windows = _windows(x, slides, x.dtype.lowest)
    best = op("Max", windows, axis=-1, keepdims=True)
    is_best = op("LogicalOr", equal(windows, best), op("NotEqual", windows, windows))
    places = _windows(reshaped(iota(x.size), x.shape), slides, INT64.max)
    first = op("Min", select(is_best, places, INT64.max), axis=-1)
    if storage_order:
        order = [0, 1, *range(2, len(x.shape))[::-1]]
        by_columns = permuted(reshaped(iota(x.size), tuple(x.shape[at] for at in order)), order)
        first = op("GatherV2", reshaped(by_columns, (x.size,)), first, mode="clip")
    return [reshaped(best, first.shape), first]


@onnx_op("AveragePool")
def average_pool(
    x: Value, *, kernel_shape: list[int], count_include_pad: int, ceil_mode: int = 0, **sliding: Any
) -> Value:
    given = slides_of(x.shape[2:], kernel_shape, **sliding)
    slides = _overhanging(given, ceil_mode, sliding["auto_pad"])
    if count_include_pad:
        x, pairs = _padded(x, given, 0), zip(slides, given, strict=True)
        slides = [slide._replace(before=0, after=slide.after - old.after) for slide, old in pairs]
        # What overhangs is not counted, as in PyTorch, which has no dilated average.
        if any(slide.after > 0 and slide.dilation > 1 for slide in slides):
            raise ProgramError(
                "a dilated window that overhangs in ceil_mode is not supported with "
                "count_include_pad: ONNX's reference counts the overhang, and ONNX Runtime does not"
            )
    if _is_plain(slides):
        return _pool("AvgPool", x, slides)
    ones = full(1, x.dtype, (1, 1, *x.shape[2:]))
    return div(*[op("Sum", _windows(terms, slides, 0), axis=-1) for terms in (x, ones)])


@onnx_op("LpPool")
def lp_pool(
    x: Value, *, kernel_shape: list[int], p: int, ceil_mode: int = 0, **sliding: Any
) -> Value:
    slides = slides_of(x.shape[2:], kernel_shape, **sliding)
    norms = p_norm(_windows(x, _overhanging(slides, ceil_mode, sliding["auto_pad"]), 0), p, [-1])
    return reshaped(norms, norms.shape[:-1])


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return op("Mean", x, axis=list(range(2, len(x.shape))), keepdims=True)


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return op("Max", x, axis=list(range(2, len(x.shape))), keepdims=True)


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int) -> Value:
    return p_norm(x, p, list(range(2, len(x.shape))))


@onnx_op("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: list[int],
    **sliding: Any,
) -> Value:
    slides = slides_of(x.shape[2:], kernel_shape, **sliding)
    sizes = [(s.size - 1) * s.stride + s.window - s.before - s.after for s in slides]
    shape = (*x.shape[:2], *sizes)
    shape = (
        shape if output_shape is None else tuple(known_sizes(output_shape, "the output's shape"))
    )
    zeros, places = full(0, x.dtype, (math.prod(shape),)), reshaped(indices, (*x.shape, 1))
    return reshaped(op("TensorScatterUpdate", zeros, places, x), shape)


@onnx_op("Col2Im")
def columns_to_image(x: Value, image_shape: Value, block_shape: Value, **sliding: Any) -> Value:
    """Each element is added to the pixel that it came from. Those from padding are dropped."""
    image, block = known_sizes(image_shape, "the image"), known_sizes(block_shape, "the block")
    slides, taps = slides_of(image, block, **sliding), math.prod(block)
    (batch, rows, _), plane = x.shape, reshaped(iota(math.prod(image)), (1, 1, *image))
    places = reshaped(_windows(plane, slides, math.prod(image)), (x.shape[2], taps, 1))
    columns = permuted(reshaped(x, (batch * rows // taps, taps, x.shape[2])), [2, 1, 0])
    zeros = full(0, x.dtype, (plane.size, columns.shape[2]))
    pixels = op("TensorScatterAdd", zeros, places, columns, mode="drop")
    return reshaped(permuted(pixels, [1, 0]), (batch, rows // taps, *image))
