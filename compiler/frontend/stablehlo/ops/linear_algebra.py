"""Triangular systems and factorisations, as ops and as the calls of LAPACK that JAX writes.

With symbolic sizes, such a call also takes its results' shapes, which follow from the rest.
"""

from collections.abc import Sequence

from compiler.dtypes import INT32
from compiler.frontend.stablehlo.ops.elementwise import conj, real
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.tensors import positions_on, select, swapped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

_TRANSPOSES = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}


@rule("triangular_solve", rounds=True)
def triangular_solve(
    a: Value, b: Value, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Value:
    a = conj(a) if transpose_a == "ADJOINT" else a
    if (transpose_a != "NO_TRANSPOSE") == left_side:
        a, lower = swapped(a), not lower
    b = b if left_side else swapped(b)
    x = op("MatrixTriangularSolve", a, b, lower=lower, unit_diagonal=unit_diagonal)
    return x if left_side else swapped(x)


@rule("cholesky", rounds=True)
def cholesky(a: Value, *, lower: bool = False) -> Value:
    return op("Cholesky", a) if lower else swapped(op("Cholesky", swapped(a)))


def _targets(routine: str) -> list[str]:
    return [f"@lapack_{dtype}{routine}_ffi" for dtype in "sdcz"]


@rule(*_targets("trsm"))
def trsm(
    a: Value,
    b: Value,
    *others: Value,
    side: int,
    uplo: int,
    trans_x: int,
    diag: int,
    indices_of_shape_operands: Sequence[int] = (),
) -> Value:
    if len(others) > len(indices_of_shape_operands):
        b = op("Mul", b, others[0])
    flags = {"left_side": chr(side) == "L", "lower": chr(uplo) == "L"}
    transpose = _TRANSPOSES[chr(trans_x)]
    return triangular_solve(a, b, unit_diagonal=chr(diag) == "U", transpose_a=transpose, **flags)


@rule(*_targets("potrf"))
def potrf(a: Value, *_: Value, uplo: int) -> list[Value]:
    """A Cholesky factorisation, which leaves the other triangle as it was."""
    size, lower = a.shape[-1], chr(uplo) == "L"
    factor = cholesky(a, lower=lower)
    rows, columns = positions_on([size, 1], 0), positions_on([size], 0)
    is_written = op("GreaterEqual" if lower else "LessEqual", rows, columns)
    return [select(is_written, factor, a), _info(op("Greater", real(_diagonal(factor)), 0))]


@rule(*_targets("getrf"))
def getrf(a: Value, *_: Value) -> list[Value]:
    """An LU factorisation with partial pivoting. Pivots count from 1."""
    lu, pivots, _order = current().builder.call_all("LuFactor", a)
    return [lu, op("AddV2", pivots, 1), _info(op("NotEqual", _diagonal(lu), 0))]


def _diagonal(a: Value) -> Value:
    return op("Diagonal", a, axis1=-2, axis2=-1)


def _info(is_valid: Value) -> Value:
    """LAPACK's status: 0, or the number of the first pivot that failed."""
    first = op("AddV2", op("ArgMin", is_valid, axis=-1, to=INT32), 1)
    return select(op("All", is_valid, axis=-1), 0, first)
