"""Winograd's method: four results of a window of three, from six multiplications and not twelve.

Two polynomials of 4 and 3 coefficients can be multiplied by evaluating both at six points,
multiplying the values, and interpolating. A convolution is the transpose of that map, so

    results = evaluation(4).T @ ((evaluation(3) @ weights) * (inverse(evaluation(6)).T @ pixels))

It is applied along the rows of an image. The window's other axes and the channels remain the depth
of a product, so the whole is a batch of six products, with an elementwise kernel on either side.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from compiler.ir.hlo.movement import Coordinate, gather, iota, permute, view
from compiler.ir.hlo.tensor import dot, reshape
from compiler.ir.hlo.windows import Slides, Tap, slid_shape, with_padding
from compiler.ir.machine import fma
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const, node, to_bits

WINDOW, TILE = 3, 4
_POINT_COUNT = TILE + WINDOW - 1
# The sixth point is infinity. These amplify rounding errors 2.2 times as a root mean square and
# 12.3 times at worst, where the usual 0, 1, -1, 2 and -2 amplify them 3.3 and 29 times.
_POINTS = [Fraction(0), Fraction(2, 3), Fraction(-2, 3), Fraction(3, 2), Fraction(-3, 2)]

_Matrix = Sequence[Sequence[Fraction | int]]


def _evaluation(terms: int) -> _Matrix:
    """From a polynomial's coefficients to its values. At infinity that is its last coefficient."""
    finite = [[point**power for power in range(terms)] for point in _POINTS]
    return [*finite, [int(power == terms - 1) for power in range(terms)]]


def _interpolation() -> _Matrix:
    """For each point, the polynomial that is 1 there and 0 at the others: Lagrange's."""

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        terms, zero = [Fraction(1)], Fraction(0)
        for root in roots:
            terms = [low - root * x for low, x in zip([zero, *terms], [*terms, zero], strict=True)]
        return terms

    rows = []
    for point in _POINTS:
        others = [x for x in _POINTS if x != point]
        scale = math.prod(point - x for x in others)
        rows.append([*(term / scale for term in with_roots(others)), Fraction(0)])
    return [*rows, with_roots(_POINTS)]


def convolve(x: Value, filter: Value, slides: Slides) -> Value:
    """A convolution with its channels last and no groups. Its first slide is three plain steps."""
    first, shape = slides[1], (*slid_shape(x.shape, slides)[:-1], filter.shape[-1])
    tiles = ceil_div(first.positions, TILE)
    whole = first._replace(after=first.after + tiles * TILE - first.positions)
    pixels = _transformed_image(with_padding(x, {**slides, 1: whole}, const(0, x.dtype)), tiles)

    # The image's axes are now its batch and tiles, the points, its other axes, and its channels.
    others = {axis: slide for axis, slide in slides.items() if axis != 1}
    slid, window = slid_shape(pixels.shape, others), filter.shape[1:-2]
    patches, last = Tap(slid, window).read(pixels, others), len(slid) - 1
    patches = permute(patches, [1, 0, *range(2, last), *range(last + 1, len(patches.shape)), last])
    depth = math.prod(filter.shape[1:-1])
    left = reshape(patches, (_POINT_COUNT, patches.size // (_POINT_COUNT * depth), depth))
    products = dot(left, _transformed_filter(reshape(filter, (WINDOW, depth, shape[-1]))))
    products = reshape(products, (_POINT_COUNT, shape[0], tiles, math.prod(shape[2:])))
    return reshape(_results(products, shape[1]), shape)


def _transformed_image(padded: Value, tiles: int) -> Value:
    batch, rest = padded.shape[0], padded.shape[2:]
    shape = (batch, tiles, _POINT_COUNT, *rest)

    def row(number: int) -> Value:
        within = map(Coordinate.along, range(3, len(shape)))
        return view(
            padded, shape, [Coordinate.along(0), Coordinate.along(1, number, TILE), *within]
        )

    return reshape(_combined(_interpolation(), iota(shape, 2), row), (batch * tiles, *shape[2:]))


def _transformed_filter(filter: Value) -> Value:
    shape = (_POINT_COUNT, *filter.shape[1:])

    def row(number: int) -> Value:
        return view(filter, shape, [Coordinate((), number), *map(Coordinate.along, (1, 2))])

    return _combined(_evaluation(WINDOW), iota(shape, 0), row)


def _results(products: Value, rows: int) -> Value:
    """Each row finds its own tile, so the rows need not fill the last."""
    shape = (products.shape[1], rows, products.shape[3])
    row = iota(shape, 1)

    def point(number: int) -> Value:
        at = [Coordinate((), number), *map(Coordinate.along, range(3))]
        return gather(view(products, products.shape[1:], at), [0, row / TILE, 2], shape)

    return _combined(list(zip(*_evaluation(TILE), strict=True)), row % TILE, point)


def _combined(matrix: _Matrix, row: Value, term: Callable[[int], Value]) -> Value:
    """The sum of the terms, each times its entry in that row of the matrix."""
    total = None
    for number, column in enumerate(zip(*matrix, strict=True)):
        x = term(number)
        bits = tuple(to_bits(float(entry), x.dtype) for entry in column)
        entry = gather(node("table", x.dtype, (), bits, (len(bits),)), [row], row.shape)
        total = entry * x if total is None else fma(entry, x, total)
    assert total is not None
    return total
