"""Factorisations, triangular systems and determinants, of the matrices in the last two axes."""

import functools

from compiler.dtypes import COMPLEX, FLOAT, INT32
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import Coordinate, iota, reverse, swapped, view
from compiler.ir.hlo.tensor import cast, reduce
from compiler.ir.machine import conjugate, eq, make_complex, ne, parts_of, select
from compiler.ir.sizes import smallest
from compiler.ir.value import Value, broadcast, common_shape, const
from compiler.math.exp import exp
from compiler.math.linear_algebra.cholesky import lower_factor
from compiler.math.linear_algebra.loops import for_each_matrix
from compiler.math.linear_algebra.lu import factors
from compiler.math.linear_algebra.triangular import solved
from compiler.math.log import log
from compiler.ops.attributes import Flag
from compiler.ops.table import op

matrix_op = functools.partial(op, dtypes=FLOAT | COMPLEX, max_ulps=None, elementwise=False)

# The pivots' product did not overflow or underflow on the way if it is this many epsilons or fewer
# from the value that logarithms give.
_AGREEING_EPSILONS = 4096


def check_square(x: Value) -> None:
    if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
        raise ProgramError(f"the last two axes must be square matrices, not shape {list(x.shape)}")


@matrix_op("Cholesky")
def cholesky(input: Value) -> Value:
    """The lower triangular L for which L @ L.conj().T is the input, of which only the lower
    triangle is read. From a pivot that is not positive on, its columns are NaN."""
    check_square(input)
    return for_each_matrix(lambda a: [lower_factor(a)], input)[0] if input.size else input


@matrix_op("LuFactor")
def lu_factor(input: Value) -> tuple[Value, ...]:
    """L and U in one matrix, without L's unit diagonal; the row that partial pivoting exchanged
    each row with; and the order of the input's rows that L @ U has."""
    if len(input.shape) < 2:
        raise ProgramError(f"LuFactor takes matrices, not shape {list(input.shape)}")
    if input.size:
        return for_each_matrix(factors, input)
    *batch, height, width = input.shape
    order = broadcast(iota((height,), 0, INT32), (*batch, height))
    return input, const(0, INT32, (*batch, smallest(height, width))), order


@matrix_op("MatrixTriangularSolve")
def triangular_solve(
    matrix: Value,
    rhs: Value,
    *,
    lower: Flag = True,
    adjoint: Flag = False,
    unit_diagonal: Flag = False,
) -> Value:
    """The x for which matrix @ x is rhs, from one triangle of the matrix or of its conjugate
    transpose. Batches broadcast. A zero on the diagonal gives infinities or NaN."""
    check_square(matrix)
    if len(rhs.shape) < 2 or rhs.shape[-2] != matrix.shape[-1]:
        raise ProgramError(
            f"a right-hand side of shape {list(rhs.shape)} does not fit {list(matrix.shape)}"
        )
    if adjoint:
        matrix, lower = conjugate(swapped(matrix)), not lower
    batch = common_shape([matrix.shape[:-2], rhs.shape[:-2]])
    matrix, rhs = (broadcast(x, (*batch, *x.shape[-2:])) for x in (matrix, rhs))

    def solve(a: Value, b: Value) -> list[Value]:
        if lower:
            return [solved(a, b, unit_diagonal)]
        return [reverse(solved(reverse(a, (0, 1)), reverse(b, (0,)), unit_diagonal), (0,))]

    return for_each_matrix(solve, matrix, rhs)[0] if rhs.size else rhs


def _signed_pivots(x: Value) -> Value:
    """U's diagonal, negated wherever rows were exchanged. Its product is the determinant."""
    check_square(x)
    lu, pivots, _ = lu_factor(x)
    last = len(pivots.shape) - 1
    diagonal = view(lu, pivots.shape, [Coordinate.along(at) for at in (*range(last), last, last)])
    return select(ne(pivots, iota(pivots.shape, last, INT32)), -diagonal, diagonal)


def _sign_and_log(pivots: Value) -> tuple[Value, Value]:
    sizes, axes = abs(pivots), (len(pivots.shape) - 1,)
    if pivots.dtype.kind == "complex":
        signs = make_complex(*(x / sizes for x in parts_of(pivots)))
    else:
        signs = select(pivots < 0, const(-1, pivots.dtype), 1)
    is_singular = eq(reduce(sizes, "min", axes), 0)
    return select(is_singular, 0, reduce(signs, "mul", axes)), reduce(log(sizes), "add", axes)


@matrix_op("LogMatrixDeterminant")
def log_determinant(input: Value) -> tuple[Value, Value]:
    """The determinant's sign, and the logarithm of its magnitude: 0 and -inf if it is singular."""
    return _sign_and_log(_signed_pivots(input))


@matrix_op("MatrixDeterminant")
def determinant(input: Value) -> Value:
    """The determinant, which overflows only if its own value does."""
    pivots = _signed_pivots(input)
    sign, logarithm = _sign_and_log(pivots)
    size = exp(logarithm)
    product, from_logs = (
        reduce(pivots, "mul", (len(pivots.shape) - 1,)),
        sign * cast(size, sign.dtype),
    )
    tolerance = _AGREEING_EPSILONS * size.dtype.epsilon
    return select(abs(product - from_logs) < size * tolerance, product, from_logs)
