"""Which of a text's lists grow at run time, and what Python's and NumPy's functions do with those.

A list is made as one that grows from the start, so no name ever holds an old copy of it. Finding
that it must be, or what its items are, has the text traced again.
"""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.dtypes import INT64
from compiler.errors import Failure, ProgramError
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.cells import Cell
from compiler.frontend.arrays.conversion import as_operand
from compiler.frontend.arrays.lists import GrowingList, ListLayout, Retrace, TracedList
from compiler.frontend.arrays.sequences import PythonList, contents, items_of
from compiler.frontend.expression import strict
from compiler.frontend.expression.scopes import UNBOUND, Scope
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.table import FUNCTIONS, Function
from compiler.frontend.tensors import reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

CHANGING = ("append", "extend", "pop")
_JOINING = ("stack", "vstack", "hstack", "concatenate", "column_stack")


class Growth:
    """What the attempts at planning one text have found out about its lists."""

    def __init__(self) -> None:
        # By the expression that makes them, the lists that grow.
        self.layouts: dict[object, ListLayout] = {}
        # Those that a loop or a branch has been unrolled for, and those that may never grow.
        self.candidates: set[object] = set()
        self.barred: set[object] = set()
        # What has gone wrong with lists that grow, after which none does.
        self.failure: ProgramError | None = None

    def made(self, tree: ast.expr, items: PythonList, scope: Scope) -> object:
        """What an expression gives. Only these kinds surely give a list that nothing else holds."""
        is_call = isinstance(tree, ast.Call) and getattr(tree.func, "id", "") == "list"
        is_new = isinstance(tree, ast.List | ast.ListComp | ast.BinOp)
        if is_new or (is_call and scope.find("list") is UNBOUND):
            if tree in self.layouts:
                return GrowingList(items, self.layouts[tree])
            items.origin = None if tree in self.barred else tree
        return items

    def foresee(self, loop: ast.stmt, scope: Scope) -> None:
        """Before a long loop: the lists that its own text changes will grow."""
        lists = [scope.find(name) for name in changed_lists(loop)]
        if self._adds({x.origin for x in lists if isinstance(x, PythonList)}):
            raise Retrace

    def _adds(self, origins: set[object]) -> bool:
        new = set() if self.failure else origins - {None, *self.layouts}
        self.layouts |= {x: ListLayout() for x in new}
        return bool(new)

    def has_other_way(self, error: ProgramError) -> bool:
        """After an error: let lists grow that were unrolled, or else unroll those that grow."""
        if self._adds(self.candidates):
            return True
        if not self.layouts:
            return False
        self.layouts, self.failure = {}, error
        return True


def changed_lists(tree: ast.AST) -> set[str]:
    """The names that it calls a list's methods on, or adds a written list to."""
    names = set()
    for x in ast.walk(tree):
        match x:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=word)) if (
                word in CHANGING
            ):
                names.add(name)
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Add(), value=ast.List()):
                names.add(name)
    return names


def extend(owner: TracedList, items: object) -> None:
    for item in items_of(items):
        owner.append(item)


def method(owner: TracedList, name: str) -> Function:
    if name not in CHANGING:
        raise ProgramError(f"a list that grows has only the methods {', '.join(CHANGING)}")
    define: Any = (lambda items: extend(owner, items)) if name == "extend" else getattr(owner, name)
    return Function(name, define, elementwise=True, keeps_cells=True)


def called(callee: object, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    """For a function that would take a list's items one by one. None for any other."""
    if not (args and isinstance(items := args[0], TracedList) and isinstance(callee, Function)):
        return None
    others = args[1:]
    name = callee.name
    if name == "bool":
        return integers.is_below(0, items.size())
    if name in _JOINING:
        return _joined(
            name, items, *map(contents, others), **{k: contents(x) for k, x in keywords.items()}
        )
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


def _joined(name: str, items: TracedList, axis: object = 0, **others: object) -> Value:
    rows, is_empty = items.rows(), integers.is_below(items.size(), 1)
    cause = f"this raises ValueError: {name} needs at least one array"
    if is_empty is True:
        raise Failure(cause)
    if is_empty is not False:
        current().fail_if(is_empty, cause)
    (size, *shape), moved = rows.shape, FUNCTIONS["np.moveaxis"]
    if others or (name == "concatenate" and not shape):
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
