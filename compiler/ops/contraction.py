"""Matrix products."""

import functools

from compiler.dtypes import NUMBER
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import is_swapped, swapped
from compiler.ir.hlo.tensor import dot, reshape
from compiler.ir.value import Value, common_shape, const
from compiler.ops.attributes import Flag
from compiler.ops.complex import conj
from compiler.ops.table import op

product_op = functools.partial(op, max_ulps=None, elementwise=False, rounds_operands=True)


@product_op("MatMul", NUMBER, aliases=("Dot",))
def matmul(a: Value, b: Value, *, transpose_a: Flag = False, transpose_b: Flag = False) -> Value:
    """The matrix product, with vectors and batches as NumPy's @."""
    if not a.shape or not b.shape:
        raise ProgramError("MatMul needs vectors or matrices: to multiply by a scalar use Mul")
    # A vector is one row on the left and one column on the right, and has no transpose.
    left = reshape(a, (1, a.size)) if len(a.shape) == 1 else swapped(a) if transpose_a else a
    right = reshape(b, (b.size, 1)) if len(b.shape) == 1 else swapped(b) if transpose_b else b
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
    if len(right.shape) == 2 and not is_swapped(left):
        left = reshape(left, (left.size // depth, depth))
    return reshape(dot(left, right), shape)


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
