"""Pooling on the host: lanes along the channels or, when there is only one, along the width."""

from collections.abc import Callable
from typing import NamedTuple

from compiler.backends.cpu.emitter import CpuEmitter
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    CpuBody,
    block,
    each_task,
    launch_config,
    task_elements,
    vector_width,
)
from compiler.backends.windows import Pool, Site, Slide, sizes, slides, taps
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig, ceil_div, power_of_two_above
from compiler.codegen.memory import Parts, read
from compiler.dtypes import INT32, INT64, UINT32
from compiler.ir.loops import Access, Fusion, Windows
from compiler.ir.machine import bitcast, convert, maximum, minimum
from compiler.ir.value import Value, const

# Along the width, each step loads whole registers and drops the lanes between the strides.
_WIDEST_STRIDE = 4
_LONGEST_UNROLLED = 4
_TAP_COST = 4


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    windows = fusion.geometry
    assert isinstance(windows, Windows)
    size, axis = sizes(windows), windows.pooling.width
    along_width = (
        windows.channels == 1 and axis.stride <= _WIDEST_STRIDE and axis.size + axis.window < 2**30
    )
    inner = size["columns"] if along_width else windows.channels
    width = min(vector_width(fusion.nest, processor), max(4, power_of_two_above(inner)))
    copies = 1 if along_width else min(4, power_of_two_above(ceil_div(inner, width)))
    elements = ceil_div(task_elements(fusion.nest), ceil_div(taps(windows), 16))
    task_channels = ceil_div(elements, width * copies) * width * copies
    task_pixels = max(width if along_width else 1, elements // windows.channels)
    channel_blocks = ceil_div(windows.channels, task_channels)
    task_rows = max(1, task_pixels // size["columns"])
    all_rows, column_blocks = windows.images * size["rows"], ceil_div(size["columns"], task_pixels)
    return launch_config(
        Pooled(*slides(windows), Lanes(width, copies), along_width),
        fusion,
        ceil_div(all_rows, task_rows) * column_blocks * channel_blocks,
        min(fusion.size, task_pixels * min(windows.channels, task_channels)),
        _TAP_COST * taps(windows),
        task_channels=task_channels,
        channel_blocks=channel_blocks,
        all_rows=all_rows,
        task_rows=task_rows,
        task_columns=task_pixels,
        column_blocks=column_blocks,
        **size,
    )


class Pooled(NamedTuple):
    down: Slide
    across: Slide
    lanes: Lanes
    along_width: bool

    def emit(self, body: CpuBody) -> None:
        def task(number: Value) -> None:
            pixel_block, channel_block = body.out.divide(number, "channel_blocks")
            row_block, column_block = body.out.divide(pixel_block, "column_blocks")
            channels = block(channel_block, body["task_channels"], body["channels"])
            rows = block(row_block, body["task_rows"], body["all_rows"])
            columns = block(column_block, body["task_columns"], body["columns"])
            body.out.loop(*rows, 1, lambda row: self._row(body, row, *columns, channels))

        each_task(body, task)

    def _row(
        self,
        body: CpuBody,
        image_row: Value,
        start: Value,
        stop: Value,
        own_channels: tuple[Value, Value],
    ) -> None:
        out, lanes, zero = body.out, self.lanes, const(0, INT64)
        image, row = out.divide(image_row, "rows")

        def columns(column: Value) -> None:
            mask = out.first_lanes(stop - column, lanes)
            _AlongWidth(body, self[:2], Site(image, row, column, zero), lanes, mask).emit()

        def channels(column: Value, channel: Value) -> None:
            mask = out.first_lanes(body["channels"] - channel, lanes)
            Pool(body, self[:2], Site(image, row, column, channel), lanes, mask).emit()

        def pixel(column: Value) -> None:
            out.loop(*own_channels, lanes.total, lambda channel: channels(column, channel))

        if self.along_width:
            out.loop(start, stop, lanes.total, columns)
        else:
            out.loop(start, stop, 1, pixel)


class _AlongWidth(Pool):
    """Lanes are adjacent results in a row, so some of them may be over the padding."""

    out: CpuEmitter

    def size(self, name: str) -> Value:
        return const(1, INT64) if name == "channels" else super().size(name)

    def lane_columns(self, column: Value, step: int) -> Value:
        return column + self.out.lane_numbers(self.lanes, column.dtype) * step

    def _distances(self) -> Value:
        """How far each lane's source column is from the first lane's."""
        numbers, stride = self.out.lane_numbers(self.lanes, INT32), self.across.stride
        if self.anchor.op != "window_gather":
            return numbers * stride
        phase = convert((self.site.column + self.size("left")) % stride, INT32)
        return bitcast(bitcast(numbers + phase, UINT32) / stride, INT32)

    def _inside(self, column: Value, distances: Value) -> Value:
        columns = bitcast(convert(column, INT32) + distances, UINT32)
        return columns < convert(self.size("source_columns"), UINT32)

    def in_source(self, column: Value) -> Value:
        return self._inside(column, self._distances())

    def operands(self, row: Value, column: Value) -> Parts:
        out, gathers = self.out, self.anchor.op == "window_gather"
        stride, width = self.across.stride, self.lanes.width
        span = self.lanes if gathers else Lanes(width * power_of_two_above(stride))
        mask = self._inside(column, out.lane_numbers(span, INT32))

        def load(access: Access) -> Parts:
            pointer = self.body.pointers[access.slot]
            (run,) = read(out, pointer, self.source_index(row, column), span, mask)
            if stride == 1:
                return [run]
            if gathers:
                return [out.permute(run, self._distances(), self.lanes)]
            return [out.pick(run, span.width, range(0, width * stride, stride))]

        return self.body.instantiate(self.anchor.args, load)

    def under_window(self, visit: Callable[..., State], state: State) -> State:
        origin = self.site.column * self.across.stride - self.size("left")
        return self._steps(origin, self.across.window, self.across.stride, visit, state)

    def over_windows(self, visit: Callable[..., State], state: State) -> State:
        last = (self.site.column + self.size("left")) / self.across.stride
        return self._steps(last - (self.across.overlap - 1), self.across.overlap, 1, visit, state)

    def _steps(
        self, first: Value, count: int, spacing: int, visit: Callable[..., State], state: State
    ) -> State:
        if count <= _LONGEST_UNROLLED:
            for step in range(count):
                state = visit(first + step, *state)
            return state
        start = maximum(first, -self.lanes.width * spacing)
        stop = minimum(first + count, self.size("source_columns"))
        return self.out.loop(start, stop, 1, visit, state, self.lanes)
