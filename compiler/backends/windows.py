"""The loops over a pooling window, the same on both targets.

The gradient takes two launches: `window_choice` notes where each window's maximum is, and
`window_gather` has each input add up the gradients of the windows that chose it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from compiler.codegen.accumulators import LONGEST_RUN, compensate
from compiler.codegen.emitter import Emitter, State
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import KernelBody, ceil_div
from compiler.codegen.memory import Parts, read, write
from compiler.ir.loops import POOLS, Access, Windows
from compiler.ir.machine import bitcast, convert, eq, is_nan, maximum, minimum, ne, select
from compiler.ir.tensor import identity
from compiler.ir.value import Value, const


class Slide(NamedTuple):
    """What is known of one axis at compile time."""

    window: int
    stride: int

    @property
    def overlap(self) -> int:
        """How many windows can cover one input."""
        return ceil_div(self.window, self.stride)


def slides(windows: Windows) -> tuple[Slide, Slide]:
    height, width, _ = windows.pooling
    return Slide(height.window, height.stride), Slide(width.window, width.stride)


def sizes(windows: Windows) -> dict[str, int]:
    """`rows` and `columns` are the result's, and `source_*` those of what is read."""
    height, width, _ = windows.pooling
    planes = [(height.outputs, width.outputs), (height.size, width.size)]
    result, source = planes[::-1] if windows.op == "window_gather" else planes
    return {
        "rows": result[0],
        "columns": result[1],
        "channels": windows.channels,
        "source_rows": source[0],
        "source_columns": source[1],
        "top": height.before,
        "left": width.before,
    }


def taps(windows: Windows) -> int:
    """The most elements that one result reads."""
    axes = windows.pooling[:2]
    if windows.op == "window_gather":
        down, across = (min(ceil_div(x.window, x.stride), x.outputs) for x in axes)
    else:
        down, across = (min(x.window, x.size) for x in axes)
    return down * across


class Site(NamedTuple):
    """The first of the results that are computed together. The indices are signed."""

    image: Value
    row: Value
    column: Value
    channel: Value


class Pool:
    """Results at adjacent channels. A subclass may put its lanes along the width instead."""

    def __init__(
        self,
        body: KernelBody[Any],
        slides: tuple[Slide, Slide],
        site: Site,
        lanes: Lanes,
        mask: Value | None,
    ) -> None:
        self.body = body
        self.out: Emitter = body.out
        self.down, self.across = slides
        self.site, self.lanes, self.mask = site, lanes, mask
        (self.anchor,) = body.nest.find(*POOLS)

    def size(self, name: str) -> Value:
        return bitcast(self.body[name], self.site.row.dtype)

    def emit(self) -> None:
        body, (image, row, column, channel) = self.body, self.site
        pixel = (image * self.size("rows") + row) * self.size("columns") + column
        index = pixel * self.size("channels") + channel

        def load(access: Access) -> Parts:
            pointer = body.pointers[access.slot]
            if any(access.varies):
                return read(self.out, pointer, index, self.lanes, self.mask)
            return read(self.out, pointer, const(0, index.dtype))

        def store(access: Access, values: Parts) -> None:
            write(self.out, body.pointers[access.slot], index, values, self.lanes, self.mask)

        result = self._gather() if self.anchor.op == "window_gather" else self._maximum()
        body.store(body.nest.stores, load, store, {self.anchor: result})

    def source_index(self, row: Value, column: Value) -> Value:
        image, _, _, channel = self.site
        pixel = (image * self.size("source_rows") + row) * self.size("source_columns") + column
        return pixel * self.size("channels") + channel

    def operands(self, row: Value, column: Value) -> Parts:
        """The anchor's operands for each lane, where the first lane's are at this pixel."""
        index = self.source_index(row, column)
        return self.body.instantiate(
            self.anchor.args,
            lambda access: read(
                self.out, self.body.pointers[access.slot], index, self.lanes, self.mask
            ),
        )

    def lane_columns(self, column: Value, step: int) -> Value:
        """Each lane's column, from the first lane's and the step between neighbouring results."""
        return column

    def in_source(self, column: Value) -> Value | None:
        """Which lanes have an element at this step, or None for all."""
        return None

    def under_window(self, visit: Callable[..., State], state: State) -> State:
        """`state = visit(column, *state)` for the columns of the window, from the left."""
        origin = self.site.column * self.across.stride - self.size("left")
        stop = minimum(origin + self.across.window, self.size("source_columns"))
        return self.out.loop(maximum(origin, 0), stop, 1, visit, state, self.lanes)

    def over_windows(self, visit: Callable[..., State], state: State) -> State:
        """The same, for the columns of the windows that may cover the result."""
        start, stop = self._covering(self.site.column, self.across, "left", "source_columns")
        return self.out.loop(start, stop, 1, visit, state, self.lanes)

    def _covering(self, at: Value, slide: Slide, padding: str, windows: str) -> tuple[Value, Value]:
        last = (at + self.size(padding)) / slide.stride
        return maximum(last - (slide.overlap - 1), 0), minimum(last + 1, self.size(windows))

    def _maximum(self) -> Value:
        terms, chooses = self.anchor.args[0].dtype, self.anchor.op == "window_choice"

        def tap(row: Value, column: Value, best: Value, *choice: Value) -> State:
            (x,) = self.operands(row, column)
            inside = self.in_source(column)
            larger = maximum(best, x if inside is None else select(inside, x, best))
            if not chooses:
                return [larger]
            grew = ~is_nan(best) & ne(bitcast(larger, terms.signed), bitcast(best, terms.signed))
            is_first = choice[0] < 0 if inside is None else (choice[0] < 0) & inside
            start = convert(row * self.size("source_columns") + column, self.anchor.dtype)
            return [
                larger,
                select(is_first | grew, self.lane_columns(start, self.across.stride), choice[0]),
            ]

        def one_row(row: Value, *state: Value) -> State:
            return self.under_window(lambda column, *s: tap(row, column, *s), state)

        origin = self.site.row * self.down.stride - self.size("top")
        stop = minimum(origin + self.down.window, self.size("source_rows"))
        initial = [identity("max", terms), *([const(-1, self.anchor.dtype)] * chooses)]
        return self.out.loop(maximum(origin, 0), stop, 1, one_row, initial, self.lanes)[-1]

    def _gather(self) -> Value:
        place = self.site.row * self.size("columns") + self.site.column
        own_place = self.lane_columns(convert(place, self.anchor.args[0].dtype), 1)
        is_long = self.down.overlap * self.across.overlap > LONGEST_RUN

        def tap(row: Value, column: Value, running: Value, *total: Value) -> State:
            choice, grad = self.operands(row, column)
            chosen, inside = eq(choice, own_place), self.in_source(column)
            running += select(chosen if inside is None else chosen & inside, grad, 0)
            return compensate(total[0], running)[::-1] if is_long else [running]

        def one_row(row: Value, *state: Value) -> State:
            return self.over_windows(lambda column, *s: tap(row, column, *s), state)

        start, stop = self._covering(self.site.row, self.down, "top", "source_rows")
        zeros = [const(0, self.anchor.dtype)] * (1 + is_long)
        sums = self.out.loop(start, stop, 1, one_row, zeros, self.lanes)
        return sums[0] + sums[1] if is_long else sums[0]
