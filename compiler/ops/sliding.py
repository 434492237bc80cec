"""The attributes that pools and convolutions share, read as a window's slide along each axis."""

from compiler.errors import ProgramError
from compiler.ir.hlo.windows import Slide, Slides, halved
from compiler.ops.attributes import Pairs
from compiler.request import Shape


def spatial_axes(shape: Shape, data_format: str) -> range:
    if not 3 <= len(shape) <= 5:
        raise ProgramError(
            f"windows need rank 3, 4 or 5: a batch, channels and 1 to 3 spatial axes, as "
            f"{data_format}, not shape {list(shape)}"
        )
    return range(1, len(shape) - 1) if data_format == "NHWC" else range(2, len(shape))


def per_spatial_axis(name: str, given: Shape, shape: Shape, data_format: str) -> Shape:
    axes = spatial_axes(shape, data_format)
    if len(given) in (1, len(axes)):
        return given * (len(axes) // len(given))
    if len(given) != len(shape):
        raise ProgramError(
            f"{name} {list(given)} must have 1 entry, {len(axes)} for the spatial axes, "
            f"or {len(shape)} for all"
        )
    if any(size != 1 for axis, size in enumerate(given) if axis not in axes):
        raise ProgramError(
            f"{name} {list(given)} must be 1 along the batch and the channels of {data_format}"
        )
    return given[axes.start : axes.stop]


def slides_for(
    shape: Shape,
    window: Shape,
    strides: Shape,
    dilations: Shape,
    padding: str | int,
    explicit_paddings: Pairs,
    data_format: str,
) -> Slides:
    """`window` has an entry for each spatial axis."""
    axes = spatial_axes(shape, data_format)
    strides = per_spatial_axis("strides", strides, shape, data_format)
    dilations = per_spatial_axis("dilations", dilations, shape, data_format)
    sizes = zip(shape[axes.start : axes.stop], window, strides, dilations, strict=True)
    slides = [Slide(*entries) for entries in sizes]
    if (padding == "EXPLICIT") != bool(explicit_paddings):
        raise ProgramError("explicit_paddings and the padding EXPLICIT go together")
    if padding == "EXPLICIT":
        pairs = _explicit(explicit_paddings, axes, len(shape))
    elif padding == "SAME":
        pairs = tuple(halved(slide.same_padding) for slide in slides)
    else:
        pairs = ((padding, padding) if isinstance(padding, int) else (0, 0),) * len(axes)
    return {
        axis: slide._replace(before=before, after=after)
        for axis, slide, (before, after) in zip(axes, slides, pairs, strict=True)
    }


def _explicit(pairs: Pairs, axes: range, rank: int) -> Pairs:
    if len(pairs) == rank and all(pairs[i] == (0, 0) for i in range(rank) if i not in axes):
        pairs = pairs[axes.start : axes.stop]
    if len(pairs) != len(axes) or any(amount < 0 for pair in pairs for amount in pair):
        raise ProgramError(
            f"explicit_paddings must be [before, after] for each of the {len(axes)} spatial "
            "axes, or for every axis with 0 on the others, and none may be negative"
        )
    return pairs
