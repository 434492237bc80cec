"""Matrix products."""

import functools

from compiler.dtypes import NUMBER
from compiler.errors import ProgramError
from compiler.ir.movement import Coordinate, permute
from compiler.ir.tensor import dot, reduce, reshape
from compiler.ir.value import Value, common_shape, const
from compiler.ops.attributes import Flag
from compiler.ops.complex import conj
from compiler.ops.table import op

# One tile this deep is too long a task, where a reduction can be split.
_DEEPEST_TILED = 1 << 24

product_op = functools.partial(op, max_ulps=None, elementwise=False, rounds_operands=True)


@product_op("MatMul", NUMBER, aliases=("Dot",))
def matmul(a: Value, b: Value, *, transpose_a: Flag = False, transpose_b: Flag = False) -> Value:
    """The matrix product, with vectors and batches as NumPy's @."""
    if not a.shape or not b.shape:
        raise ProgramError("MatMul needs vectors or matrices: to multiply by a scalar use Mul")
    # A vector is one row on the left and one column on the right, and has no transpose.
    left = _swapped(a, transpose_a) if len(a.shape) > 1 else reshape(a, (1, a.size))
    right = _swapped(b, transpose_b) if len(b.shape) > 1 else reshape(b, (b.size, 1))
    (rows, depth), (other_depth, columns) = left.shape[-2:], right.shape[-2:]
    if depth != other_depth:
        raise ProgramError(
            f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}: "
            f"the sizes to sum over are {depth} and {other_depth}"
        )
    batch = common_shape([left.shape[:-2], right.shape[:-2]])
    shape = batch + (rows,) * (len(a.shape) > 1) + (columns,) * (len(b.shape) > 1)
    if 0 in (*shape, depth):
        return const(0, a.dtype, shape)
    if len(right.shape) == 2 and not _is_swapped(left):
        left = reshape(left, (left.size // depth, depth))
    return reshape(_product(left, right), shape)


@product_op("BatchMatMulV2", NUMBER, aliases=("BatchMatMul",))
def batch_matmul(
    x: Value,
    y: Value,
    *,
    adj_x: Flag = False,
    adj_y: Flag = False,
    transpose_a: Flag = False,
    transpose_b: Flag = False,
) -> Value:
    """MatMul, where adj_x and adj_y take an operand's conjugate transpose."""
    if (adj_x and transpose_a) or (adj_y and transpose_b):
        raise ProgramError("an operand cannot be both adjoint and transposed")
    x = conj(x) if adj_x and x.dtype.kind == "complex" else x
    y = conj(y) if adj_y and y.dtype.kind == "complex" else y
    return matmul(x, y, transpose_a=adj_x or transpose_a, transpose_b=adj_y or transpose_b)


def _product(left: Value, right: Value) -> Value:
    """With a size of 1 no element is used twice, so tiles gain nothing over a reduction."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if depth == 1:
        return left * right
    if columns == 1:
        return _times_vector(left, right, is_left=True)
    if rows == 1:
        return _times_vector(right, left, is_left=False)
    if depth > _DEEPEST_TILED:
        terms = reshape(left, (*left.shape, 1)) * reshape(
            right, (*right.shape[:-2], 1, depth, columns)
        )
        return reduce(terms, "add", (len(terms.shape) - 2,))
    return dot(left, right)


def _times_vector(matrix: Value, vector: Value, is_left: bool) -> Value:
    """The terms are laid out as the matrix is in memory, which decides how the sum is split."""
    along_rows = is_left != _is_swapped(matrix)
    matrix, depth = _swapped(matrix, _is_swapped(matrix)), vector.shape[-2 if is_left else -1]
    terms = matrix * reshape(
        vector, (*vector.shape[:-2], *((1, depth) if along_rows else (depth, 1)))
    )
    return reduce(terms, "add", (len(terms.shape) - (1 if along_rows else 2),))


def _swapped(x: Value, wanted: bool) -> Value:
    """`x` with its last two axes exchanged."""
    if not wanted:
        return x
    return x.args[0] if _is_swapped(x) else permute(x, _swapping(len(x.shape)))


def _is_swapped(x: Value) -> bool:
    order = _swapping(len(x.shape))
    return (
        x.op == "view"
        and x.attr.coordinates == tuple(map(Coordinate.along, order))
        and x.shape == tuple(x.args[0].shape[axis] for axis in order)
    )


def _swapping(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]
