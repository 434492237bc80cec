"""Convolutions over 1 to 3 spatial axes: a matrix product, one of whose operands is a view."""

import math

from compiler.dtypes import NUMBER
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import (
    Coordinate,
    Span,
    concatenate,
    permute,
    place,
    reverse,
    take_spans,
    view,
)
from compiler.ir.hlo.tensor import reshape
from compiler.ir.hlo.windows import Slide, Slides, Tap, reduce_taps, slid_shape, with_padding
from compiler.ir.value import Value, const
from compiler.ops.attributes import DataFormat, Numbers, Padding, Pairs, Window
from compiler.ops.contraction import matmul, product_op
from compiler.ops.sliding import slides_for, spatial_axes
from compiler.request import Shape


@product_op("Conv2D", NUMBER, aliases=("Conv", "Conv1D", "Conv3D"))
def conv(
    input: Value,
    filter: Value,
    *,
    strides: Window = (1,),
    padding: Padding,
    explicit_paddings: Pairs = (),
    dilations: Window = (1,),
    data_format: DataFormat = "NHWC",
) -> Value:
    """Each window's products with a filter of shape [*window, channels in a group, results]."""
    _groups(input.shape, filter.shape, data_format)
    window = filter.shape[:-2]
    slides = slides_for(
        input.shape, window, strides, dilations, padding, explicit_paddings, data_format
    )
    return convolve(input, filter, slides, data_format)


@product_op("DepthwiseConv2dNative", NUMBER, aliases=("depthwise_conv2d",))
def depthwise_conv(
    input: Value,
    filter: Value,
    *,
    strides: Window = (1,),
    padding: Padding,
    explicit_paddings: Pairs = (),
    dilations: Window = (1,),
    data_format: DataFormat = "NHWC",
) -> Value:
    """Each channel convolved on its own, with a filter of shape [*window, channels, multiplier]."""
    if _groups(input.shape, filter.shape, data_format, depthwise=True) != 1:
        raise ProgramError(
            f"a depthwise filter needs a row for each channel of {list(input.shape)} in "
            f"{data_format}, not shape {list(filter.shape)}"
        )
    return conv(
        input,
        reshape(filter, (*filter.shape[:-2], 1, math.prod(filter.shape[-2:]))),
        strides=strides,
        padding=padding,
        explicit_paddings=explicit_paddings,
        dilations=dilations,
        data_format=data_format,
    )


@product_op("Conv2DBackpropInput", NUMBER, aliases=("conv2d_transpose",))
def conv_backprop_input(
    filter: Value,
    out_backprop: Value,
    *,
    input_sizes: Numbers,
    strides: Window = (1,),
    padding: Padding,
    explicit_paddings: Pairs = (),
    dilations: Window = (1,),
    data_format: DataFormat = "NHWC",
) -> Value:
    """The gradient of Conv2D with respect to an input of shape input_sizes."""
    if any(size < 0 for size in input_sizes):
        raise ProgramError(f"input_sizes {list(input_sizes)} has a negative size")
    groups = _groups(input_sizes, filter.shape, data_format)
    *window, depth, results = filter.shape
    slides = slides_for(
        input_sizes, tuple(window), strides, dilations, padding, explicit_paddings, data_format
    )
    expected = _with_channels(slid_shape(input_sizes, slides), results, data_format)
    if out_backprop.shape != expected:
        raise ProgramError(
            f"out_backprop must have the convolution's shape {list(expected)}, "
            f"not {list(out_backprop.shape)}"
        )
    if 0 in (*expected, *input_sizes):
        return const(0, filter.dtype, input_sizes)
    if all(x.dilation == 1 for x in slides.values()) and any(x.stride > 1 for x in slides.values()):
        return _by_phases(out_backprop, filter, slides, groups, data_format)
    # Spread out by the strides, it is an ordinary convolution with the filter reversed.
    rank, shape = len(window), list(expected)
    starts, steps, back = [0] * len(shape), [1] * len(shape), {}
    for axis, slide in slides.items():
        shape[axis] = slide.size + slide.reach - 1
        starts[axis], steps[axis] = slide.reach - 1 - slide.before, slide.stride
        back[axis] = Slide(shape[axis], slide.window, 1, slide.dilation)
    spread = place(out_backprop, starts, steps, const(0, filter.dtype, tuple(shape)))
    backward_filter = reshape(
        reverse(filter, range(rank)), (*window, depth, groups, results // groups)
    )
    backward_filter = permute(backward_filter, [*range(rank), rank + 2, rank + 1, rank])
    backward_filter = reshape(backward_filter, (*window, results // groups, groups * depth))
    return convolve(spread, backward_filter, back, data_format)


def _by_phases(x: Value, filter: Value, slides: Slides, groups: int, data_format: str) -> Value:
    """A transposed convolution that multiplies no zeros between its inputs.

    Along an axis, the results that lie a stride apart are a phase, which is an ordinary convolution
    with every stride-th tap. Phases with as many taps are computed together, as further channels.
    """
    rank, first_axis = len(slides), min(slides)
    *_, depth, results = filter.shape
    steps = {at: (y.size + y.before - 1) // y.stride + 1 for at, y in slides.items()}

    def together(chosen: list[tuple[int, int, int]]) -> Value:
        """Convolves some phases at once. Each axis has its first phase, their count and taps."""
        counts, taps = [count for _, count, _ in chosen], [n for _, _, n in chosen]
        back, coordinates = {}, []
        for number, ((at, y), (phase, _, n)) in enumerate(zip(slides.items(), chosen, strict=True)):
            before, after = n - 1 - y.before // y.stride, steps[at] - x.shape[at]
            back[at] = Slide(x.shape[at], n, 1, 1, before, after)
            along = (number, -y.stride), (rank + 2 + number, 1)
            coordinates.append(Coordinate(along, phase + (n - 1) * y.stride))
        coordinates.append(Coordinate.along(2 * rank + 2))
        coordinates.append(Coordinate(((rank + 1, results // groups), (rank, 1))))
        pixels, channels = [y.positions for y in back.values()], (groups, *counts, depth)
        shape = (*pixels, *channels) if data_format == "NHWC" else (*channels, *pixels)
        if 0 in taps:
            found = const(0, x.dtype, (x.shape[0], *shape))
        else:
            weights = view(filter, (*taps, results // groups, *channels), coordinates)
            weights = reshape(weights, (*taps, results // groups, math.prod(channels)))
            found = reshape(convolve(x, weights, back, data_format), (x.shape[0], *shape))
        pixel, group = (1, 1 + rank) if data_format == "NHWC" else (3 + rank, 1)
        pairs = [axis for at in range(rank) for axis in (pixel + at, group + 1 + at)]
        own = [group, group + 1 + rank]
        return permute(found, [0, *pairs, *own] if data_format == "NHWC" else [0, *own, *pairs])

    def joined(chosen: list[tuple[int, int, int]]) -> Value:
        if len(chosen) == rank:
            return together(chosen)
        slide = slides[first_axis + len(chosen)]
        taps, longer = divmod(slide.window, slide.stride)
        parts = (0, longer, taps + 1), (longer, slide.stride - longer, taps)
        pieces = [joined([*chosen, part]) for part in parts if part[1]]
        return concatenate(pieces, 2 * (first_axis + len(chosen)))

    whole = list(_with_channels(x.shape, groups * depth, data_format))
    spans = [Span(0, size) for size in whole]
    for at, slide in slides.items():
        whole[at] = (steps[at] - slide.before // slide.stride) * slide.stride
        spans[at] = Span(slide.before % slide.stride, slide.size)
    return take_spans(reshape(joined([]), tuple(whole)), spans)


def _groups(shape: Shape, filter: Shape, data_format: str, depthwise: bool = False) -> int:
    spatial_axes(shape, data_format)
    if len(filter) != len(shape) or 0 in filter[:-1]:
        raise ProgramError(
            f"the filter for shape {list(shape)} must be [*window, channels in a group, results], "
            f"of rank {len(shape)} and not empty, not {list(filter)}"
        )
    channels = shape[-1 if data_format == "NHWC" else 1]
    groups = channels // filter[-2]
    if not depthwise and (groups == 0 or channels % filter[-2] or filter[-1] % groups):
        raise ProgramError(
            f"shape {list(shape)} has {channels} channels in {data_format}, and the filter "
            f"{list(filter)} must divide both those and its {filter[-1]} results into equal groups"
        )
    return groups if channels % filter[-2] == 0 else 0


def _with_channels(shape: Shape, channels: int, data_format: str) -> Shape:
    return (*shape[:-1], channels) if data_format == "NHWC" else (shape[0], channels, *shape[2:])


def convolve(x: Value, filter: Value, slides: Slides, data_format: str) -> Value:
    *window, depth, results = filter.shape
    groups, slid = _groups(x.shape, filter.shape, data_format), slid_shape(x.shape, slides)
    shape = _with_channels(slid, results, data_format)
    if 0 in shape:
        return const(0, x.dtype, shape)
    padded = with_padding(x, slides, const(0, x.dtype))
    if depth == 1 and groups > 1:
        return reshape(_depthwise(padded, filter, slides, slid, data_format), shape)
    batch, taps = x.shape[0], math.prod(window)
    pixels = math.prod(slid) // (batch * groups * depth)
    patches = Tap(slid, tuple(window)).read(padded, slides)
    weights = reshape(filter, (taps, depth, groups, results // groups))
    if data_format == "NHWC":
        patches = permute(reshape(patches, (batch * pixels, groups, depth, taps)), [1, 0, 3, 2])
        left = reshape(patches, (groups, batch * pixels, taps * depth))
        right = reshape(permute(weights, [2, 0, 1, 3]), (groups, taps * depth, results // groups))
        return reshape(permute(matmul(left, right), [1, 0, 2]), shape)
    # With the channels first the filter is the left operand, and no axis has to move.
    patches = permute(reshape(patches, (batch, groups, depth, pixels, taps)), [0, 1, 2, 4, 3])
    left = reshape(permute(weights, [2, 3, 1, 0]), (groups, results // groups, depth * taps))
    return reshape(matmul(left, reshape(patches, (batch, groups, depth * taps, pixels))), shape)


def _depthwise(
    padded: Value, filter: Value, slides: Slides, slid: Shape, data_format: str
) -> Value:
    """A depthwise convolution, with a further axis for the channel multiplier.

    No element is used for two channels, so it is a sum over taps and not a matrix product.
    """
    window, axis = filter.shape[:-2], len(slid) - 1 if data_format == "NHWC" else 1
    channels, rank = slid[axis], len(window)
    multiplier = filter.shape[-1] // channels
    results = (*slid[: axis + 1], multiplier, *slid[axis + 1 :])
    padded = reshape(padded, (*padded.shape[: axis + 1], 1, *padded.shape[axis + 1 :]))
    slides = {at + (at > axis): slide for at, slide in slides.items()}
    weights = permute(reshape(filter, (*window, channels * multiplier)), [rank, *range(rank)])
    weights = reshape(weights, (channels, multiplier, *[1] * (len(slid) - axis - 1), *window))
    inputs = (*slid[: axis + 1], 1, *slid[axis + 1 :])

    def product(tap: Tap) -> Value:
        return tap._replace(results=inputs).read(padded, slides) * tap.per_tap(weights)

    return reduce_taps(results, window, "add", product)
