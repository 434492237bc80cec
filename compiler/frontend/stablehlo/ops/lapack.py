"""The calls of LAPACK that JAX writes for a CPU in `solve`, `inv`, `det` and `cholesky`.

With symbolic sizes, such a call also takes its results' shapes, which follow from the rest.
"""

from collections.abc import Sequence

from compiler.dtypes import INT32, INT64
from compiler.frontend.arrays.tracing import current, op
from compiler.frontend.stablehlo.ops.elementwise import imag, real
from compiler.frontend.stablehlo.ops.linear_algebra import cholesky, line, triangular_solve
from compiler.frontend.stablehlo.table import rule
from compiler.frontend.stablehlo.tensors import converted
from compiler.frontend.tensors import broadcast_to, positions_on, reshaped, scalar, select
from compiler.ir.sizes import smallest
from compiler.ir.value import Value

_TRANSPOSES = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}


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
    """The other triangle stays as it was."""
    size, lower = a.shape[-1], chr(uplo) == "L"
    factor, rows, columns = (
        cholesky(a, lower=lower),
        positions_on([size, 1], 0),
        positions_on([size], 0),
    )
    is_written = op("GreaterEqual" if lower else "LessEqual", rows, columns)
    return [select(is_written, factor, a), _info(op("Greater", real(_diagonal(factor)), 0))]


@rule(*_targets("getrf"))
def getrf(a: Value, *_: Value) -> list[Value]:
    """An LU factorisation with partial pivoting. Pivots count from 1."""
    *batch, height, width = a.shape
    steps = smallest(height, width)
    rows, columns = positions_on([height, 1], 0, INT64), positions_on([width], 0, INT64)

    def eliminate(at: Value, a: Value, pivots: Value) -> list[Value]:
        column, is_left = line(a, at, -1), op("GreaterEqual", rows, at)
        sizes = op("AddV2", op("Abs", real(column)), op("Abs", imag(column)))
        best = op("ArgMax", select(is_left, sizes, -1), axis=-2, keepdims=True)
        order = select(op("Equal", rows, at), best, select(op("Equal", rows, best), at, rows))
        a = op("TakeAlongAxis", a, order, axis=-2, mode="clip")
        row = line(a, at, -2)
        pivot = line(row, at, -1)
        ratios = op("Div", line(a, at, -1), select(op("Equal", pivot, 0), 1, pivot))
        reduced = select(op("Greater", columns, at), op("Sub", a, op("Mul", ratios, row)), a)
        a = select(op("Greater", rows, at), select(op("Equal", columns, at), ratios, reduced), a)
        chosen = converted(op("AddV2", reshaped(best, [*batch, 1]), 1), INT32)
        return [a, select(op("Equal", positions_on([steps], 0, INT64), at), chosen, pivots)]

    no_pivots = broadcast_to(scalar(0, INT32), [*batch, steps])
    a, pivots = current().builder.loop(steps, [a, no_pivots], eliminate)
    return [a, pivots, _info(op("NotEqual", _diagonal(a), 0))]


def _diagonal(a: Value) -> Value:
    return op("Diagonal", a, axis1=-2, axis2=-1)


def _info(is_sound: Value) -> Value:
    """LAPACK's status: 0, or the number of the first pivot that is not sound."""
    first = op("AddV2", op("ArgMin", is_sound, axis=-1, to=INT32), 1)
    return select(op("All", is_sound, axis=-1), 0, first)
