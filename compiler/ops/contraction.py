"""Matrix products."""

from compiler.dtypes import NUMBER
from compiler.errors import ProgramError
from compiler.ir.tensor import Transposes, dot, reduce, reshape
from compiler.ir.value import Value, common_shape, const
from compiler.ops.attributes import Flag
from compiler.ops.table import op


@op("MatMul", NUMBER, aliases=("Dot", "BatchMatMulV2"), max_ulps=None, elementwise=False)
def matmul(a: Value, b: Value, *, transpose_a: Flag = False, transpose_b: Flag = False) -> Value:
    """The matrix product, with vectors and batches as NumPy's @."""
    if not a.shape or not b.shape:
        raise ProgramError("MatMul needs vectors or matrices: to multiply by a scalar use Mul")
    # A vector is one row on the left and one column on the right, and has no transpose.
    transposes = Transposes(transpose_a and len(a.shape) > 1, transpose_b and len(b.shape) > 1)
    left = a if len(a.shape) > 1 else reshape(a, (1, a.size))
    right = b if len(b.shape) > 1 else reshape(b, (b.size, 1))
    rows, depth = left.shape[:-3:-1] if transposes.a else left.shape[-2:]
    other_depth, columns = right.shape[:-3:-1] if transposes.b else right.shape[-2:]
    if depth != other_depth:
        raise ProgramError(
            f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}: "
            f"the sizes to sum over are {depth} and {other_depth}"
        )
    batch = common_shape([left.shape[:-2], right.shape[:-2]])
    shape = batch + (rows,) * (len(a.shape) > 1) + (columns,) * (len(b.shape) > 1)
    if 0 in (*shape, depth):
        return const(0, a.dtype, shape)
    if len(right.shape) == 2 and not transposes.a:
        rows = left.size // depth
        left = reshape(left, (rows, depth))
    return reshape(_product(left, right, transposes, rows, depth, columns), shape)


def _product(
    left: Value, right: Value, transposes: Transposes, rows: int, depth: int, columns: int
) -> Value:
    """With a size of 1 no element is used twice, so tiles gain nothing over a reduction."""
    if depth == 1:
        return _matrices(left, rows, 1) * _matrices(right, 1, columns)
    if columns == 1:
        return _times_vector(left, right, depth, along_rows=not transposes.a)
    if rows == 1:
        return _times_vector(right, left, depth, along_rows=transposes.b)
    return dot(left, right, transposes)


def _times_vector(matrix: Value, vector: Value, depth: int, along_rows: bool) -> Value:
    terms = matrix * (_matrices(vector, 1, depth) if along_rows else _matrices(vector, depth, 1))
    return reduce(terms, "add", (len(terms.shape) - (1 if along_rows else 2),))


def _matrices(x: Value, rows: int, columns: int) -> Value:
    return reshape(x, (*x.shape[:-2], rows, columns))
