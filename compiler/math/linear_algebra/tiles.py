"""A matrix as a grid of tiles, with the shape [rows of tiles, columns of tiles, height, width]."""

from collections.abc import Callable

from compiler.ir.hlo.movement import Span, pad, permute, stored, take_spans
from compiler.ir.hlo.tensor import dot, reshape
from compiler.ir.sizes import ceil_div, round_up, surely_at_most
from compiler.ir.value import Value, const
from compiler.math.linear_algebra.loops import Extent, for_each, picked, with_part
from compiler.request import Shape

# Up to this size, products would not pay for their launches.
_MOST_UNTILED = 256
# Wider tiles make quicker products, but leave more of the work outside those.
_WIDEST_TILE = 96
_TILE_MULTIPLE = 8


def is_small(size: int) -> bool:
    return surely_at_most(size, _MOST_UNTILED)


def tile_size(size: int, most: int | None = None) -> int:
    """The size of equal tiles that cover an axis with little to spare."""
    most = most or _WIDEST_TILE
    if surely_at_most(size, most):
        return size
    return round_up(ceil_div(size, ceil_div(size, most)), _TILE_MULTIPLE)


def tiled(x: Value, height: int, width: int) -> Value:
    """The last tiles are filled with zeros."""
    rows, columns = ceil_div(x.shape[0], height), ceil_div(x.shape[1], width)
    spare = [(0, rows * height - x.shape[0]), (0, columns * width - x.shape[1])]
    padded = pad(x, spare, const(0, x.dtype))
    return permute(reshape(padded, (rows, height, columns, width)), (0, 2, 1, 3))


def untiled(tiles: Value, shape: Shape) -> Value:
    rows, columns, height, width = tiles.shape
    padded = reshape(permute(tiles, (0, 2, 1, 3)), (rows * height, columns * width))
    return take_spans(padded, [Span(0, size) for size in shape])


def along_row(tiles: Value, row: Value, first: Extent, change: Callable[[Value], Value]) -> Value:
    """Each tile of a row from the `first` on becomes `change(tile)`."""

    def step(column: Value, tiles: Value) -> list[Value]:
        return [with_part(tiles, change(picked(tiles, row, column)), row, column)]

    return for_each(first, tiles.shape[1], tiles.shape[1], [tiles], step)[0]


def eliminated(
    tiles: Value,
    row: Value,
    multiplier: Callable[[Value, Value], Value],
    first: Callable[[Value], Extent],
) -> Value:
    """Each row `i` below `row` loses `multiplier(tiles, i)` times that row, from `first(i)` on."""
    if surely_at_most(tiles.shape[0], 1):
        return tiles

    def one_row(below: Value, tiles: Value) -> list[Value]:
        left = stored(multiplier(tiles, below))

        def one_tile(column: Value, tiles: Value) -> list[Value]:
            rest = picked(tiles, below, column) - dot(left, picked(tiles, row, column))
            return [with_part(tiles, rest, below, column)]

        return [*for_each(first(below), tiles.shape[1], tiles.shape[1], [tiles], one_tile)]

    return for_each(row + 1, tiles.shape[0], tiles.shape[0], [tiles], one_row)[0]
