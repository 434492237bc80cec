"""Products with packed codes on the host.

A set-up arranges the words of codes in panels, as it does the elements of any other weights, so a
register holds a word of each of its columns. The scales and zero points have panels of their own.
"""

import functools
import operator

from compiler.backends.cpu.matmul.groups import in_panels
from compiler.backends.cpu.matmul.packing import strip_lanes
from compiler.backends.cpu.matmul.panels import CopiedPanels, Prefetch
from compiler.backends.cpu.matmul.tile import DepthRange, Strip, Tile, TilePart
from compiler.backends.cpu.processor import Processor
from compiler.codegen.codes import Unpacker
from compiler.codegen.memory import read
from compiler.codegen.pointer import Pointer
from compiler.dtypes import HALF, UINT32
from compiler.ir.hlo.codes import Codes, as_given, custom_dot
from compiler.ir.hlo.movement import Span, is_dense, narrowed, stored, swapped, take_span
from compiler.ir.hlo.tensor import cast, reshape
from compiler.ir.machine import convert
from compiler.ir.value import Value

_ROWS_AHEAD = 32


def product(
    processor: Processor, a: Value, codes: Value, *parameters: Value, bits: int, zero: int
) -> Value | None:
    """The host's definition of QuantisedMatMul."""
    columns, blocks, _ = codes.shape
    if columns == 1:
        return None
    lanes, rows = strip_lanes(columns, a.dtype, processor, True), reshape(codes, (codes.size,))
    count = codes.size // 4
    parts = [convert(take_span(rows, 0, Span(at, count, 4)), UINT32) << 8 * at for at in range(4)]
    words = stored(reshape(functools.reduce(operator.or_, parts), (columns, count // columns)))
    buffers = [
        stored(cast(in_panels(swapped(x), lanes, 1), as_given(x).dtype))
        for x in (words, *parameters)
    ]
    # Each element of a row is broadcast from memory, so it must be a float32 there.
    a = a if is_dense(a) and narrowed(a, HALF) is None else stored(a)
    return custom_dot(a, buffers, Codes(bits, a.shape[1] // blocks, zero), columns)


class CodePanels(TilePart):
    """Reads a strip's words and its blocks' parameters."""

    def __init__(self, tile: Tile) -> None:
        super().__init__(tile)
        self.unpacker = Unpacker(self.body)
        self.format = self.unpacker.format

    def _place(self, strip: Strip, steps_each: int, number: Value) -> Value:
        first = self.tile.panel_number(strip) * (self.body["depth"] / steps_each)
        return (first + number) * self.lanes.total

    def _read(self, panels: Pointer, place: Value) -> Value:
        """Load a panel's row and prefetch a later one, as unpacking keeps few loads in flight."""
        self.out.prefetch(panels, place + _ROWS_AHEAD * self.lanes.total, self.lanes.total, True)
        return read(self.out, panels, place, self.lanes)[0]

    def word(self, strip: Strip, number: Value) -> Value:
        return self._read(self.unpacker.words, self._place(strip, self.format.per_word, number))

    def parameters(self, strip: Strip, word: Value) -> tuple[Value, Value | None]:
        """The scales and any zero points of the block that a word is in."""
        place = self._place(strip, self.format.block, word / self.format.block_words)
        scale, *zeros = (x.widened(self._read(x.pointer, place)) for x in self.unpacker.parameters)
        return scale, zeros[0] if zeros else None


class UnpackedPanels(CopiedPanels):
    """Panels for several rows, into which each block of the depth is unpacked once."""

    def fill(self, steps: DepthRange) -> None:
        codes = CodePanels(self.tile)
        per_word = codes.format.per_word

        def unpack(strip: Strip, k: Value) -> None:
            number = (steps.start + k) / per_word
            word, (scale, zero) = codes.word(strip, number), codes.parameters(strip, number)
            for at in range(per_word):
                weight = codes.unpacker.centred(word, at, zero) * scale
                self.tile.put(self.panels, self._panel_at(strip, k) + at, [weight])

        def one_strip(strip: Strip) -> None:
            self.out.loop(0, steps.length, per_word, functools.partial(unpack, strip))

        self.tile.each_strip(one_strip)

    def prefetcher(self, strip: Strip, row: Value, steps: DepthRange) -> Prefetch:
        """Nothing is left to prefetch, since `fill` does so as it unpacks."""
        return lambda _first, _k: None
