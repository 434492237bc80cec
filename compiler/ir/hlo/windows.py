"""Sliding windows, as views. Pools and convolutions are defined by these."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from compiler.dtypes import DType
from compiler.ir.hlo import tensor
from compiler.ir.hlo.movement import Coordinate, iota, pad, view
from compiler.ir.machine import COMBINE
from compiler.ir.sizes import ceil_div, largest, surely_at_most
from compiler.ir.value import Value, broadcast, const
from compiler.request import Shape

# Up to this many taps are one elementwise formula, which needs no loop and fuses with anything.
MOST_UNROLLED = 16


class Slide(NamedTuple):
    """How a window slides along one axis."""

    size: int
    window: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def positions(self) -> int:
        room = self.size + self.before + self.after - self.reach
        return room // self.stride + 1 if room >= 0 else 0

    @property
    def same_padding(self) -> int:
        """The padding, on both sides together, that leaves a position for each stride."""
        last_start = (ceil_div(self.size, self.stride) - 1) * self.stride
        return largest(0, last_start + self.reach - self.size) if self.size else 0


def halved(padding: int) -> tuple[int, int]:
    """The padding before and after, of which the second takes the odd one."""
    return padding // 2, padding - padding // 2


# How a window slides along each of its axes, in the order of those axes.
Slides = Mapping[int, Slide]


class Windows(NamedTuple):
    """The attribute of `window`, a convolution in groups that a backend has a schedule for.

    Its operands are an image with its channels last, and weights in the backend's own order.
    """

    slides: tuple[Slide, ...]
    # What the backend's kernel is compiled for. It holds no size of the image.
    rule: Hashable


def window_axes(window: Value) -> Shape:
    """A `window`'s loops: the batch, the result's pixels, the image's axes, and the results."""
    image, positions = window.args[0], [slide.positions for slide in window.attr.slides]
    return (image.shape[0], *positions, *image.shape[1:], window.shape[-1])


def slid_shape(shape: Shape, slides: Slides) -> Shape:
    return tuple(slides[i].positions if i in slides else size for i, size in enumerate(shape))


def with_padding(x: Value, slides: Slides, fill: Value) -> Value:
    paddings = [(0, 0)] * len(x.shape)
    for axis, slide in slides.items():
        paddings[axis] = slide.before, slide.after
    return pad(x, paddings, fill)


class Tap(NamedTuple):
    """One position within every window. With no `offsets` it is all of them, along further axes."""

    results: Shape
    window: Shape
    offsets: Sequence[int] | None = None

    @property
    def shape(self) -> Shape:
        return self.results + self.window if self.offsets is None else self.results

    def offset(self, number: int, dtype: DType) -> Value:
        if self.offsets is None:
            return iota(self.shape, len(self.results) + number, dtype)
        return const(self.offsets[number], dtype)

    def per_result(self, x: Value) -> Value:
        """A tensor with an element for each result, shaped to broadcast over the window."""
        return tensor.reshape(x, x.shape + (1,) * (len(self.shape) - len(self.results)))

    def per_tap(self, x: Value) -> Value:
        """This tap's part of a tensor whose last axes are the window's, such as a filter."""
        if self.offsets is None:
            return x
        rank = len(x.shape) - len(self.window)
        fixed = [Coordinate((), offset) for offset in self.offsets]
        return view(x, x.shape[:rank], [*map(Coordinate.along, range(rank)), *fixed])

    def read(self, padded: Value, slides: Slides) -> Value:
        """The elements of a padded image that lie under this tap."""
        coordinates = [Coordinate.along(axis) for axis in range(len(self.results))]
        for number, (axis, slide) in enumerate(slides.items()):
            if self.offsets is None:
                steps = (axis, slide.stride), (len(self.results) + number, slide.dilation)
                coordinates[axis] = Coordinate(steps)
            else:
                start = self.offsets[number] * slide.dilation
                coordinates[axis] = Coordinate.along(axis, start, slide.stride)
        return view(padded, self.shape, coordinates)


def reduce_taps(
    results: Shape, window: Shape, combiner: tensor.Combiner, term: Callable[[Tap], Value]
) -> Value:
    """For each result, `term` combined over its window in row-major order."""
    if math.prod(window) and surely_at_most(math.prod(window), MOST_UNROLLED):
        taps = [Tap(results, window, at) for at in itertools.product(*map(range, window))]
        return broadcast(functools.reduce(COMBINE[combiner], map(term, taps)), results)
    tap = Tap(results, window)
    axes = tuple(range(len(results), len(tap.shape)))
    return tensor.reduce(broadcast(term(tap), tap.shape), combiner, axes)
