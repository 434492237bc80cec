"""Which arrays NumPy would lay out in C order. Only of those is a `reshape` surely a view.

A new result takes the order of its operands, so it is in C order if none of those is transposed.
"""

from collections.abc import Iterable

from compiler.frontend.arrays.cells import Cell
from compiler.frontend.arrays.keys import parts_of
from compiler.frontend.arrays.untyped import is_number, is_operand, shape_of
from compiler.frontend.tracing import current
from compiler.ir.value import Value


def note_order(result: object, operands: Iterable[object]) -> None:
    """Records whether a new result is in C order, which `in_cell` later copies to its cell."""
    if isinstance(result, Value) and result.shape:
        is_row_major = len(result.shape) == 1 or all(map(_has_c_order, operands))
        (current().row_major.add if is_row_major else current().row_major.discard)(result)


def _has_c_order(x: object) -> bool:
    """Whether its strides fall from each axis to the next."""
    if isinstance(x, Cell):
        return x.is_row_major or x.is_in_c_order or len(x.get().shape) < 2
    if isinstance(x, list | tuple):
        return all(map(is_number, x))
    return not is_operand(x) or len(shape_of(x)) < 2 or x in current().row_major


def keeps_rows_whole(key: object) -> bool:
    """Whether indexing by integers and slices leaves a contiguous array contiguous."""
    parts = list(parts_of(key))
    while parts and is_operand(parts[0]):
        del parts[0]
    slices = [x for x in parts if x is not None]
    return all(
        x is ...
        or (isinstance(x, slice) and x.step is None and (not at or x.start is x.stop is None))
        for at, x in enumerate(slices)
    )
