"""The host's own definition of the convolutions that suit a matrix product badly.

Those are the ones in groups, the ones with few results, and a network's first, whose image has a
few channels in planes of their own.
"""

import math
from collections.abc import Container
from typing import Any

from compiler.backends.cpu.matmul import byte_packing
from compiler.backends.cpu.matmul.groups import lies_along_rows
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.windows import byte_lowering, taps
from compiler.backends.cpu.windows.blocking import Blocking, Groups
from compiler.ir.hlo.movement import Span, concatenate, pad, permute, stored, swapped, take_span
from compiler.ir.hlo.tensor import reduce, reshape
from compiler.ir.hlo.windows import Slide, Slides, Tap, Windows, slid_shape, with_padding
from compiler.ir.machine import convert
from compiler.ir.rewrite import chain_end
from compiler.ir.sizes import ceil_div, surely_at_most, surely_equal
from compiler.ir.value import Value, const, node
from compiler.ops.contraction import matmul
from compiler.ops.sliding import slides_for
from compiler.passes.products.layout import LEAST_CHANNELS
from compiler.passes.products.lowering import ByteConvolution
from compiler.request import Shape

# A kernel is compiled for its window and its group, so those must be known to be no larger.
_LARGEST_SIZE = 4096
# So few results of so many channels are summed along the channels, if the error bound allows it.
_FEW_RESULTS, _LEAST_DEPTH, _MOST_TERMS = 4, 16, 120
# A wider window on one channel, such as a spectrogram's, is a deep enough row for a product.
_WIDEST_ON_ONE_PLANE = 9
# With more pixels, it pays to pack a filter that is not a constant in every call.
_FEW_PIXELS = 128


def depthwise(
    processor: Processor, packable: Container[Value], x: Value, filter: Value, **attrs: Any
) -> Value | None:
    """DepthwiseConv2dNative, as a Conv2D with a group for each channel."""
    shape = (*filter.shape[:-2], 1, math.prod(filter.shape[-2:]))
    return convolution(processor, packable, x, reshape(filter, shape), **attrs)


def convolution(
    processor: Processor,
    packable: Container[Value],
    x: Value,
    filter: Value,
    *,
    strides: tuple[int, ...],
    padding: str | int,
    explicit_paddings: tuple[tuple[int, int], ...],
    dilations: tuple[int, ...],
    data_format: str,
) -> Value | None:
    """Conv2D, or None where its usual definition is better."""
    *window, depth, results = filter.shape
    if data_format != "NHWC" or x.dtype.kind == "complex" or x.dtype.itemsize < 4:
        return None
    if x.size == 0 or results == 0:
        return None
    number = x.shape[-1] // depth
    if not all(surely_at_most(n, _LARGEST_SIZE) for n in (*window, depth, results // number)):
        return None
    by_axis = slides_for(
        x.shape, tuple(map(int, window)), strides, dilations, padding, explicit_paddings, "NHWC"
    )
    shape = (x.shape[0], *(slide.positions for slide in by_axis.values()), results)
    if 0 in shape:
        return None
    if number == 1 and x.dtype.kind == "float" and ByteConvolution.of(x, filter) is None:
        if _has_few_results(x, filter):
            return _along_channels(processor, x, filter, by_axis)
        if filter not in packable and not lies_along_rows(filter):
            if surely_at_most(math.prod(shape[:-1]), _FEW_PIXELS) and _has_taps_last(filter):
                return _by_moved_windows(x, filter, by_axis, shape)
        elif taps.is_mostly_padding(by_axis, int(depth), not processor.is_exported):
            return taps.by_taps(x, filter, by_axis, shape)
    return _window(processor, x, filter, by_axis)


def _by_results(filter: Value) -> Value:
    """The filter as a matrix, in which each result has a row of its channels' taps."""
    rank = len(filter.shape)
    moved = permute(filter, [rank - 1, rank - 2, *range(rank - 2)])
    return reshape(moved, (moved.shape[0], math.prod(moved.shape[1:])))


def _has_taps_last(filter: Value) -> bool:
    return math.prod(filter.shape[:-2]) != 1 and lies_along_rows(_by_results(filter))


def _by_moved_windows(x: Value, filter: Value, slides: Slides, shape: Shape) -> Value:
    """A product with the windows stored in the filter's order, so that the filter is not copied."""
    weights, padded = _by_results(filter), with_padding(x, slides, const(0, x.dtype))
    windows = Tap(slid_shape(x.shape, slides), filter.shape[:-2]).read(padded, slides)
    rows = stored(reshape(windows, (math.prod(shape[:-1]), weights.shape[1])))
    return reshape(matmul(rows, swapped(weights)), shape)


def _has_few_results(x: Value, filter: Value) -> bool:
    *window, depth, results = filter.shape
    is_deep = depth >= _LEAST_DEPTH and _adjacent_axis(x) in (None, len(x.shape) - 1)
    terms = math.prod(window) + depth // 4
    return is_deep and results <= _FEW_RESULTS and math.prod(window) > 1 and terms <= _MOST_TERMS


def _along_channels(processor: Processor, x: Value, filter: Value, slides: Slides) -> Value | None:
    """Each result as a depthwise convolution, which fills the lanes, and a sum over channels."""
    *window, depth, results = filter.shape
    sums = []
    for result in range(results):
        own = reshape(take_span(filter, len(window) + 1, Span(result, 1)), (*window, 1, depth))
        if (terms := _window(processor, x, own, slides)) is None:
            return None
        sums.append(reshape(reduce(terms, "add", (len(window) + 1,)), (*terms.shape[:-1], 1)))
    return concatenate(sums, len(window) + 1)


def _window(processor: Processor, x: Value, filter: Value, by_axis: Slides) -> Value | None:
    """The convolution as a `window` node, or None if that kernel does not suit it."""
    *window, depth, results = filter.shape
    if surely_at_most(results, LEAST_CHANNELS - 1):
        return None
    number = x.shape[-1] // depth
    shape = (x.shape[0], *(slide.positions for slide in by_axis.values()), results)
    # The kernel has rows and columns. An axis of one pixel must not be the columns.
    slides = tuple(y for y in by_axis.values() if y.size + y.before + y.after != 1)
    slides = (Slide(1, 1),) * (2 - len(slides)) + slides
    if number > 1 and (narrow := ByteConvolution.of(x, filter)) is not None:
        if surely_equal(number, results) and depth == 1:
            sums = byte_lowering.depthwise(narrow, slides, shape, processor)
        else:
            sums = byte_packing.grouped(narrow, by_axis, processor)
        if sums is not None:
            return convert(sums, x.dtype)
    groups, is_planar = Groups(number, int(depth), int(results // number)), False
    if number == 1:
        is_planar = depth < LEAST_CHANNELS and _is_in_planes(x) and slides[-1].dilation == 1
        is_planar &= depth > 1 or window[-1] <= _WIDEST_ON_ONE_PLANE
        # With few results, a product gains too little from its tiles to pay for a padded copy.
        is_narrow = results * x.dtype.itemsize <= 2 * processor.vector_bytes and window[-1] > 1
        if x.dtype.kind != "float" or not (is_planar or is_narrow):
            return None
    blocking = Blocking.of(slides, groups, x.dtype, processor, is_planar)
    if blocking is None:
        return None
    if not is_planar and _adjacent_axis(x) not in (None, len(x.shape) - 1):
        x = stored(x)  # A transpose is quicker in a kernel of its own than as gathers.
    image = reshape(x, (x.shape[0], *(slide.size for slide in slides), x.shape[-1]))
    operands = image, stored(_packed(filter, blocking))
    return node("window", x.dtype, operands, Windows(slides, blocking), shape)


def _is_in_planes(x: Value) -> bool:
    """Whether the pixels of a row are adjacent in memory."""
    return x.shape[-2] != 1 and (x.shape[-1] == 1 or _adjacent_axis(x) == len(x.shape) - 2)


def _adjacent_axis(x: Value) -> int | None:
    """If `x` is a view, its axis that runs along the last one of the tensor that it reads."""
    moved = chain_end(x, lambda y: y.op == "cast")
    steps = moved.attr.coordinates[-1].steps if moved.op == "view" else []
    return int(steps[0][0]) if len(steps) == 1 else None


def _packed(filter: Value, blocking: Blocking) -> Value:
    """The weights in the order that they are read: blocks, steps, unrolled taps, and lanes."""
    together, zero = blocking.groups * blocking.group_results, const(0, filter.dtype)
    terms, results = math.prod(blocking.window) * blocking.depth, filter.shape[-1]
    count, lanes = ceil_div(results, together), blocking.lanes.total
    weights = pad(
        reshape(filter, (terms, results)), [(0, 0), (0, count * together - results)], zero
    )
    weights = reshape(weights, (terms, count, together))
    weights = pad(weights, [(0, 0), (0, 0), (0, blocking.pieces * lanes - together)], zero)
    taps = blocking.steps // blocking.depth, blocking.unrolled, blocking.depth
    return permute(reshape(weights, (*taps, count * blocking.pieces, lanes)), [3, 0, 2, 1, 4])
