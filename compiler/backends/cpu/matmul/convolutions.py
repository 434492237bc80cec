"""The host's quicker and less exact definitions of a dense convolution with its channels last."""

import math
from collections.abc import Container
from typing import Any

from compiler.backends.cpu.matmul.rounding import PAIR
from compiler.backends.cpu.processor import Processor
from compiler.ir.hlo.movement import pad
from compiler.ir.hlo.windows import Slides
from compiler.ir.sizes import surely_at_most, surely_equal
from compiler.ir.value import Value, const
from compiler.math import winograd
from compiler.ops.convolution import convolve
from compiler.ops.sliding import slides_for
from compiler.request import Precision

# For each element that it transforms, Winograd's method must have this many multiplications to
# halve, or twice as many in bfloat16.
_LEAST_WORK = 96
# A transformed filter is twice as large. Reading it pays for an image of this many pixels, and
# making it in every call pays for a batch of the second number.
_LEAST_PIXELS, _LEAST_PIXELS_UNPACKED = 64, 1024
# A product of this depth gains more from bfloat16 than a copy of its image costs.
_SHALLOWEST_PADDED = 128


def inexact(
    processor: Processor,
    precision: Precision,
    packable: Container[Value],
    x: Value,
    filter: Value,
    **attrs: Any,
) -> Value | None:
    """Conv2D of float32 at a precision below the highest, or None for its usual definition."""
    channels = filter.shape[-2]
    if attrs["data_format"] != "NHWC" or not surely_equal(x.shape[-1], channels):
        return None
    if surely_at_most(filter.shape[-1] * x.dtype.itemsize, processor.vector_bytes):
        return None  # With one register of results, the kernel for windows is quicker still.
    slides = slides_for(x.shape, filter.shape[:-2], **attrs)
    in_pairs = precision == "medium" and processor.has_bfloat16_products
    if _suits_winograd(x, filter, slides, filter in packable, _LEAST_WORK * (1 + in_pairs)):
        return winograd.convolve(x, filter, slides)
    is_deep = channels > 1 and math.prod(filter.shape[:-1]) >= _SHALLOWEST_PADDED
    if in_pairs and filter in packable and is_deep and channels % PAIR:
        return _with_even_channels(x, filter, slides)
    if in_pairs and channels % PAIR == 0 and all(y.dilation == 1 for y in slides.values()):
        return convolve(x, filter, slides, "NHWC")  # The kernel for windows has no bfloat16.
    return None


def _suits_winograd(x: Value, filter: Value, slides: Slides, is_packed: bool, work: int) -> bool:
    rows, (channels, results) = slides[1], filter.shape[-2:]
    if not surely_equal(rows.window, winograd.WINDOW) or any(
        slide.stride != 1 or (axis == 1 and slide.dilation != 1) for axis, slide in slides.items()
    ):
        return False
    pixels = math.prod(slide.positions for slide in slides.values())
    return not (
        surely_at_most(rows.positions, winograd.TILE - 1)
        or surely_at_most(pixels, _LEAST_PIXELS - 1)
        or (not is_packed and surely_at_most(x.shape[0] * pixels, _LEAST_PIXELS_UNPACKED - 1))
        or surely_at_most(filter.size, work * (channels + results))
    )


def _with_even_channels(x: Value, filter: Value, slides: Slides) -> Value:
    """The convolution with an extra channel of zeros, so that no pair lies across two pixels."""
    zero, around = const(0, x.dtype), [(slide.before, slide.after) for slide in slides.values()]
    x = pad(x, [(0, 0), *around, (0, 1)], zero)
    filter = pad(filter, [*[(0, 0)] * len(slides), (0, 1), (0, 0)], zero)
    inside = {at: y._replace(size=x.shape[at], before=0, after=0) for at, y in slides.items()}
    return convolve(x, filter, inside, "NHWC")
