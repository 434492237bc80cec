"""LU factorisation with partial pivoting, which picks the pivots that LAPACK does."""

from collections.abc import Sequence

from compiler.dtypes import INT32, INT64
from compiler.ir.hlo.movement import iota, stored, swapped
from compiler.ir.hlo.tensor import count, reshape
from compiler.ir.machine import convert, eq, is_nan, minimum, parts_of, select
from compiler.ir.sizes import ceil_div, smallest
from compiler.ir.value import Value, const
from compiler.math.complex.arithmetic import plain_times
from compiler.math.linear_algebra.loops import (
    ZERO,
    Between,
    Extent,
    Subscript,
    as_column,
    for_each,
    picked,
    reduced_over,
    with_part,
)
from compiler.math.linear_algebra.tiles import (
    along_row,
    eliminated,
    is_small,
    tile_size,
    tiled,
    untiled,
)
from compiler.math.linear_algebra.triangular import substituted


def factors(a: Value) -> tuple[Value, Value, Value]:
    """L and U in one matrix, the row that each row was exchanged with, and the rows' new order."""
    height, steps = a.shape[0], smallest(*a.shape)
    pivots = const(0, INT32, (steps,))
    if is_small(steps):
        columns, pivots = _by_columns(swapped(a), pivots, ZERO, steps, height)
        lu = swapped(columns)
    else:
        lu, pivots = _by_tiles(a, pivots)

    def exchange(row: Value, order: Value) -> list[Value]:
        return [_exchanged(order, [row], [convert(picked(pivots, row), INT64)])]

    return lu, pivots, for_each(ZERO, steps, steps, [iota((height,), 0, INT32)], exchange)[0]


def _exchanged(x: Value, one: Sequence[Subscript], other: Sequence[Subscript]) -> Value:
    return with_part(with_part(x, picked(x, *other), *one), picked(x, *one), *other)


def _by_columns(
    columns: Value, pivots: Value, first: Value, steps: Extent, height: int
) -> tuple[Value, ...]:
    """Factorises the rows from `first` up to `height`, of a matrix that is given transposed.

    Each step updates all that remains, so that equal rows stay equal and leave a pivot of just 0.
    """
    width = columns.shape[0]

    def step(column: Value, x: Value, pivots: Value) -> list[Value]:
        row = column if first is ZERO else first + column
        best = row + _largest(picked(x, column, Between(row, height)), Between(row, height))
        x = _exchanged(x, [None, row], [None, best])
        pivot, below = picked(x, column, row), Between(row + 1, height)
        ratios = stored(picked(x, column, below) / select(eq(pivot, 0), 1, pivot))
        x, later = with_part(x, ratios, column, below), Between(column + 1, width)
        rest = picked(x, later, below) - plain_times(
            as_column(stored(picked(x, later, row))), ratios
        )
        return [with_part(x, rest, later, below), with_part(pivots, convert(best, INT32), row)]

    return for_each(ZERO, steps, width, [columns, pivots], step)


def _largest(candidates: Value, span: Between) -> Value:
    """The position of the first NaN, or else of the first that is largest in |re| + |im|."""
    first, *others = map(abs, parts_of(candidates))
    sizes = sum(others, first)
    is_best = eq(sizes, reduced_over(sizes, "max", span)) | is_nan(sizes)
    positions = iota(sizes.shape, 0, INT64)
    return reduced_over(select(is_best, positions, INT64.max), "min", span)


def _by_tiles(a: Value, pivots: Value) -> tuple[Value, Value]:
    size, steps = tile_size(pivots.size), pivots.size
    tiles = tiled(a, size, size)
    rows, width = tiles.shape[0], count(size)

    def step(at: Value, x: Value, pivots: Value) -> list[Value]:
        first = at * width
        own_steps = minimum(width, count(steps) - first)
        panel = swapped(reshape(picked(x, None, at), (rows * size, size)))
        panel, pivots = _by_columns(panel, pivots, first, own_steps, a.shape[0])

        def exchange(row: Value, x: Value) -> list[Value]:
            other = convert(picked(pivots, first + row), INT64)
            return [_exchanged(x, [at, None, row], [other / width, None, other % width])]

        (x,) = for_each(ZERO, own_steps, size, [x], exchange)
        x = with_part(x, reshape(swapped(panel), (rows, size, size)), None, at)
        lower = stored(picked(x, at, at))
        x = along_row(x, at, at + 1, lambda tile: substituted(lower, tile, True))
        return [eliminated(x, at, lambda x, below: picked(x, below, at), lambda _: at + 1), pivots]

    panels = ceil_div(steps, size)
    tiles, pivots = for_each(ZERO, panels, panels, [tiles, pivots], step)
    return untiled(tiles, a.shape), pivots
