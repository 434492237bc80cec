"""Factorisations and determinants, by LAPACK in double precision, of well-conditioned matrices."""

import numpy as np
import scipy.linalg

from tests.reference.formats import part_of, widened
from tests.reference.registry import structured
from tests.reference.structured import Accumulated

# In epsilons of a result's largest element, for each of its rows.
_EPSILONS = 8


def _double(x):
    return widened(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def _near(value, dtype, rows):
    allowance = _EPSILONS * rows * abs(value).max(initial=0) + np.zeros(np.shape(value))
    return Accumulated(np.dtype(dtype), value, allowance)


@structured("Cholesky", "F C")
def cholesky(x):
    return _near(np.linalg.cholesky(_double(x)), x.dtype, len(x))


@structured("LuFactor", "F C")
def lu_factor(x):
    lu, pivots = scipy.linalg.lu_factor(_double(x))
    order = np.arange(len(x), dtype=np.int32)
    for row, other in enumerate(pivots):
        order[[row, other]] = order[[other, row]]
    return _near(lu, x.dtype, len(x)), pivots.astype(np.int32), order


@structured("MatrixTriangularSolve", "F C")
def triangular_solve(a, b, lower=True, adjoint=False, unit_diagonal=False):
    x = scipy.linalg.solve_triangular(_double(a), _double(b), 2 * adjoint, lower, unit_diagonal)
    return _near(x, a.dtype, len(a))


@structured("MatrixDeterminant", "F C")
def determinant(x):
    return _near(np.linalg.det(_double(x)), x.dtype, len(x))


@structured("LogMatrixDeterminant", "F C")
def log_determinant(x):
    sign, logarithm = np.linalg.slogdet(_double(x))
    return _near(sign, x.dtype, len(x)), _near(logarithm, part_of(x.dtype), len(x))
