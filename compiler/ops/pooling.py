"""Pooling over 1 to 3 spatial axes."""

import functools
import math
import operator

from compiler.dtypes import FLOAT, REAL
from compiler.errors import ProgramError
from compiler.ir.hlo import tensor
from compiler.ir.hlo.movement import gather, index_dtype, iota, stored
from compiler.ir.hlo.windows import Slide, Slides, Tap, reduce_taps, slid_shape, with_padding
from compiler.ir.machine import bitcast, eq, is_nan, maximum, minimum, select
from compiler.ir.sizes import ceil_div, surely_at_most
from compiler.ir.value import Value, broadcast, const
from compiler.ops.attributes import DataFormat, Padding, Pairs, Window
from compiler.ops.sliding import per_spatial_axis, slides_for
from compiler.ops.table import op
from compiler.request import Shape


@op("MaxPool", REAL, aliases=("MaxPoolV2", "max_pool2d", "MaxPool3D"), elementwise=False)
def max_pool(
    input: Value,
    *,
    ksize: Window,
    strides: Window,
    padding: Padding,
    explicit_paddings: Pairs = (),
    data_format: DataFormat = "NHWC",
) -> Value:
    """The largest value of each window. NaN propagates, and padding is never chosen."""
    slides = _slides(input.shape, ksize, strides, padding, explicit_paddings, data_format)
    return _pool(input, slides, "max")


@op("AvgPool", FLOAT, aliases=("avg_pool2d", "AvgPool3D"), max_ulps=None, elementwise=False)
def avg_pool(
    value: Value,
    *,
    ksize: Window,
    strides: Window,
    padding: Padding,
    explicit_paddings: Pairs = (),
    data_format: DataFormat = "NHWC",
) -> Value:
    """The mean of each window, not counting the padding."""
    slides = _slides(value.shape, ksize, strides, padding, explicit_paddings, data_format)
    total = _pool(value, slides, "add")
    counts = [_elements_covered(total.shape, axis, slide) for axis, slide in slides.items()]
    return total / functools.reduce(operator.mul, [tensor.cast(x, value.dtype) for x in counts])


@op("MaxPoolGrad", FLOAT, aliases=("MaxPoolGradV2",), max_ulps=None, elementwise=False)
def max_pool_grad(
    orig_input: Value,
    orig_output: Value,
    grad: Value,
    *,
    ksize: Window,
    strides: Window,
    padding: Padding,
    explicit_paddings: Pairs = (),
    data_format: DataFormat = "NHWC",
) -> Value:
    """Each window's gradient, sent to its first maximum. Overlapping windows add."""
    shape = orig_input.shape
    slides = _slides(shape, ksize, strides, padding, explicit_paddings, data_format)
    pooled = slid_shape(shape, slides)
    for name, operand in (("orig_output", orig_output), ("grad", grad)):
        if operand.shape != pooled:
            raise ProgramError(
                f"{name} must have the pooled shape {list(pooled)}, not {list(operand.shape)}"
            )
    if grad.size == 0:
        return const(0, grad.dtype, shape)
    places = _places(shape, slides)
    choices = stored(_first_maximum(orig_input, places, slides))
    overlaps = tuple(_overlap(slide) for slide in slides.values())

    # Each input gathers from the windows that chose it, so nothing needs an atomic.
    def share(tap: Tap) -> Value:
        windows, exists = list[int | Value](range(len(shape))), []
        for number, (axis, slide) in enumerate(slides.items()):
            last = tap.per_result(_last_window(shape, axis, slide))
            windows[axis] = window = last - (overlaps[number] - 1) + tap.offset(number, last.dtype)
            exists.append(window >= 0)
        is_chosen = eq(gather(choices, windows, tap.shape), tap.per_result(places))
        is_chosen = functools.reduce(operator.and_, exists, is_chosen)
        return select(is_chosen, gather(grad, windows, tap.shape), 0)

    return reduce_taps(shape, overlaps, "add", share) + 0  # A sum starts at +0.


def _pool(x: Value, slides: Slides, combiner: tensor.Combiner) -> Value:
    padded = with_padding(x, slides, tensor.identity(combiner, x.dtype))
    window = tuple(slide.window for slide in slides.values())
    return reduce_taps(
        slid_shape(x.shape, slides), window, combiner, lambda t: t.read(padded, slides)
    )


def _elements_covered(shape: Shape, axis: int, slide: Slide) -> Value:
    dtype = index_dtype(slide.size + slide.window)
    if slide.before == 0 and slide.after == 0:
        return tensor.count(slide.window, dtype)
    start = iota(shape, axis, dtype) * slide.stride - tensor.count(slide.before, dtype)
    stop = minimum(start + tensor.count(slide.window, dtype), tensor.count(slide.size, dtype))
    return stop - maximum(start, 0)


def _places(shape: Shape, slides: Slides) -> Value:
    """Each element's number within its image."""
    plane = tuple(size if axis in slides else 1 for axis, size in enumerate(shape))
    return tensor.reshape(iota((math.prod(plane),), 0), plane)


def _first_maximum(x: Value, places: Value, slides: Slides) -> Value:
    best, nowhere = _pool(x, slides, "max"), const(places.dtype.max, places.dtype)
    values = with_padding(x, slides, tensor.identity("max", x.dtype))
    places = with_padding(broadcast(places, x.shape), slides, nowhere)

    def candidate(tap: Tap) -> Value:
        value, bits = tap.read(values, slides), x.dtype.signed
        is_best = eq(bitcast(value, bits), bitcast(tap.per_result(best), bits)) | is_nan(value)
        return select(is_best, tap.read(places, slides), nowhere)

    window = tuple(slide.window for slide in slides.values())
    return reduce_taps(best.shape, window, "min", candidate)


def _overlap(slide: Slide) -> int:
    """How many windows can cover one input."""
    most = ceil_div(slide.window, slide.stride)
    return int(slide.positions if surely_at_most(slide.positions, most) else most)


def _last_window(shape: Shape, axis: int, slide: Slide) -> Value:
    dtype = index_dtype(slide.size + slide.window)
    padded = bitcast(iota(shape, axis, dtype) + tensor.count(slide.before, dtype), dtype.unsigned)
    return minimum(bitcast(padded / slide.stride, dtype), tensor.count(slide.positions - 1, dtype))


def _slides(
    shape: Shape, ksize: Shape, strides: Shape, padding: str | int, pairs: Pairs, data_format: str
) -> Slides:
    window = per_spatial_axis("ksize", ksize, shape, data_format)
    slides = slides_for(shape, window, strides, (1,), padding, pairs, data_format)
    for slide in slides.values():
        most = max(slide.before, slide.after)
        if most >= slide.window or (slide.size == 0 and slide.positions):
            raise ProgramError(
                f"padding {most} leaves a window of {slide.window} with nothing but padding in it"
            )
    return {axis: _trimmed(slide) for axis, slide in slides.items()}


def _trimmed(slide: Slide) -> Slide:
    """Drops the taps that are over padding in every window, so the input's size bounds the work."""
    if not surely_at_most(slide.size, slide.window) or slide.positions == 0:
        return slide
    early = max(0, slide.before - (slide.positions - 1) * slide.stride)
    late = max(0, slide.window - slide.before - slide.size)
    return slide._replace(
        window=slide.window - early - late, before=slide.before - early, after=slide.after - late
    )
