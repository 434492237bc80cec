"""The solvers, determinants and factorisations of `np.linalg` and `scipy.linalg`."""

from collections.abc import Sequence

from compiler.dtypes import COMPLEX128, FLOAT32, FLOAT64, HALF, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import Array, Flag, choice, known_int
from compiler.frontend.arrays.promotion import inexact, promote, result_type
from compiler.frontend.builder import implicit_cast
from compiler.frontend.functions.table import function
from compiler.frontend.tensors import broadcast_to, positions_on, reshaped, swapped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value, common_shape
from compiler.ops.linear_algebra import check_square

_SINGULAR = "the matrix is singular"
_NOT_DEFINITE = "the matrix is not positive definite"
_NOT_FINITE = "an array holds an infinity or a NaN, which check_finite refuses"


def _as_doubles(*arrays: Value) -> tuple[DType, list[Value]]:
    """The result's dtype, and the arrays in double precision, which NumPy computes in.

    The result is in single precision only if all the operands are.
    """
    if half := next((x.dtype for x in arrays if x.dtype in HALF), None):
        raise ProgramError(f"np.linalg does not take {half}: convert it with astype(np.float32)")
    dtype = result_type([inexact(x) for x in arrays])
    return dtype, [
        implicit_cast(x, COMPLEX128 if dtype.kind == "complex" else FLOAT64) for x in arrays
    ]


def _as_lapack_dtype(arrays: Sequence[Value], check_finite: bool) -> list[Value]:
    """The arrays in the narrowest of LAPACK's dtypes that holds them all, as in SciPy."""
    dtype = FLOAT32
    for x in arrays:
        dtype = promote(dtype, x.dtype)
    converted = [implicit_cast(x, dtype) for x in arrays]
    for x in converted if check_finite else ():
        for part in [op("Real", x), op("Imag", x)] if dtype.kind == "complex" else [x]:
            _fail_unless(op("IsFinite", part), _NOT_FINITE)
    return converted


def _fail_unless(holds: Value, cause: str) -> None:
    current().fail_if(op("LogicalNot", op("All", holds)), cause)


def _diagonal(a: Value) -> Value:
    return op("Diagonal", a, axis1=-2, axis2=-1)


def _as_columns(b: Value) -> Value:
    return reshaped(b, (b.size, 1)) if len(b.shape) == 1 else b


def _like(x: Value, b: Value) -> Value:
    """The solution `x`, as a vector if the right-hand side `b` is one."""
    return reshaped(x, x.shape[:-1]) if len(b.shape) == 1 else x


def _solved(a: Value, b: Value | None) -> Value:
    """The solution of `a @ x = b` or, with no `b`, the inverse of `a`."""
    check_square(a)
    size = a.shape[-1]
    if b is not None and (not b.shape or _as_columns(b).shape[-2] != size):
        raise ProgramError(
            f"a right-hand side of shape {list(b.shape)} does not fit {list(a.shape)}"
        )
    lu, _, order = current().builder.call_all("LuFactor", a)
    _fail_unless(op("NotEqual", _diagonal(lu), 0), _SINGULAR)
    order = reshaped(order, (*order.shape, 1))
    if b is None:
        x = implicit_cast(op("Equal", order, positions_on([size], 0, order.dtype)), a.dtype)
    else:
        x = _as_columns(b)
        batch = common_shape([a.shape[:-2], x.shape[:-2]])
        x, order = (broadcast_to(y, (*batch, *y.shape[-2:])) for y in (x, order))
        x = op("TakeAlongAxis", x, order, axis=-2, mode="clip")
    x = op("MatrixTriangularSolve", lu, x, unit_diagonal=True)
    x = op("MatrixTriangularSolve", lu, x, lower=False)
    return x if b is None else _like(x, b)


def _cholesky(a: Value, upper: bool) -> Value:
    check_square(a)
    factor = op("Cholesky", swapped(a) if upper else a)
    _fail_unless(op("Equal", _diagonal(factor), _diagonal(factor)), _NOT_DEFINITE)
    return swapped(factor) if upper else factor


@function("np.linalg.solve")
def solve(a: Array, b: Array) -> Value:
    dtype, (a, b) = _as_doubles(a, b)
    return implicit_cast(_solved(a, b), dtype)


@function("np.linalg.inv")
def inv(a: Array) -> Value:
    dtype, (a,) = _as_doubles(a)
    return implicit_cast(_solved(a, None), dtype)


@function("np.linalg.det")
def det(a: Array) -> Value:
    dtype, (a,) = _as_doubles(a)
    return implicit_cast(op("MatrixDeterminant", a), dtype)


@function("np.linalg.slogdet")
def slogdet(a: Array) -> tuple[Value, Value]:
    dtype, (a,) = _as_doubles(a)
    sign, logarithm = current().builder.call_all("LogMatrixDeterminant", a)
    return implicit_cast(sign, dtype), implicit_cast(logarithm, dtype.part)


@function("np.linalg.cholesky")
def cholesky(a: Array, *, upper: Flag = False) -> Value:
    dtype, (a,) = _as_doubles(a)
    return implicit_cast(_cholesky(a, upper), dtype)


@function("scipy.linalg.cholesky")
def scipy_cholesky(
    a: Array, lower: Flag = False, overwrite_a: Flag = False, check_finite: Flag = True
) -> Value:
    return _cholesky(_as_lapack_dtype([a], check_finite)[0], upper=not lower)


@function("scipy.linalg.solve_triangular")
def solve_triangular(
    a: Array,
    b: Array,
    trans: object = 0,
    lower: Flag = False,
    unit_diagonal: Flag = False,
    overwrite_b: Flag = False,
    check_finite: Flag = True,
) -> Value:
    if not isinstance(trans, str):
        trans = {0: "N", 1: "T", 2: "C"}.get(int(known_int(trans, "solve_triangular's trans")), "")
    trans = choice(trans, "solve_triangular's trans", "N", "T", "C")
    a, b = _as_lapack_dtype([a, b], check_finite)
    check_square(a)
    if not unit_diagonal and b.size:
        _fail_unless(op("NotEqual", _diagonal(a), 0), _SINGULAR)
    if trans == "T":
        a, lower = swapped(a), not lower
    options = {"lower": lower, "adjoint": trans == "C", "unit_diagonal": unit_diagonal}
    return _like(op("MatrixTriangularSolve", a, _as_columns(b), **options), b)
