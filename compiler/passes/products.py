"""Rewrites of matrix products, before fusion."""

from collections.abc import Sequence

from compiler.ir.movement import is_swapped, swapped
from compiler.ir.rewrite import rewrite
from compiler.ir.tensor import matrices, reduce, reshape
from compiler.ir.value import Value, broadcast, common_shape

# One tile this deep is too long a task, where a reduction can be split.
DEEPEST_TILED = 1 << 24


def lower_products(outputs: Sequence[Value]) -> Sequence[Value]:
    return rewrite(outputs, lambda value: _untiled(value) if value.op == "dot" else None)


def _untiled(product: Value) -> Value | None:
    """With a size of 1 no element is used twice, so tiles gain nothing over a reduction."""
    left, right = map(matrices, product.args)
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if depth == 1:
        result = left * right
    elif columns == 1:
        result = _times_vector(left, right, is_left=True)
    elif rows == 1:
        result = _times_vector(right, left, is_left=False)
    elif depth > DEEPEST_TILED:
        terms = reshape(left, (*left.shape, 1)) * reshape(
            right, (*right.shape[:-2], 1, depth, columns)
        )
        result = reduce(terms, "add", (len(terms.shape) - 2,))
    else:
        return None
    batch = common_shape([left.shape[:-2], right.shape[:-2]])
    return broadcast(reshape(result, (*batch, rows, columns)), product.shape)


def _times_vector(matrix: Value, vector: Value, is_left: bool) -> Value:
    """The terms are laid out as the matrix is in memory, which decides how the sum is split."""
    along_rows, depth = is_left != is_swapped(matrix), vector.shape[-2 if is_left else -1]
    terms = (swapped(matrix) if is_swapped(matrix) else matrix) * reshape(
        vector, (*vector.shape[:-2], *((1, depth) if along_rows else (depth, 1)))
    )
    return reduce(terms, "add", (len(terms.shape) - (1 if along_rows else 2),))
