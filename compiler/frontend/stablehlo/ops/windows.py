"""Reductions over sliding windows, and their gradient."""

import itertools
import math
from typing import NamedTuple

from compiler.dtypes import DType
from compiler.errors import ProgramError
from compiler.frontend.known import known
from compiler.frontend.stablehlo.ops.indexing import scatter_rows
from compiler.frontend.stablehlo.ops.reductions import reduced, reduction_parts, scanned
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.regions import Region, ScalarFunction
from compiler.frontend.stablehlo.tensors import (
    Integers,
    Paddings,
    converted,
    dilated_and_padded,
    flat_iota,
    padded_along,
    sliced,
)
from compiler.frontend.tensors import broadcast_to, reshaped, scalar, select_each
from compiler.frontend.tracing import op
from compiler.ir.hlo.windows import Slide
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value

# Up to this many taps are one elementwise formula, which fuses with what is around it.
_MOST_UNROLLED = 16


class _Windows(NamedTuple):
    slides: list[Slide]
    base_dilations: Integers

    @classmethod
    def over(
        cls,
        x: Value,
        window: Integers,
        strides: Integers = (),
        padding: Paddings = (),
        dilations: Integers = (),
        base_dilations: Integers = (),
    ) -> "_Windows":
        if any(number < 1 for number in (*window, *strides, *dilations, *base_dilations)):
            raise ProgramError("a window's sizes, strides and dilations must be positive")
        ones = [1] * len(x.shape)
        steps = base_dilations or ones
        sizes = [(n - 1) * step + 1 if n else 0 for n, step in zip(x.shape, steps, strict=True)]
        edges = zip(*padding or [(0, 0)] * len(ones), strict=True)
        fields = zip(sizes, window, strides or ones, dilations or ones, *edges, strict=True)
        return cls([Slide(*one) for one in fields], steps)

    @property
    def scan_axis(self) -> int | None:
        """The one axis along which every window reaches an end, as when JAX writes cumsum."""
        axes = [i for i, slide in enumerate(self.slides) if slide[1:] != (1, 1, 1, 0, 0)]
        if len(axes) != 1 or any(step != 1 for step in self.base_dilations):
            return None
        size, window, stride, dilation, before, after = self.slides[axes[0]]
        is_one_sided = (before == 0 and after > 0) or (after == 0 and before > 0)
        is_scan = stride == dilation == 1 and is_one_sided and size > 0
        return axes[0] if is_scan and surely_at_most(size, window) else None


@rule("reduce_window")
def reduce_window(
    *operands: Value,
    window_dimensions: Integers,
    window_strides: Integers = (),
    base_dilations: Integers = (),
    window_dilations: Integers = (),
    padding: Paddings = (),
    regions: list[Region],
    result_dtypes: list[DType],
) -> list[Value]:
    windows = _Windows.over(
        operands[0], window_dimensions, window_strides, padding, window_dilations, base_dilations
    )
    return _reduced_windows(*reduction_parts(operands, regions[0], result_dtypes), windows)


@rule("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(
    *operands: Value, regions: list[Region], result_dtypes: list[DType]
) -> list[Value]:
    window, strides, base, dilations, padding = (known(x, "a window") for x in operands[-5:])
    windows = _Windows.over(operands[0], window, strides, padding, dilations, base)
    return _reduced_windows(*reduction_parts(operands[:-5], regions[0], result_dtypes), windows)


def _reduced_windows(
    inputs: list[Value], initial: list[Value], combine: ScalarFunction, windows: _Windows
) -> list[Value]:
    slides = windows.slides
    shape = [slide.positions for slide in slides]
    if 0 in shape:
        return [broadcast_to(one, shape) for one in initial]
    if (axis := windows.scan_axis) is not None:
        slide = slides[axis]
        excess, reverse = slide.positions - slide.size, slide.before == 0
        totals = zip(scanned(inputs, initial, combine, axis, reverse), initial, strict=True)
        edges = (0, excess) if reverse else (excess, 0)
        return [padded_along(total, fill, axis, *edges) for total, fill in totals]
    _, window, strides, dilations, *_ = zip(*slides, strict=True) if slides else [()] * 4
    paddings = [(slide.before, slide.after) for slide in slides]
    pairs = zip(inputs, initial, strict=True)
    inputs = [dilated_and_padded(x, fill, paddings, windows.base_dilations) for x, fill in pairs]
    if not surely_at_most(math.prod(window), _MOST_UNROLLED):
        attrs = {"window": window, "strides": strides, "dilations": dilations}
        views = [op("ExtractWindows", x, **attrs) for x in inputs]
        return reduced(views, initial, combine, list(range(len(shape), 2 * len(shape))))
    state = initial
    for tap in itertools.product(*map(range, window)):
        starts = [at * slide.dilation for at, slide in zip(tap, slides, strict=True)]
        stops = [
            at + (x.positions - 1) * x.stride + 1 for at, x in zip(starts, slides, strict=True)
        ]
        state = combine(*state, *(sliced(x, starts, stops, strides) for x in inputs))
    return state


@rule("select_and_scatter", rounds=True)
def select_and_scatter(
    x: Value,
    source: Value,
    initial: Value,
    *,
    window_dimensions: Integers = (),
    window_strides: Integers = (),
    padding: Paddings = (),
    regions: list[Region],
    result_dtypes: list[DType],
) -> Value:
    """Each window picks an element, never padding, and the source is scattered to those."""
    keeps, (dtype,) = ScalarFunction.traced(regions[0].run, [x.dtype] * 2), result_dtypes
    places, background = flat_iota(x.shape), broadcast_to(converted(initial, dtype), [x.size])
    if 0 in (*x.shape, *source.shape):
        return reshaped(background, x.shape)

    def pick(a: Value, i: Value, b: Value, j: Value) -> list[Value]:
        stays = op("BitwiseAnd", op("GreaterEqual", i, 0), keeps(a, b)[0])
        return select_each(op("BitwiseOr", stays, op("Less", j, 0)), [a, i], [b, j])

    _, picked = _reduced_windows(
        [x, places],
        [scalar(0, x.dtype), scalar(-1, places.dtype)],
        ScalarFunction.traced(pick, [x.dtype, places.dtype] * 2),
        _Windows.over(x, window_dimensions, window_strides, padding),
    )
    picked, source = (reshaped(one, [source.size]) for one in (picked, converted(source, dtype)))
    combine = ScalarFunction.traced(regions[1].run, [dtype] * 2)
    return reshaped(scatter_rows([background], picked, [source], combine, unique=False)[0], x.shape)
