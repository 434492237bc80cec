"""Factorisations and solvers. Pivots count from 1, and `info` is a failed step's number, or 0.

Determinants and `solve` also give factors, for their gradients alone. PyTorch factors the matrix or
its transpose, as the layout suits it, so we leave those out.
"""

from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np, tf


@helper
def adjoint_of(x: Tensor) -> Tensor:
    return np.conj(x.mT)


@helper
def diagonal_of(x: Tensor) -> Tensor:
    return np.diagonal(x, 0, -2, -1)


@helper
def first_failure(has_failed: Tensor) -> Tensor:
    steps = np.sum(np.cumsum(has_failed, -1) == 0, -1)
    return np.where(steps < has_failed.shape[-1], steps + 1, 0)


@implements("linalg_cholesky_ex")
def cholesky_factor(x: Tensor, upper: bool) -> Tensor:
    lower = tf.Cholesky(adjoint_of(x) if upper else x)
    return adjoint_of(lower) if upper else lower, first_failure(~(diagonal_of(lower).real > 0))


@implements("cholesky")
def checked_cholesky_factor(x: Tensor, upper: bool) -> Tensor:
    factor, info = cholesky_factor(x, upper)
    assert np.all(info == 0), "the matrix is not positive-definite"
    return factor


@implements("cholesky_solve")
def solved_by_cholesky(x: Tensor, input2: Tensor, upper: bool) -> Tensor:
    lower = adjoint_of(input2) if upper else input2
    return tf.MatrixTriangularSolve(lower, tf.MatrixTriangularSolve(lower, x), adjoint=True)


@implements("cholesky_inverse")
def inverse_by_cholesky(x: Tensor, upper: bool) -> Tensor:
    assert np.all(diagonal_of(x) != 0), "the factor has a zero on its diagonal"
    return solved_by_cholesky(np.eye(x.shape[-1], dtype=x.dtype), x, upper)


@implements("linalg_solve_triangular")
def solved_triangular(x: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    if left:
        return tf.MatrixTriangularSolve(x, B, lower=not upper, unit_diagonal=unitriangular)
    return tf.MatrixTriangularSolve(x.mT, B.mT, lower=upper, unit_diagonal=unitriangular).mT


@implements("triangular_solve")
def solved_with_matrix(
    x: Tensor, A: Tensor, upper: bool, transpose: bool, unitriangular: bool, shape: Sizes
) -> Tensor:
    solution = solved_triangular(
        A.mT if transpose else A, x, upper != transpose, True, unitriangular
    )
    return solution, np.broadcast_to(A, [*shape[:-2], *A.shape[-2:]])


@implements("linalg_lu_factor_ex")
def lu_factors(x: Tensor) -> Tensor:
    lu, pivots, _ = tf.LuFactor(x)
    return lu, pivots + 1, first_failure(diagonal_of(lu) == 0)


@helper
def row_order(pivots: Tensor, rows: int) -> Tensor:
    """The order of the rows after each has been exchanged with its pivot."""
    places = np.arange(rows, dtype=np.int64)
    order = np.broadcast_to(places, [*pivots.shape[:-1], rows]).copy()
    for step in range(pivots.shape[-1]):
        other = pivots[..., step, None].astype(np.int64) - 1
        sources = np.where(places == step, other, np.where(places == other, step, places))
        order = np.take_along_axis(order, sources, -1)
    return order


@helper
def unpacked_by_order(lu: Tensor, order: Tensor) -> Tensor:
    rows, steps = lu.shape[-2], min(lu.shape[-2], lu.shape[-1])
    permutation = (np.arange(rows)[:, None] == order[..., None, :]).astype(lu.dtype)
    lower = np.tril(lu[..., :steps], -1) + np.eye(rows, steps, dtype=lu.dtype)
    return permutation, lower, np.triu(lu[..., :steps, :])


@implements("lu_unpack")
def unpacked(x: Tensor, LU_pivots: Tensor) -> Tensor:
    return unpacked_by_order(x, row_order(LU_pivots, x.shape[-2]))


@implements("linalg_lu")
def lu_unpacked(x: Tensor) -> Tensor:
    lu, _, order = tf.LuFactor(x)
    return unpacked_by_order(lu, order)


@helper
def solved_by_order(lu: Tensor, order: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    """A system on the right is the adjoint of one on the left."""
    b = b if left else adjoint_of(b)
    b, order = np.broadcast_arrays(b, order[..., None])
    if adjoint == left:
        y = tf.MatrixTriangularSolve(lu, b, lower=False, adjoint=True)
        y = tf.MatrixTriangularSolve(lu, y, adjoint=True, unit_diagonal=True)
        x = np.take_along_axis(y, np.argsort(order, -2), -2)
    else:
        y = tf.MatrixTriangularSolve(lu, np.take_along_axis(b, order, -2), unit_diagonal=True)
        x = tf.MatrixTriangularSolve(lu, y, lower=False)
    return x if left else adjoint_of(x)


@implements("linalg_lu_solve")
def solved_by_lu(x: Tensor, pivots: Tensor, B: Tensor, left: bool, adjoint: bool) -> Tensor:
    return solved_by_order(x, row_order(pivots, x.shape[-2]), B, left, adjoint)


@implements("_linalg_solve_ex")
def solved(x: Tensor, B: Tensor, left: bool, shape: Sizes) -> Tensor:
    """`B` may be a batch of vectors."""
    is_vector = B.ndim == 1 or (B.ndim == x.ndim - 1 and B.shape == x.shape[:-1])
    lu, _, order = tf.LuFactor(x)
    solution = solved_by_order(lu, order, B[..., None] if is_vector else B, left, False)
    return solution.reshape(shape), None, None, lu_factors(x)[2]


@implements("linalg_inv_ex")
def inverted(x: Tensor) -> Tensor:
    lu, _, order = tf.LuFactor(x)
    identity = np.eye(x.shape[-1], dtype=x.dtype)
    return solved_by_order(lu, order, identity, True, False), lu_factors(x)[2]


@implements("_linalg_det")
def determinant_of(x: Tensor) -> Tensor:
    return tf.MatrixDeterminant(x), None, None


@implements("_linalg_slogdet")
def signed_log_determinant(x: Tensor) -> Tensor:
    return *tf.LogMatrixDeterminant(x), None, None
