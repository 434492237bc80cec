"""Triangular systems, by forward substitution."""

from compiler.ir.hlo.movement import stored
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value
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

# With up to this many columns, each element of the matrix is used too seldom to be worth tiles.
_FEW_COLUMNS = 4
# A system has more work for its size than a factorisation has, so tiles pay sooner.
_MOST_UNTILED, _LOW_TILE = 128, 48
# Wide tiles of the right-hand side make quicker products, and add no other work.
_WIDEST_TILE = 256


def substituted(lower: Value, b: Value, has_unit_diagonal: bool) -> Value:
    """The solution of `lower @ x = b`, a row at a time. The upper triangle is not used."""

    def step(row: Value, x: Value) -> list[Value]:
        above = Between(ZERO, row)
        terms = plain_times(as_column(picked(lower, row, above)), picked(x, above))
        rest = picked(x, row) - reduced_over(terms, "add", above)
        return [with_part(x, rest if has_unit_diagonal else rest / picked(lower, row, row), row)]

    size = lower.shape[0]
    return for_each(ZERO, size, size, [b], step)[0]


def solved(lower: Value, b: Value, has_unit_diagonal: bool) -> Value:
    """As `substituted`, for any size."""
    size, columns = b.shape
    is_short = surely_at_most(size, _MOST_UNTILED)
    if surely_at_most(columns, _WIDEST_TILE if is_short else _FEW_COLUMNS):
        return substituted(lower, b, has_unit_diagonal)
    height = size if is_short else tile_size(size, _LOW_TILE if is_small(size) else None)
    width = tile_size(columns, _WIDEST_TILE)
    factor = tiled(lower, height, height)

    def step(row: Value, x: Value) -> list[Value]:
        diagonal = stored(picked(factor, row, row))
        x = along_row(x, row, ZERO, lambda tile: substituted(diagonal, tile, has_unit_diagonal))
        return [eliminated(x, row, lambda _, below: picked(factor, below, row), lambda _: ZERO)]

    rows = factor.shape[0]
    (x,) = for_each(ZERO, rows, rows, [tiled(b, height, width)], step)
    return untiled(x, b.shape)
