"""Gives each matrix product the form that it will run in, before fusion.

Zero points are taken out of a product of bytes. The backend may then choose a form of its own, such
as one with packed weights. Failing that, a product with a size of 1 needs no tiles:

    (a - z) @ b, for bytes    ->    a @ b - z * sum(b, axis=0)
    a @ vector                ->    sum(a * vector, axis=1)
"""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from compiler.dtypes import FLOAT32, INT8, INT32, UINT8
from compiler.ir.hlo.movement import gather, is_swapped, narrowed, swapped
from compiler.ir.hlo.tensor import (
    DEEPEST_TILED,
    MOST_BYTE_PRODUCTS,
    cast,
    count,
    dot,
    matrices,
    reduce,
    reshape,
    sum_of_one,
)
from compiler.ir.machine import bitcast
from compiler.ir.rewrite import rewrite
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, broadcast, common_shape, const, node, padded

# The backend's form of a `dot`, given the tensors that need be laid out only once.
ProductRule = Callable[[Value, Container[Value]], Value | None]

_BYTES = (INT8, UINT8)


def lower_products(
    outputs: Sequence[Value], for_backend: ProductRule, packable: Container[Value]
) -> Sequence[Value]:
    packed: dict[Value, Value] = {}

    def rule(value: Value) -> Value | None:
        if value.op != "dot":
            return None
        if (exact := _without_zero_points(value)) is not None:
            return exact
        own = for_backend(value, () if value in packable else packable)
        if own is not None and own.op == "packed_dot" and own.attr.group == 1:
            b = matrices(value.args[1])
            if len(b.shape) == 2:
                packed[swapped(b)] = own.args[1]
        return _untiled(value) if own is None else own

    outputs = rewrite(outputs, rule)
    return rewrite(outputs, functools.partial(_from_panels, packed)) if packed else outputs


def _from_panels(packed: Mapping[Value, Value], rows: Value) -> Value | None:
    """Gathers a table's rows from its packed transpose, so that the table itself is not kept.

    A language model often uses one table for its embeddings and for its last product.
    """
    if rows.op != "gather" or rows.args[0] not in packed or len(rows.attr) != 2:
        return None
    if rows.attr[0] is not None or rows.attr[1] is None:
        return None
    panels, positions = packed[rows.args[0]], bitcast(rows.args[1], rows.args[1].dtype.unsigned)
    width = panels.shape[2]
    at = [positions / width, rows.attr[1], positions % width]
    return gather(reshape(panels, panels.shape[:3]), at, rows.shape)


def in_integers(product: Value) -> Value | None:
    """A batch of float products of bytes, each less a zero point, with exact sums instead."""
    a, b = (narrowed(x, (INT32,)) for x in product.args)
    if product.dtype is not FLOAT32 or a is None or b is None or len(b.shape) == 2:
        return None
    sides = _shifted_bytes(a, -1), _shifted_bytes(b, -2)
    if matrices(b) is not b or not all(side and _is_difference_of_bytes(*side) for side in sides):
        return None
    return cast(dot(a, b), FLOAT32) if a.shape[-1] <= MOST_BYTE_PRODUCTS else None


def _is_difference_of_bytes(wide: Value, zero: Value | None) -> bool:
    data = narrowed(wide, _BYTES)
    return data is not None and (zero is None or narrowed(zero, (data.dtype,)) is not None)


def _without_zero_points(product: Value) -> Value | None:
    """(a - x) @ (b - y) for bytes a and b, as a @ b and two sums. It is exact, as integers wrap."""
    if product.dtype is not INT32:
        return None
    left, right = _shifted_bytes(product.args[0], -1), _shifted_bytes(product.args[1], -2)
    if left is None or right is None or (left[1] is None and right[1] is None):
        return None
    (a, x), (b, y) = left, right
    result, depth = dot(a, b), a.shape[-1]
    if x is not None:
        result -= x * _sums(matrices(b), -2)
    if y is not None:
        sums = _sums(matrices(a), -1)
        result -= y * (sums if x is None else sums - x * count(depth, INT32))
    return result


class ByteConvolution(NamedTuple):
    """The convolution of uint8 less an int32 zero point, which is itself a byte, with int8."""

    image: Value
    zero: Value
    weights: Value

    @classmethod
    def of(cls, x: Value, filter: Value) -> "ByteConvolution | None":
        """Recognises one from operands that have been widened to int32, or on to float32."""
        centred, wide = (narrowed(y, (INT32,)) if y.dtype is FLOAT32 else y for y in (x, filter))
        if centred is None or wide is None or centred.dtype is not INT32:
            return None
        shifted, weights = _shifted_bytes(centred, -1), narrowed(wide, (INT8,))
        if shifted is None or weights is None or (image := narrowed(shifted[0], (UINT8,))) is None:
            return None
        zero = const(0, INT32) if shifted[1] is None else shifted[1]
        is_exact = surely_at_most(math.prod(weights.shape[:-1]), MOST_BYTE_PRODUCTS)
        is_byte = not zero.shape and _is_difference_of_bytes(*shifted)
        return cls(image, zero, weights) if is_exact and is_byte else None


def _sums(x: Value, axis: int) -> Value:
    shape = list(x.shape)
    shape[axis] = 1
    return reshape(reduce(x, "add", (axis % len(shape),)), tuple(shape))


def _shifted_bytes(x: Value, depth_axis: int) -> tuple[Value, Value | None] | None:
    """`x` as widened bytes, less a zero point that is the same all along the depth."""
    if narrowed(x, _BYTES) is not None:
        return x, None
    moves = []
    while x.op in ("reshape", "broadcast", "view", "pad"):
        moves.append(x)
        x = x.args[x.op == "pad"]
    if x.op != "sub" or (data := narrowed(x.args[0], _BYTES)) is None:
        return None
    zero = x.args[1].args[0] if x.args[1].op == "broadcast" else x.args[1]
    if zero.op == "const" or zero.size == 1:
        zero = const(zero.number, INT32) if zero.op == "const" else reshape(zero, ())
    elif (
        any(
            move.op not in ("reshape", "broadcast") or move.shape[-2:] != x.shape[-2:]
            for move in moves
        )
        or padded(zero.shape, 2)[depth_axis] != 1
        or math.prod(zero.shape[:-2]) != 1
    ):
        return None
    else:
        zero = reshape(zero, zero.shape[-2:])
    for move in reversed(moves):
        args = [data]
        if move.op == "pad":
            # Padding is 0 once the zero point is taken off, so it is the zero point before.
            inside, _, background = move.args
            fill = narrowed(zero, (data.dtype,))
            if fill is None or background.op != "const" or background.number != 0:
                return None
            args = [inside, data, broadcast(fill, move.shape)]
        data = node(move.op, data.dtype, tuple(args), move.attr, move.shape)
    return cast(data, INT32), zero


def _untiled(product: Value) -> Value | None:
    """A product with a size of 1 as a reduction, since tiles gain nothing if nothing is reused."""
    left, right = map(matrices, product.args)
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if depth == 1:
        result = sum_of_one(left * right)
    elif columns == 1:
        result = _times_vector(left, right, is_left=True)
    elif rows == 1:
        result = _times_vector(right, left, is_left=False)
    elif depth > DEEPEST_TILED:
        return as_reduction(product)
    else:
        return None
    batch = common_shape([left.shape[:-2], right.shape[:-2]])
    return broadcast(reshape(result, (*batch, rows, columns)), product.shape)


def as_reduction(product: Value) -> Value:
    """A product as a sum over the products of its operands' elements."""
    left, right = product.args
    terms = reshape(left, (*left.shape, 1)) * reshape(
        right, (*right.shape[:-2], 1, *right.shape[-2:])
    )
    return reduce(terms, "add", (len(terms.shape) - 2,))


def _times_vector(matrix: Value, vector: Value, is_left: bool) -> Value:
    """A matrix times a vector as a sum, whose terms lie as the matrix does in memory."""
    along_rows, depth = is_left != is_swapped(matrix), vector.shape[-2 if is_left else -1]
    terms = (swapped(matrix) if is_swapped(matrix) else matrix) * reshape(
        vector, (*vector.shape[:-2], *((1, depth) if along_rows else (depth, 1)))
    )
    return reduce(terms, "add", (len(terms.shape) - (1 if along_rows else 2),))
