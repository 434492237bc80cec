"""Cholesky's factorisation. The upper factor is the one computed, since its rows are contiguous."""

import math

from compiler.ir.hlo.movement import iota, stored, swapped
from compiler.ir.hlo.tensor import cast
from compiler.ir.machine import conjugate, from_parts, parts_of, select, sqrt
from compiler.ir.value import Value, const
from compiler.math.complex.arithmetic import plain_times
from compiler.math.linear_algebra.loops import (
    ZERO,
    Between,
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


def lower_factor(a: Value) -> Value:
    """The factor, from the lower triangle alone. It is NaN from any pivot that is not positive."""
    upper = _by_rows(swapped(a)) if is_small(a.shape[0]) else _by_tiles(swapped(a))
    return select(iota(a.shape, 1) <= iota(a.shape, 0), swapped(upper), const(0, a.dtype))


def _by_rows(a: Value) -> Value:
    size = a.shape[0]

    def step(row: Value, u: Value) -> list[Value]:
        above, onwards = Between(ZERO, row), Between(row, size)
        terms = plain_times(as_column(conjugate(picked(u, above, row))), picked(u, above, onwards))
        rest = stored(picked(u, row, onwards) - reduced_over(terms, "add", above))
        pivot = parts_of(picked(rest, ZERO))[0]
        root = select(pivot > 0, sqrt(pivot), math.nan)
        parts = [x / root for x in parts_of(rest)]
        u = with_part(u, from_parts(parts), row, onwards)
        return [with_part(u, cast(root, u.dtype), row, row)]

    return for_each(ZERO, size, size, [a], step)[0]


def _by_tiles(a: Value) -> Value:
    def step(row: Value, u: Value) -> list[Value]:
        diagonal = _by_rows(picked(u, row, row))
        lower = stored(conjugate(swapped(diagonal)))
        u = with_part(u, diagonal, row, row)
        u = along_row(u, row, row + 1, lambda tile: substituted(lower, tile, False))

        def multiplier(u: Value, below: Value) -> Value:
            return conjugate(swapped(picked(u, row, below)))

        return [eliminated(u, row, multiplier, lambda below: below)]

    tiles = tiled(a, size := tile_size(a.shape[0]), size)
    return untiled(for_each(ZERO, tiles.shape[0], tiles.shape[0], [tiles], step)[0], a.shape)
