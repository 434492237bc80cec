"""Matrix products."""

from compiler.dtypes import NUMBER
from compiler.errors import ProgramError
from compiler.ir.tensor import Transposes, dot, reduce, reshape
from compiler.ir.value import Value, common_shape, const
from compiler.ops.attributes import Flag
from compiler.ops.table import op

# One tile this deep is too long a task, where a reduction can be split.
_DEEPEST_TILED = 1 << 24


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
    if depth > _DEEPEST_TILED and not all(transposes):
        return _as_reduction(left, right, transposes)
    return dot(left, right, transposes)


def _as_reduction(left: Value, right: Value, transposes: Transposes) -> Value:
    """Over terms laid out as [depth, rows, columns], or with the depth last or in the middle."""

    def with_axis(x: Value, place: int) -> Value:
        batch, matrix = x.shape[:-2], x.shape[-2:]
        return reshape(x, (*batch, *matrix[:place], 1, *matrix[place:]))

    a, b, depth = (2, 1, 0) if transposes.a else (1, 0, 2) if transposes.b else (2, 0, 1)
    terms = with_axis(left, a) * with_axis(right, b)
    return reduce(terms, "add", (len(terms.shape) - 3 + depth,))


def _times_vector(matrix: Value, vector: Value, depth: int, along_rows: bool) -> Value:
    terms = matrix * (_matrices(vector, 1, depth) if along_rows else _matrices(vector, depth, 1))
    return reduce(terms, "add", (len(terms.shape) - (1 if along_rows else 2),))


def _matrices(x: Value, rows: int, columns: int) -> Value:
    return reshape(x, (*x.shape[:-2], rows, columns))
