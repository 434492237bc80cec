"""The rows of the image that a task is working on, in a ring on the stack.

Staging computes a fused operand once for each element, adds the padding, and leaves the pixels a
constant distance apart.
"""

import math
from collections.abc import Callable

from compiler.backends.cpu.vectors.cursor import Cursor
from compiler.backends.cpu.vectors.register_tiles import pointer_to
from compiler.backends.cpu.windows.blocking import Blocking
from compiler.backends.cpu.windows.ranges import ZERO, Patch, quotient
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.dtypes import INT64, UINT64
from compiler.ir.loops import Access
from compiler.ir.machine import bitcast, maximum, minimum
from compiler.ir.value import Value, const


class StagedRows:
    def __init__(self, patch: Patch, blocking: Blocking, image: Value) -> None:
        """Reserve the ring, and write the padding at the ends of its rows once for all."""
        self.patch, self.body, self.out = patch, patch.body, patch.body.out
        self.blocking, self.image = blocking, image
        self.elements = self.out.stack(image.dtype, blocking.stage_elements)
        columns, pixels = patch.ranges[-1], blocking.pixels
        whole = quotient(columns.length + (pixels - 1), pixels) * pixels
        span = (whole - 1) * blocking.strides[-1] + blocking.window[-1]
        # The staged columns that lie in the image.
        self.first, self.end = (
            minimum(quotient(maximum(x + columns.dilation - 1, 0), columns.dilation), span)
            for x in (-columns.pixel, columns.size - columns.pixel)
        )

        def pad(start: Value) -> None:
            self._clear(start, ZERO, self.first)
            self._clear(start, self.end, span)

        self.out.loop(ZERO, blocking.stage_elements, blocking.row_pitch, pad)

    def row_start(self, plane: Value, row: Value) -> Value:
        ring = self.blocking.ring_rows
        return (plane * ring + (row & ring - 1)) * self.blocking.row_pitch

    def fill(self, row: Value, channel: Value) -> None:
        """Stage one row of each plane under the window, with the channels from `channel` on."""
        if len(self.blocking.window) > 2:
            planes = math.prod(self.blocking.window[:-2])
            self.out.loop(ZERO, planes, 1, lambda plane: self._fill([plane, row], channel))
        else:
            self._fill([row], channel)

    def _fill(self, offsets: list[Value], channel: Value) -> None:
        outer, start = self.patch.ranges[:-1], self.row_start(*[ZERO, *offsets][-2:])
        at = [x.pixel + offset * x.dilation for x, offset in zip(outer, offsets, strict=True)]
        is_inside = self.first < self.end
        for pixel, along in zip(at, outer, strict=True):
            is_inside &= bitcast(pixel, UINT64) < bitcast(along.size, UINT64)
        copy = self._copy_planes if self.blocking.is_planar else self._copy_pixels
        self.out.when(
            is_inside,
            lambda: copy(start, at, channel),
            lambda: self._clear(start, self.first, self.end),
        )

    def _clear(self, start: Value, first: Value, end: Value) -> None:
        out, blocking, zero = self.out, self.blocking, [const(0, self.image.dtype)]
        width, pitch = blocking.lanes.width, blocking.pixel_pitch

        def pixel(column: Value) -> None:
            write(out, self.elements, start + column * pitch, zero, Lanes(width, pitch // width))

        def plane(channel: Value) -> None:
            def vector(column: Value, lanes: Lanes, mask: Value | None) -> None:
                place = start + channel * blocking.channel_pitch + column
                write(out, self.elements, place, zero, lanes, mask)

            out.sweep(first, end, Lanes(width), vector)

        if blocking.is_planar:
            out.loop(ZERO, blocking.depth, 1, plane)
        else:
            out.loop(first, end, 1, pixel)

    def _copy_pixels(self, start: Value, at: list[Value], channel: Value) -> None:
        out, blocking, columns = self.out, self.blocking, self.patch.ranges[-1]
        lanes = Lanes(blocking.lanes.width)
        channels = self.patch.extent(self.patch.loops.channels) - channel
        channels = minimum(channels, blocking.groups * blocking.depth)

        def vectors(skip: Value) -> None:
            own = out.first_lanes(channels - skip, lanes) if blocking.has_partial_vectors else None

            def cursor_at(column: Value) -> Cursor:
                point = [*at, columns.pixel + column * columns.dilation, channel + skip]
                return self.patch.in_image(point, lanes)._replace(mask=own)

            def pixel(column: Value) -> None:
                write(out, row, column * blocking.pixel_pitch, self._read(cursor_at, column), lanes)

            row = pointer_to(out, self.elements, start + skip)
            out.loop(self.first, self.end, 1, pixel)

        if blocking.pixel_pitch == lanes.width:
            vectors(ZERO)
        else:
            out.loop(ZERO, blocking.pixel_pitch, lanes.width, vectors)

    def _copy_planes(self, start: Value, at: list[Value], _channel: Value) -> None:
        out, blocking, columns = self.out, self.blocking, self.patch.ranges[-1]

        def plane(channel: Value) -> None:
            def vector(column: Value, lanes: Lanes, mask: Value | None) -> None:
                def cursor_at(column: Value) -> Cursor:
                    point = [*at, columns.pixel + column, channel]
                    return self.patch.in_image(point, lanes, -2)._replace(mask=mask)

                place = start + channel * blocking.channel_pitch + column
                write(out, self.elements, place, self._read(cursor_at, column), lanes, mask)

            out.sweep(self.first, self.end, Lanes(blocking.lanes.width), vector)

        out.loop(ZERO, blocking.depth, 1, plane)

    def _read(self, cursor_at: Callable[[Value], Cursor], column: Value) -> Parts:
        """Compute a vector of the image, and prefetch its place in the next row to be staged."""
        out, body, cursor = self.out, self.body, cursor_at(column)
        loop, rows = self.patch.loops.pixels[-2], self.patch.ranges[-2]

        def load(access: Access, displacement: Value | None) -> Parts:
            pointer, origin = body.pointers[access.slot], cursor_at(ZERO).at
            first = body.offset(access, origin, INT64)
            # One multiplication finds the column, where its offset would take one for each axis.
            along = column * (body.offset(access, cursor_at(ZERO + 1).at, INT64) - first)
            if loop is not None and access.varies[loop]:
                later = origin[loop] + rows.dilation * self.blocking.strides[-2]
                ahead = body.offset(access, {**origin, loop: later}, INT64)
                out.prefetch(pointer_to(out, pointer, ahead), along, 1)
            if (
                access.strided is None
                and cursor.along is not None
                and access.step(cursor.along) == 1
            ):
                return read(out, pointer, first + along, cursor.lanes, cursor.mask)
            return cursor.read(access, displacement)

        return body.instantiate([self.image], cursor, read=load)
