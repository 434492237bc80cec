"""The kernel of a depthwise convolution of bytes, which `byte_lowering.py` describes.

A task is a few rows of results, over a range of columns and of channels. For each vector of
channels, the rows slide along together with all their pixels and sums in registers.
"""

import itertools
from typing import NamedTuple

from compiler.backends.cpu.matmul.byte_packing import WORD
from compiler.backends.cpu.tasks import block_range, each_task, even_share, launch_config
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import CACHE_LINE
from compiler.backends.cpu.vectors.register_tiles import multiply_add_groups, pointer_to
from compiler.backends.cpu.windows.byte_lowering import ROW_BYTES, Sliding
from compiler.backends.cpu.windows.ranges import WindowLoops
from compiler.codegen.emitter import State
from compiler.codegen.function import llvm_type
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import address, read, shuffle, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT32, INT64, UINT8, UINT32, UINT64
from compiler.ir.loops import Fusion, accesses_under
from compiler.ir.machine import bitcast, convert, minimum, select
from compiler.ir.sizes import ceil_div, largest, round_up, smallest
from compiler.ir.value import Value, const

# Each vector of channels goes over the same pixels, so those should stay in the first cache.
_PATCH_BYTES = 28 * 1024
_LEAST_COLUMNS = 14
_TASKS_WANTED = 8

_ZERO, _ONE = const(0, INT64), const(1, INT64)


def schedule(fusion: Fusion, sliding: Sliding, loops: WindowLoops) -> LaunchConfig:
    (anchor,) = fusion.nest.find("window")
    batch, rows, columns, channels = (
        1 if loop is None else fusion.extents[loop]
        for loop in (loops.batch, *loops.positions, loops.results)
    )
    stride, window = sliding.strides[1], sliding.window[1]
    fitting = largest(_LEAST_COLUMNS, _PATCH_BYTES // (sliding.rows * stride * channels))
    most = smallest(fitting, (ROW_BYTES // channels - window) // stride + 1)
    task_columns = even_share(columns, most)
    row_blocks, column_blocks = ceil_div(rows, sliding.height), ceil_div(columns, task_columns)
    patches = batch * row_blocks * column_blocks
    # Threads must not write to the same cache line.
    task_channels = round_up(ceil_div(channels, ceil_div(_TASKS_WANTED, patches)), CACHE_LINE)
    channel_blocks = ceil_div(channels, task_channels)
    return launch_config(
        ByteRows(sliding, loops),
        fusion,
        patches * channel_blocks,
        sliding.height * task_columns * smallest(channels, task_channels),
        sliding.window[0] * (sliding.words + stride),
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        channel_blocks=channel_blocks,
        task_columns=task_columns,
        task_channels=task_channels,
        above=fusion.size_named(anchor.args[4].attr),
        left=fusion.size_named(anchor.args[7].attr),
    )


class ByteRows(NamedTuple):
    sliding: Sliding
    loops: WindowLoops

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _Task(body, task, *self).emit())


class _Task:
    def __init__(self, body: CpuBody, task: Value, sliding: Sliding, loops: WindowLoops) -> None:
        self.body, self.out, self.sliding, self.loops = body, body.out, sliding, loops
        out, self.lanes = body.out, sliding.lanes
        (self.anchor,) = body.nest.find("window")
        self.image, self.weights = (
            body.pointers[accesses_under([x])[0].slot] for x in self.anchor.args[:2]
        )
        self.rows, columns, self.image_rows, self.image_columns, self.channels = (
            _ONE if loop is None else body.extent(loop)
            for loop in (*loops.positions, *loops.pixels, loops.results)
        )
        task, channel_block = out.divide(task, "channel_blocks")
        task, column_block = out.divide(task, "column_blocks")
        self.batch, row_block = out.divide(task, "row_blocks")
        self.first_row = row_block * sliding.height
        self.columns = block_range(column_block, body["task_columns"], columns)
        self.own_channels = block_range(channel_block, body["task_channels"], self.channels)
        # The image's first column under the task's windows. Pixels are counted from there.
        self.origin = self.columns[0] * sliding.strides[1] - body["left"]
        self.padding = out.stack(UINT8, ROW_BYTES + self.lanes.width)

    def emit(self) -> None:
        out, columns = self.out, self.sliding.window[1]
        (fill,) = read(out, self.weights, _ZERO + (self.sliding.vectors - 1) * self.lanes.width)
        self.fill = convert(fill, UINT8)
        span = (self.columns[1] - self.columns[0] - 1) * self.sliding.strides[1] + columns

        def pad(pixel: Value) -> None:
            write(out, self.padding, pixel * self.channels, [self.fill], self.lanes)

        top = self.first_row * self.sliding.strides[0] - self.body["above"]
        has_padding = (top < 0) | (top + self.sliding.rows > self.image_rows)
        out.loop(0, select(has_padding, span, 0), 1, pad)
        out.loop(*self.own_channels, self.lanes.width, lambda at: self._slide(top, at))

    def _row(self, row: Value, channel: Value) -> Pointer:
        """A row of the image from the task's first pixel, or else the row of padding."""
        out, pixel = self.out, (self.batch * self.image_rows + row) * self.image_columns
        inside = address(out, self.image, (pixel + self.origin) * self.channels + channel)
        test = out.typed(bitcast(row, UINT64) < bitcast(self.image_rows, UINT64))
        name = out.assign(f"select {test}, ptr {inside}, ptr {self.padding.name}")
        return pointer_to(out, Pointer(name, UINT8), out.register(INT64, ["0"]))

    def _slide(self, top: Value, channel: Value) -> None:
        out, sliding, lanes = self.out, self.sliding, self.lanes
        stride, window = sliding.strides[1], sliding.window[1]
        mask = (
            None if sliding.has_whole_vectors else out.first_lanes(self.channels - channel, lanes)
        )
        rows = [self._row(top + row, channel) for row in range(sliding.rows)]
        first = channel * sliding.vectors
        *weights, start, _ = (
            read(out, self.weights, first + at * lanes.width, lanes)[0]
            for at in range(sliding.vectors)
        )

        def pixels(column: Value) -> State:
            """The pixel in this column of each row, or the padding."""

            def loaded() -> State:
                return [read(out, row, column * self.channels, lanes, mask)[0] for row in rows]

            is_inside = bitcast(self.origin + column, UINT64) < bitcast(self.image_columns, UINT64)
            return out.when(~is_inside, lambda: [self.fill] * len(rows), loaded, lanes, False)

        def enter(column: Value, *words: Value) -> State:
            return self._shifted(words, pixels(column))

        def step(column: Value, *words: Value) -> State:
            newest = (column - self.columns[0]) * stride + (window - 1)
            for age in reversed(range(stride)):
                before, words = words, tuple(enter(newest - age, *words))
            sums = [start] * sliding.height
            for row in range(sliding.rows):
                own = slice(row * sliding.kept, (row + 1) * sliding.kept)
                row_words = [*words[own], before[own][-1]][: sliding.words]
                for result in range(sliding.height):
                    tap = row - result * sliding.strides[0]
                    for number, word in enumerate(
                        row_words if 0 <= tap < sliding.window[0] else ()
                    ):
                        weight = weights[number * sliding.window[0] + tap]
                        (sums[result],) = multiply_add_groups(
                            out, WORD, [sums[result]], [word], [weight]
                        )
                    if tap == sliding.window[0] - 1:
                        self._store(result, column, channel, sums[result], mask)
            return words

        empty = [const(0, INT32)] * (sliding.rows * sliding.kept)
        words = out.loop(_ZERO, window - stride, 1, enter, empty, lanes, compact=True)
        out.loop(*self.columns, 1, step, words, lanes)

    def _shifted(self, words: State, pixels: State) -> list[Value]:
        """Each row's words, with a new pixel in the lowest byte of the first."""
        kept, shifted = self.sliding.kept, []
        for row, pixel in enumerate(pixels):
            own = words[row * kept :][:kept]
            shifted.append(self._with_newest(own[0], pixel))
            for newer, older in itertools.pairwise(own):
                shifted.append(older << 8 | bitcast(bitcast(newer, UINT32) >> 24, INT32))
        return shifted

    def _with_newest(self, word: Value, pixel: Value) -> Value:
        out, width = self.out, self.lanes.width
        if not out.processor.has_byte_permutes:
            return word << 8 | convert(pixel, INT32)
        size, words = WORD * width, llvm_type(INT32, width)
        (name,), vector = out.names(word, self.lanes), llvm_type(UINT8, size)
        old = out.assign(f"bitcast {words} {name} to {vector}")
        widening = [min(at, width) for at in range(size)]
        new = shuffle(out, UINT8, width, out.names(pixel, self.lanes), widening)
        picks = [at - 1 if at % WORD else size + at // WORD for at in range(size)]
        joined = shuffle(out, UINT8, size, [old, new], picks)
        return out.register(INT32, [out.assign(f"bitcast {vector} {joined} to {words}")], width)

    def _store(
        self, offset: int, column: Value, channel: Value, total: Value, mask: Value | None
    ) -> None:
        row, loops = self.first_row + offset, self.loops
        if offset and not self.sliding.has_whole_rows:
            count = select(row < self.rows, self.channels - channel, 0)
            row, mask = minimum(row, self.rows - 1), self.out.first_lanes(count, self.lanes)
        axes = loops.batch, *loops.positions, loops.results
        pairs = zip(axes, (self.batch, row, column, channel), strict=True)
        at = {loop: index for loop, index in pairs if loop is not None}
        Cursor(self.body, at, self.lanes, mask).store(self.body.nest.stores, {self.anchor: total})
