"""The ops of object detectors: NonMaxSuppression and RoiAlign."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, FLOAT32, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.arrays.indexing import get_item, set_item, slice_axis
from compiler.frontend.arrays.keys import WHOLE
from compiler.frontend.arrays.masks import masked
from compiler.frontend.builder import implicit_cast
from compiler.frontend.extents import bound_of, storage, with_size
from compiler.frontend.known import if_known
from compiler.frontend.onnx.ops.common import add, both, clipped, div, less, mul, sub, within
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import (
    broadcast_to,
    cast,
    full,
    iota,
    permuted,
    reshaped,
    scalar,
    select,
)
from compiler.frontend.tracing import current, op
from compiler.ir.hlo.movement import index_dtype
from compiler.ir.sizes import largest, smallest
from compiler.ir.value import Value

_gather_clipped = functools.partial(op, "GatherV2", mode="clip")


@onnx_op("NonMaxSuppression")
def suppress(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    most_overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int,
    rows_used: int | None = None,
) -> Value:
    """Each image's boxes are taken in turn for each class, from the highest score down."""
    builder = current().builder
    (images, classes, size), (_, _, corners) = scores.shape, boxes.shape
    # Arithmetic on an extent asks for its true size. Only the number of boxes may stay an extent.
    images, classes = images + 0, classes + 0
    if boxes.shape[0] != images or corners != 4:
        raise ProgramError(f"the boxes {list(boxes.shape)} do not fit the scores {[*scores.shape]}")
    size = builder.dense(builder.agreed(size, boxes.shape[1]))
    boxes = builder.fitted(boxes, (images, size, 4))
    scores = builder.fitted(scores, (images, classes, size))
    limit = scalar(0, INT64) if most is None or most.size == 0 else reshaped(most, ())
    rows, count = images * classes, bound_of(size)
    room = count if (known := if_known(limit)) is None else smallest(count, largest(known, 0))
    room = room if rows_used is None else smallest(room, rows_used)
    if rows == 0 or room == 0:
        return full(0, INT64, (0, 3))

    is_candidate = full(True, BOOLEAN, scores.shape)
    if least_score is not None and least_score.size:
        is_candidate = less(reshaped(least_score, ()), scores)
    # NaN sorts last, so the candidates come before all the other boxes.
    keys = builder.filled(select(is_candidate, scores, math.nan), math.nan)
    order = op("ArgSort", reshaped(keys, (rows, count)), axis=1, descending=True)
    candidates = reshaped(op("Sum", cast(is_candidate, INT64), axis=2), (rows,))
    edges = _edges(storage(boxes), center_point_box)
    threshold = scalar(0, FLOAT32)
    if most_overlap is not None and most_overlap.size:
        threshold = reshaped(most_overlap, ())

    def choose(row: Value, chosen: Value, totals: Value) -> list[Value]:
        builder.ranges[row] = 0, rows - 1
        first = mul(op("FloorDiv", row, classes), count)
        last = _gather_clipped(candidates, row)

        def goes_on(tried: Value, total: Value) -> Value:
            return both(less(tried, last), less(total, op("Minimum", limit, room)))

        def try_next(trip: Value, _: Value, total: Value, kept: Value, chosen: Value) -> Any:
            builder.ranges[total] = 0, room - 1
            at = _gather_clipped(reshaped(order, (rows * count,)), add(mul(row, count), trip))
            box = [_gather_clipped(edge, add(first, at)) for edge in edges]
            earlier = [get_item(kept, (edge, slice(None, total))) for edge in range(len(box))]
            is_hidden = op("Any", less(threshold, _intersection_over_union(box, earlier)), axis=0)
            # A hidden box is written too, and the next one takes its place.
            for edge, value in enumerate(box):
                kept = set_item(kept, (edge, total), value)
            chosen = set_item(chosen, (row, total), at)
            total = select(is_hidden, total, add(total, 1))
            return goes_on(add(trip, 1), total), total, kept, chosen

        zero, kept = scalar(0, INT64), full(0, boxes.dtype, (len(edges), room))
        _, total, _, chosen = builder.while_loop(
            [goes_on(zero, zero), zero, kept, chosen], try_next, count
        )
        return [chosen, set_item(totals, row, total)]

    empty = [full(0, INT64, (rows, room)), full(0, INT64, (rows,))]
    chosen, totals = builder.loop(rows, empty, choose)
    return _selected_indices(chosen, totals, classes)


def _edges(boxes: Value, is_centred: int) -> list[Value]:
    """Five vectors over all boxes: the two lower edges, the two upper edges and the area."""
    flat = reshaped(boxes, (boxes.size // 4, 4))
    a, b, c, d = (get_item(flat, (WHOLE, at)) for at in range(4))
    if is_centred:
        edges = [sub(a, div(c, 2)), sub(b, div(d, 2)), add(a, div(c, 2)), add(b, div(d, 2))]
    else:
        edges = [op(name, *pair) for name in ("Minimum", "Maximum") for pair in ((a, c), (b, d))]
    return [*edges, mul(sub(edges[2], edges[0]), sub(edges[3], edges[1]))]


def _intersection_over_union(box: Sequence[Value], others: Sequence[Value]) -> Value:
    """It is 0 for boxes that do not meet."""

    def side(axis: int) -> Value:
        low, high = box[axis], box[axis + 2]
        start = select(less(low, others[axis]), others[axis], low)
        length = sub(select(less(others[axis + 2], high), others[axis + 2], high), start)
        return select(less(0, length), length, 0)

    shared = mul(side(0), side(1))
    return div(shared, sub(add(box[4], others[4]), shared))


def _selected_indices(chosen: Value, totals: Value, classes: int) -> Value:
    """Lists an image, a class and a box for the first `totals` boxes in each row of `chosen`."""
    builder, (rows, room) = current().builder, chosen.shape
    row = reshaped(iota(rows), (rows, 1))
    columns = [op("FloorDiv", row, classes), op("FloorMod", row, classes), chosen]
    table = op("Pack", *(broadcast_to(x, chosen.shape) for x in columns), axis=-1)
    if rows == 1:
        length = builder.extent(reshaped(totals, ()), room)
        return builder.shaped(reshaped(table, (room, 3)), (length, 3))
    return masked(table, 0, less(iota(room), reshaped(totals, (rows, 1))))


@onnx_op("RoiAlign")
def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    """Each bin is a weighted sum of pixels, whose channels are read side by side."""
    choice(coordinate_transformation_mode, "its transformation", "half_pixel", "output_half_pixel")
    is_centred, is_mean = coordinate_transformation_mode == "half_pixel", mode == "avg"
    choice(mode, "its mode", "avg", "max")
    builder, dtype = current().builder, x.dtype.carrier
    # Arithmetic on an extent asks for its true size, which each axis of the image needs.
    batch, channels, height, width = (size + 0 for size in x.shape)
    size = builder.agreed(regions.shape[0], images.shape[0])
    images = builder.filled(builder.positions(builder.fitted(images, (size,)), batch, False), 0)
    regions = builder.filled(builder.fitted(regions, (size, 4)), 0)
    count, bins = bound_of(size), (output_height, output_width)
    corners = sub(mul(implicit_cast(regions, dtype), spatial_scale), 0.5 * is_centred)
    starts = [slice_axis(corners, 1, at, at + 1) for at in (1, 0)]
    sides = [
        sub(slice_axis(corners, 1, at, at + 1), x) for at, x in zip((3, 2), starts, strict=True)
    ]
    sides = sides if is_centred else [op("Maximum", side, 1) for side in sides]
    steps = [div(side, number) for side, number in zip(sides, bins, strict=True)]
    grids = [
        full(sampling_ratio, dtype, (count, 1)) if sampling_ratio > 0 else op("Ceil", step)
        for step in steps
    ]
    pixels = reshaped(permuted(x, [0, 2, 3, 1]), (batch * height * width, channels))
    index = index_dtype(batch * height * width)

    def taps(axis: int, samples: Value) -> tuple[Value, Value]:
        """Positions and weights, of shape [regions, bins, 2 for each sample]."""
        start, step, grid = (reshaped(y[axis], (count, 1, 1)) for y in (starts, steps, grids))
        last = (height, width)[axis] - 1
        edge = add(start, mul(reshaped(cast(iota(bins[axis]), dtype), (bins[axis], 1)), step))
        source = add(edge, div(mul(add(samples, 0.5), step), grid))
        is_inside, source = within(source, -1, last + 1), clipped(source, 0, last)
        low = op("Floor", source)
        places = op("ConcatV2", low, op("Minimum", add(low, 1), last), axis=2)
        weights = [sub(1, sub(source, low)), sub(source, low)]
        weights = [select(is_inside, weight, 0) for weight in weights]
        return cast(places, index), op("ConcatV2", *weights, axis=2)

    def pooled(down: Value, across: Value) -> Value:
        """The sum or the largest of the terms of these samples, with the channels last."""
        (rows, upper), (columns, left) = taps(0, down), taps(1, across)
        first = reshaped(mul(cast(images, index), height), (count, 1, 1))
        tall, wide = (count, bins[0], 1, -1, 1), (count, 1, bins[1], 1, -1)
        shape = (count, *bins, 4 * down.size * across.size)
        places = add(
            op("Reshape", mul(add(first, rows), width), shape=tall),
            op("Reshape", columns, shape=wide),
        )
        weights = mul(op("Reshape", upper, shape=tall), op("Reshape", left, shape=wide))
        terms = mul(
            implicit_cast(_gather_clipped(pixels, reshaped(places, shape), axis=0), dtype),
            reshaped(weights, (*shape, 1)),
        )
        return op("Sum" if is_mean else "Max", terms, axis=3)

    if count == 0:
        return full(0, x.dtype, (0, channels, *bins))
    if sampling_ratio > 0:
        y = pooled(*[cast(iota(sampling_ratio), dtype)] * 2)
    else:
        y = _over_grids(pooled, grids, full(0, dtype, (count, *bins, channels)), is_mean)
    if is_mean:
        y = div(y, reshaped(op("Maximum", mul(*grids), 1), (count, 1, 1, 1)))
    y = implicit_cast(permuted(y, [0, 3, 1, 2]), x.dtype)
    return builder.shaped(y, with_size(y.shape, 0, size))


def _over_grids(
    pooled: Callable[[Value, Value], Value], grids: Sequence[Value], zeros: Value, is_mean: bool
) -> Value:
    """Each region has a grid of its own. A loop goes over the largest, a sample at a time."""
    rows, columns = (op("Maximum", cast(op("Max", grid), INT64), 1) for grid in grids)
    dtype, each = zeros.dtype, (zeros.shape[0], 1, 1, 1)

    def with_sample(trip: Value, y: Value) -> list[Value]:
        samples = [cast(op(name, trip, columns), dtype) for name in ("FloorDiv", "FloorMod")]
        term = pooled(*(reshaped(sample, (1,)) for sample in samples))
        merged = add(y, term) if is_mean else select(less(0, trip), op("Maximum", y, term), term)
        return [select(reshaped(both(*map(less, samples, grids)), each), merged, y)]

    return current().builder.loop(mul(rows, columns), [zeros], with_sample)[0]
