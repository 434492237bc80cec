"""What Python's and NumPy's functions do with a list whose length only a run can tell."""

from collections.abc import Mapping, Sequence
from typing import Any

from compiler.dtypes import INT64
from compiler.errors import Failure, ProgramError
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.cells import Cell
from compiler.frontend.arrays.conversion import as_operand
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.sequences import contents
from compiler.frontend.expression import strict
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.table import FUNCTIONS, Function
from compiler.frontend.tensors import reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

_JOINING = ("stack", "vstack", "hstack", "concatenate", "column_stack")


def called(callee: object, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    """The result of a call that would take a traced list's items one by one, or else None."""
    if not (args and isinstance(items := args[0], TracedList) and isinstance(callee, Function)):
        return None
    others = args[1:]
    name = callee.name
    if name == "bool" and not others:
        return integers.is_below(0, items.size())
    if name in _JOINING:
        axes = [*others, *keywords.values()]
        if len(axes) > (name in ("stack", "concatenate")) or keywords.keys() - {"axis"}:
            raise ProgramError(f"{name} cannot join a list that grows in this way")
        return _joined(name, items, *map(contents, axes))
    if name not in ("sum", "max", "min") or callee is FUNCTIONS[f"np.{name}"] or keywords:
        return None
    rows = items.rows()
    if (name != "sum" and others) or (len(rows.shape) > 1 and callee is not strict.BUILTINS["sum"]):
        raise ProgramError(f"Python and NumPy disagree on this {name}: write np.{name}")
    if name != "sum":
        return items.as_item(strict.BUILTINS[name]([Cell(rows)], {}))
    if not items.holds_python_numbers:
        return strict.BUILTINS[name]([Cell(rows), *others], {})
    total = FUNCTIONS["np.sum"]([rows], {})
    if total.dtype is INT64:
        size = op("Abs", FUNCTIONS["np.sum"]([FUNCTIONS["np.astype"]([rows, "float64"], {})], {}))
        is_large = op("Greater", size, 2.0**62)
        total = current().builder.check(total, is_large, "a whole number outgrows int64")
    return ufuncs.add(as_operand(contents(others[0])) if others else 0, items.as_item(total))


def _joined(name: str, items: TracedList, axis: object = 0) -> Value:
    rows, is_empty = items.rows(), integers.is_below(items.size(), 1)
    cause = f"this raises ValueError: {name} needs at least one array"
    if is_empty is True:
        raise Failure(cause)
    if is_empty is not False:
        current().fail_if(is_empty, cause)
    (size, *shape), moved = rows.shape, FUNCTIONS["np.moveaxis"]
    if name == "concatenate" and not shape:
        raise ProgramError(f"{name} cannot join a list that grows in this way")
    if name == "stack":
        return moved([rows, 0, axis], {})  # type: ignore[no-any-return]
    if len(shape) < 2 and name in ("vstack", "column_stack"):
        rows = reshaped(rows, (size, *(shape or [1])))
        return rows if name == "vstack" else moved([rows, 0, 1], {})
    if not shape:
        return rows
    if not (isinstance(axis, int) and axis == 0) or (
        len(shape) > 1 and name in ("hstack", "column_stack")
    ):
        raise ProgramError("a list that grows is joined along its first axis: use np.stack")
    return reshaped(rows, (size * shape[0], *shape[1:]))
