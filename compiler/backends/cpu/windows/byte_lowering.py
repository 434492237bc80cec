"""A depthwise convolution of bytes, by the instruction that adds four products of bytes.

Each lane is a channel. As the window slides along a row, a lane's word keeps the channel's last
four pixels, the newest in its lowest byte, so one instruction takes four taps of that row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends.cpu.matmul.byte_packing import WORD
from compiler.backends.cpu.processor import Processor
from compiler.codegen.function import Lanes
from compiler.dtypes import INT32
from compiler.ir.hlo.movement import Span, concatenate, pad, permute, stored, take_span
from compiler.ir.hlo.tensor import cast, reduce, reshape
from compiler.ir.hlo.windows import Slide, Windows
from compiler.ir.sizes import ceil_div, round_up, surely_at_most, surely_multiple
from compiler.ir.value import Value, broadcast, const, node
from compiler.passes.products.lowering import ByteConvolution
from compiler.request import Shape

# A task reads at most this many bytes of each row, and a row of padding is as long.
ROW_BYTES = 64 * 1024
# Every tap is written out, so a window may have only this many.
_MOST_TAPS = 256
_MOST_STRIDE = 4


class Sliding(NamedTuple):
    """What a kernel is compiled for."""

    window: tuple[int, int]
    strides: tuple[int, int]
    lanes: Lanes
    # The rows of results that slide together, and so share the image's rows.
    height: int
    has_whole_rows: bool
    has_whole_vectors: bool

    @classmethod
    def of(cls, slides: Sequence[Slide], channels: int, processor: Processor) -> "Sliding | None":
        rows, columns = slides
        lanes = Lanes(processor.vector_bytes // WORD)
        has_whole_vectors = surely_multiple(channels, lanes.width)
        if not (has_whole_vectors or processor.has_avx512):
            return None
        window, strides = (rows.window, columns.window), (rows.stride, columns.stride)
        # The images of classifiers are multiples of 7 pixels high.
        heights = [7] * surely_multiple(rows.positions, 7) + [4, 2, 1]
        for height in heights:
            whole = surely_multiple(rows.positions, height)
            sliding = cls(window, strides, lanes, height, whole, has_whole_vectors)
            is_filled = height == 1 or not surely_at_most(rows.positions, height // 2)
            if is_filled and sliding.rows * sliding.kept <= processor.vector_registers * 5 // 8:
                return sliding
        return None

    @property
    def rows(self) -> int:
        """How many rows of the image are under the windows."""
        return (self.height - 1) * self.strides[0] + self.window[0]

    @property
    def words(self) -> int:
        """How many words hold one row of a window."""
        return ceil_div(self.window[1], WORD)

    @property
    def kept(self) -> int:
        """How many of those words are carried from one pixel to the next.

        A last word of one tap is not, as that tap was the oldest of the word before it.
        """
        return self.words - (self.words > 1 and self.window[1] % WORD == 1)

    @property
    def vectors(self) -> int:
        """The vectors in a block of weights: each row's words, the sums' start, and the padding."""
        return self.window[0] * self.words + 2


def depthwise(
    operands: ByteConvolution, slides: Sequence[Slide], shape: Shape, processor: Processor
) -> Value | None:
    """A `window` of int32 sums, for a filter with one result for each channel."""
    (image, zero, weights), channels = operands, shape[-1]
    if not processor.has_vnni or len(slides) != 2:
        return None
    rows, columns = slides
    if any(slide.dilation != 1 or slide.stride > _MOST_STRIDE for slide in slides):
        return None
    is_narrow = surely_at_most(channels * (columns.window + columns.stride), ROW_BYTES)
    if not is_narrow or rows.window * columns.window > _MOST_TAPS:
        return None
    if (sliding := Sliding.of(slides, channels, processor)) is None:
        return None
    image = reshape(stored(image), (shape[0], rows.size, columns.size, channels))
    arguments = image, stored(_packed(weights, zero, sliding))
    return node("window", INT32, arguments, Windows(tuple(slides), sliding), shape)


def _packed(weights: Value, zero: Value, sliding: Sliding) -> Value:
    """A block of `sliding.vectors` vectors of words for each vector of channels."""
    (height, width), lanes, channels = sliding.window, sliding.lanes.width, weights.shape[-1]
    taps, nothing = cast(reshape(weights, (height, width, channels)), INT32), const(0, INT32)

    def word(number: int) -> Value:
        ages = range(WORD * number, min(WORD * (number + 1), width))
        places = [WORD - 1] if number == sliding.kept else range(len(ages))
        parts = [
            (take_span(taps, 1, Span(width - 1 - age, 1)) & 255) << 8 * place
            for age, place in zip(ages, places, strict=True)
        ]
        return reshape(sum(parts[1:], parts[0]), (height, channels))

    # Padding is the zero point, so that is taken off every tap alike, before the sums begin.
    start = reshape(-zero * reduce(taps, "add", (0, 1)), (1, channels))
    padding = broadcast(zero * 0x01010101, (1, channels))
    vectors = concatenate([*map(word, range(sliding.words)), start, padding], 0)
    vectors = pad(vectors, [(0, 0), (0, round_up(channels, lanes) - channels)], nothing)
    return permute(reshape(vectors, (sliding.vectors, ceil_div(channels, lanes), lanes)), [1, 0, 2])
