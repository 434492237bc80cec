"""How a convolution's results are cut into blocks of registers, and how its input is staged."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.codegen.accumulators import LONGEST_RUN
from compiler.codegen.function import Lanes
from compiler.dtypes import DType
from compiler.ir.hlo.windows import Slide
from compiler.ir.sizes import ceil_div, round_up, surely_multiple

# The staged rows should stay in the first cache, and must fit on the stack.
_STAGE_BYTES, _MOST_STAGE_BYTES = 24 * 1024, 256 * 1024
_MOST_COLUMNS = 256
# The sums of runs are added plainly. With a run's own, the error bound allows 128 roundings.
_MOST_RUNS = 32
# Up to this many terms of a sum are written out with no loop.
_FEW_TERMS = 9


class Groups(NamedTuple):
    """A convolution's groups, and the channels that each has in the image and in the result."""

    number: int
    depth: int
    results: int


class Blocking(NamedTuple):
    """What a kernel is compiled for. It has at least two spatial axes: rows and columns last."""

    window: tuple[int, ...]
    # The strides count staged pixels, which lie a dilation apart in the image.
    strides: tuple[int, ...]
    # A group's channels in the image, and in the result.
    depth: int
    group_results: int
    # The groups that share one register. A group with more results takes several blocks.
    groups: int
    lanes: Lanes
    # The adjacent pixels whose sums are in registers together, and the most in a task's row.
    pixels: int
    columns: int
    # The taps along a row whose weights are in registers together: all of them, or one.
    unrolled: int
    # Whether each channel has rows of its own on the stage, as it has in an NCHW image.
    is_planar: bool
    has_partial_vectors: bool
    # Whether there is no dilation along a row, and every register tile is full.
    has_plain_rows: bool

    @classmethod
    def of(
        cls,
        slides: Sequence[Slide],
        groups: Groups,
        dtype: DType,
        processor: Processor,
        is_planar: bool,
    ) -> "Blocking | None":
        """A convolution's blocking, or None if most lanes would idle or its window is too large."""
        width, window = processor.vector_bytes // dtype.itemsize, tuple(x.window for x in slides)
        (number, depth, results), row = groups, slides[-1]
        sharing = 1 if number == 1 else max(1, min(width // results, width // depth))
        lanes = Lanes(width, 2 - ceil_div(results, width) % 2)
        registers = (processor.vector_registers - 1) // lanes.copies
        unrolled = row.window if row.window <= registers // 2 else 1
        pixels = _pixels(row.positions, registers - unrolled, math.prod(window) * depth)
        is_whole = sharing * results % lanes.total == 0 and surely_multiple(number, sharing)
        blocking = cls(
            window,
            tuple(x.stride // math.gcd(x.stride, x.dilation) for x in slides),
            depth,
            results,
            sharing,
            lanes,
            pixels,
            pixels,
            unrolled,
            is_planar,
            not (is_whole and (is_planar or sharing * depth % width == 0)),
            row.dilation == 1 and surely_multiple(row.positions, pixels),
        )
        if blocking.stage_elements * dtype.itemsize > _MOST_STAGE_BYTES:
            return None
        if 4 * sharing * results < width or blocking.steps > _MOST_RUNS * blocking.run_steps:
            return None
        while blocking.columns + pixels <= _MOST_COLUMNS:
            wider = blocking._replace(columns=blocking.columns + pixels)
            if wider.stage_elements * dtype.itemsize > _STAGE_BYTES:
                break
            blocking = wider
        return blocking

    @property
    def pieces(self) -> int:
        """The blocks that read the same channels."""
        return ceil_div(self.groups * self.group_results, self.lanes.total)

    @property
    def steps(self) -> int:
        """The trips of the innermost loop. Each takes the `unrolled` taps of one channel."""
        return math.prod(self.window) // self.unrolled * self.depth

    @property
    def run_steps(self) -> int:
        return LONGEST_RUN // self.unrolled

    @property
    def has_few_terms(self) -> bool:
        return self.steps * self.unrolled <= _FEW_TERMS

    @property
    def ring_rows(self) -> int:
        """The rows that are kept of each plane: a power of two, so that a mask finds one."""
        return 1 << (self.window[-2] - 1).bit_length()

    def span(self, results: int) -> int:
        """The staged pixels under this many results along a row."""
        return (results - 1) * self.strides[-1] + self.window[-1]

    @property
    def pixel_pitch(self) -> int:
        return 1 if self.is_planar else round_up(self.groups * self.depth, self.lanes.width)

    @property
    def channel_pitch(self) -> int:
        return round_up(self.span(self.columns), self.lanes.width) if self.is_planar else 1

    @property
    def row_pitch(self) -> int:
        if self.is_planar:
            return self.depth * self.channel_pitch
        return self.span(self.columns) * self.pixel_pitch

    @property
    def stage_elements(self) -> int:
        return math.prod(self.window[:-2]) * self.ring_rows * self.row_pitch


def _pixels(positions: int, most: int, terms: int) -> int:
    """The pixels in a register tile, chosen to suit the usual widths: multiples of 7, 10 or 8."""
    fitting = (n for spare in (0, 1) for n in (7, 10, 8) if surely_multiple(positions + spare, n))
    pixels = next((n for n in fitting if n <= most), min(8, most))
    # A long sum cannot overlap with the next one, so it needs more chains of its own.
    is_doubled = terms > _FEW_TERMS and 2 * pixels <= min(most, 16)
    doubles = is_doubled and any(surely_multiple(positions + x, 2 * pixels) for x in (0, 1))
    return pixels * (1 + doubles)
