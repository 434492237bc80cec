"""Triangular systems and Cholesky factors, as loops over rows."""

from compiler.dtypes import INT64
from compiler.frontend.arrays.tracing import current, op
from compiler.frontend.stablehlo.ops.elementwise import conj, real
from compiler.frontend.stablehlo.table import rule
from compiler.frontend.stablehlo.tensors import converted
from compiler.frontend.tensors import positions_on, reshaped, select, swapped
from compiler.ir.value import Value


def line(x: Value, at: Value, axis: int) -> Value:
    return op("GatherV2", x, reshaped(at, [1]), axis=axis, mode="clip")


@rule("triangular_solve", rounds=True)
def triangular_solve(
    a: Value, b: Value, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Value:
    a = conj(a) if transpose_a == "ADJOINT" else a
    if (transpose_a != "NO_TRANSPOSE") == left_side:
        a, lower = swapped(a), not lower
    b, size = b if left_side else swapped(b), a.shape[-1]
    rows, columns = positions_on([size, 1], 0, INT64), positions_on([size], 0, INT64)

    def substitute(trip: Value, x: Value) -> list[Value]:
        at = trip if lower else op("Sub", size - 1, trip)
        row = line(a, at, -2)
        solved = select(op("Less" if lower else "Greater", columns, at), row, 0)
        rest = op("Sub", line(b, at, -2), op("MatMul", solved, x))
        new = rest if unit_diagonal else op("Div", rest, line(row, at, -1))
        return [select(op("Equal", rows, at), new, x)]

    (x,) = current().builder.loop(size, [op("ZerosLike", b)], substitute)
    return x if left_side else swapped(x)


@rule("cholesky", rounds=True)
def cholesky(a: Value, *, lower: bool = False) -> Value:
    """The other triangle is 0. From a pivot that is not positive on, the factor is NaN."""
    a, size = a if lower else swapped(a), a.shape[-1]
    rows, columns = positions_on([size, 1], 0, INT64), positions_on([size], 0, INT64)

    def add_column(at: Value, factor: Value) -> list[Value]:
        done = op("MatMul", factor, swapped(conj(line(factor, at, -2))))
        column = op("Sub", line(a, at, -1), done)
        column = op("Div", column, converted(op("Sqrt", real(line(column, at, -2))), a.dtype))
        is_new = op("BitwiseAnd", op("Equal", columns, at), op("GreaterEqual", rows, at))
        return [select(is_new, column, factor)]

    (factor,) = current().builder.loop(size, [op("ZerosLike", a)], add_column)
    return factor if lower else swapped(factor)
