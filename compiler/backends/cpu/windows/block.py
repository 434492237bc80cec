"""One block of channels of a patch of pixels, a row at a time.

A register tile holds the sums of adjacent pixels. Each staged vector is loaded once for all the
taps and pixels of the tile that use it.
"""

import math

from compiler.backends.cpu.vectors.cursor import Cursor
from compiler.backends.cpu.vectors.emitter import CACHE_LINE
from compiler.backends.cpu.vectors.register_tiles import pointer_to
from compiler.backends.cpu.windows.blocking import Blocking
from compiler.backends.cpu.windows.ranges import ZERO, Patch, divided, quotient
from compiler.backends.cpu.windows.stacked import store_each
from compiler.backends.cpu.windows.stage import StagedRows
from compiler.codegen.accumulators import multiply_add
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM
from compiler.codegen.memory import read, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT64
from compiler.ir.loops import accesses_under
from compiler.ir.machine import convert, eq, minimum, select
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const


class ChannelBlock:
    """The channels whose sums share registers, over one patch of pixels."""

    def __init__(self, patch: Patch, stage: StagedRows, number: Value, blocking: Blocking) -> None:
        self.patch, self.stage, self.blocking = patch, stage, blocking
        self.body, self.out, self.lanes = patch.body, patch.body.out, blocking.lanes
        (self.anchor,) = self.body.nest.find("window")
        place, piece = divided(number, blocking.pieces)
        together, skipped = blocking.groups * blocking.group_results, piece * self.lanes.total
        self.channel = place * (blocking.groups * blocking.depth)
        self.result, self.mask = place * together + skipped, None
        if blocking.has_partial_vectors:
            remaining = patch.extent(patch.loops.results) - self.result
            self.mask = self.out.first_lanes(minimum(together - skipped, remaining), self.lanes)
        (packed,) = accesses_under(self.anchor.args[1:2])
        first = number * (blocking.steps * blocking.unrolled * self.lanes.total)
        self.weights = pointer_to(self.out, self.body.pointers[packed.slot], first)

    def emit(self, prefetches_results: bool) -> None:
        out, blocking, (*planes, rows, columns) = self.out, self.blocking, self.patch.ranges
        stride, window = blocking.strides[-2], blocking.window[-2]

        def one_row(row: Value) -> None:
            def tile(column: Value) -> None:
                self._store(row, column, self._sums(top, column), prefetches_results)

            top = row * stride
            first_new = select(eq(row, 0), 0, top + max(0, window - stride))
            out.loop(first_new, top + window, 1, lambda x: self.stage.fill(x, self.channel))
            out.loop(0, columns.length, blocking.pixels, tile)

        # The last patch of a phase may have no plane.
        out.loop(0, math.prod([x.length for x in planes], start=rows.length), 1, one_row)

    def _sums(self, top: Value, column: Value) -> State:
        """The sums of a register tile's pixels, from `column` on. A long sum is cut into runs."""
        out, blocking, lanes = self.out, self.blocking, self.lanes
        sums: State = [const(0, self.anchor.dtype)] * blocking.pixels

        def step(number: Value, *state: Value) -> State:
            return self._step(top, column, number, state)

        if blocking.has_few_terms:
            for number in range(blocking.steps):
                sums = step(ZERO + number, *sums)
            return sums
        if blocking.steps <= blocking.run_steps:
            return out.loop(ZERO, blocking.steps, 1, step, sums, lanes)
        totals = out.stack(self.anchor.dtype, blocking.pixels * lanes.total)
        places = [const(pixel * lanes.total, INT64) for pixel in range(blocking.pixels)]

        def run(first: Value) -> None:
            end = minimum(first + blocking.run_steps, blocking.steps)
            for at, own in zip(places, out.loop(first, end, 1, step, sums, lanes), strict=True):
                write(out, totals, at, [read(out, totals, at, lanes)[0] + own], lanes)

        for at in places:
            write(out, totals, at, sums[:1], lanes)
        out.loop(ZERO, blocking.steps, blocking.run_steps, run)
        return [read(out, totals, at, lanes)[0] for at in places]

    def _at(self, index: int) -> Value:
        """A constant index that stays in this scope, and so after its pointer."""
        return self.out.register(INT64, [str(index)])

    def _step(self, top: Value, column: Value, number: Value, state: State) -> State:
        out, blocking, lanes = self.out, self.blocking, self.lanes
        unrolled, stride = blocking.unrolled, blocking.strides[-1]
        rest, channel = divided(number, blocking.depth)
        row, tap = divided(rest, blocking.window[-1] // unrolled)
        is_flat = math.prod(blocking.window[:-2]) == 1
        plane, row = (ZERO, row) if is_flat else divided(row, blocking.window[-2])
        first = self.stage.row_start(plane, top + row)
        first += (column * stride + tap) * blocking.pixel_pitch
        first += channel * blocking.channel_pitch if blocking.groups == 1 else 0
        staged = pointer_to(out, self.stage.elements, first)
        start = (self._at(0) + number) * (unrolled * lanes.total)
        weights = [read(out, self.weights, start + x * lanes.total, lanes) for x in range(unrolled)]
        if blocking.depth > 1:
            self._prefetch_weights(top, start)
        sums = list(state)
        for offset in range((blocking.pixels - 1) * stride + unrolled):
            users = [x for x in range(blocking.pixels) if 0 <= offset - x * stride < unrolled]
            element = [self._element(staged, offset, channel)] if users else []
            for pixel in users:
                weight = weights[offset - pixel * stride]
                (sums[pixel],) = multiply_add([sums[pixel]], element, weight)
            out.emit(sums)  # Pixel by pixel, so that one of the image's is live at a time.
        return sums

    def _prefetch_weights(self, top: Value, start: Value) -> None:
        """Prefetch the next block's weights. A group has many, so each row takes other lines."""
        blocking, line = self.blocking, CACHE_LINE // self.anchor.dtype.itemsize
        step = blocking.unrolled * self.lanes.total
        _, line_number = divided(quotient(top, blocking.strides[-2]), ceil_div(step, line))
        self.out.prefetch(self.weights, line_number * line + blocking.steps * step + start, 1)

    def _element(self, staged: Pointer, pixel: int, channel: Value) -> Value:
        """In each lane, one of the channels of that lane's group."""
        out, blocking, lanes = self.out, self.blocking, self.lanes
        place = self._at(pixel * blocking.pixel_pitch)
        (loaded,) = read(out, staged, place, UNIFORM if blocking.groups == 1 else lanes)
        if blocking.groups == 1 or blocking.depth == blocking.group_results == 1:
            return loaded
        words = loaded.dtype.unsigned
        firsts = out.lane_numbers(lanes, words) / blocking.group_results * blocking.depth
        return out.permute(loaded, firsts + convert(channel, words), lanes)

    def _store(self, row: Value, column: Value, sums: State, prefetches: bool) -> None:
        *planes, rows, columns = self.patch.ranges
        outer = [*(x.first for x in planes), rows.first + row * rows.spacing]

        def cursor(pixel: Value) -> Cursor:
            at = [*outer, columns.first + (column + pixel) * columns.spacing, self.result]
            return self.patch.in_result(at, self.lanes)._replace(mask=self.mask)

        if prefetches and (loop := self.patch.loops.positions[-2]) is not None:
            accesses = self.body.nest.accesses_after([self.anchor])
            for pixel in range(len(sums)):
                cursor(ZERO + pixel).prefetch(accesses, loop, 2 * rows.spacing)
        count = None if self.blocking.has_plain_rows else columns.length - column
        store_each(self.body, self.anchor, sums, self.lanes, cursor, count)
