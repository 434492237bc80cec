"""A dense convolution that lies mostly over padding, as a sum of one product for each tap.

Each product takes only the pixels at which its tap is inside the image. On 7 by 7 pixels that
saves a sixth of a 3 by 3 window's work, and a widely dilated window can save most of it.
"""

import functools
import itertools
import math
import operator

from compiler.ir.hlo.movement import Span, place, take_spans
from compiler.ir.hlo.tensor import reduce, reshape
from compiler.ir.hlo.windows import Slide, Slides
from compiler.ir.sizes import Symbolic, ceil_div, largest, smallest
from compiler.ir.value import Value, broadcast
from compiler.ops.contraction import matmul
from compiler.request import Shape

_MOST_TAPS = 9
# Adding a tap's product to the others costs as much as this many of its steps.
_STEPS_PER_SUM = 32
# An image of any size is taken so if its windows are as wide and as deep as a pyramid pool's.
_WIDE_DILATION, _DEEP = 6, 256


def is_mostly_padding(slides: Slides, depth: int, may_replan: bool) -> bool:
    """Whether enough taps lie on padding for a product for each tap to pay.

    Which taps are inside depends on the image's size, so a named size may need many plans.
    """
    if math.prod(x.window for x in slides.values()) > _MOST_TAPS:
        return False
    if any(isinstance(x.size, Symbolic) and x.size.named for x in slides.values()):
        is_wide = all(min(x.dilation, x.before) >= _WIDE_DILATION for x in slides.values())
        return may_replan and is_wide and len(slides) > 1 and depth >= _DEEP
    inside = math.prod(sum(_inside(x, k).length for k in range(x.window)) for x in slides.values())
    every = math.prod(x.window * x.positions for x in slides.values())
    return (every - inside) * depth >= (_STEPS_PER_SUM + depth // 20) * every


def by_taps(x: Value, filter: Value, slides: Slides, shape: Shape) -> Value:
    """The convolution of an image with its channels last, as a sum over its taps."""
    batch, (depth, results) = x.shape[0], filter.shape[-2:]

    def product(tap: tuple[int, ...]) -> Value:
        own = [Span(k, 1) for k in tap]
        weights = reshape(
            take_spans(filter, [*own, Span(0, depth), Span(0, results)]), (depth, results)
        )
        # Padding gives zeros, but NaN where a weight is not finite.
        outside = broadcast(reduce(weights * 0, "add", (0,)), shape)
        spans = list(map(_inside, slides.values(), tap))
        if any(span.length == 0 for span in spans):
            return outside
        pixels = [
            Span(span.start * y.stride + k * y.dilation - y.before, span.length, y.stride)
            for span, y, k in zip(spans, slides.values(), tap, strict=True)
        ]
        found = matmul(take_spans(x, [Span(0, batch), *pixels, Span(0, depth)]), weights)
        return place(found, [0, *(span.start for span in spans), 0], [1] * len(shape), outside)

    taps = itertools.product(*(range(y.window) for y in slides.values()))
    return functools.reduce(operator.add, map(product, taps))


def _inside(slide: Slide, tap: int) -> Span:
    """The positions at which a tap lies on the image."""
    offset = tap * slide.dilation - slide.before
    first = largest(0, ceil_div(-offset, slide.stride))
    end = smallest(slide.positions, ceil_div(slide.size - offset, slide.stride))
    return Span(first, largest(0, end - first))
