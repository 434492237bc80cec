"""Which of a text's lists grow at run time.

A list is made as one that grows from the start, so no name ever holds an old copy of it. Finding
that it must be, or what its items are, has the text traced again.
"""

import ast

from compiler.errors import ProgramError
from compiler.frontend.arrays.lists import GrowingList, ListLayout, Retrace
from compiler.frontend.arrays.sequences import PythonList
from compiler.frontend.expression.scopes import UNBOUND, Scope
from compiler.frontend.tracing import MustUnroll, current

CHANGING = ("append", "extend", "pop")


class Growth:
    """What the attempts at planning one text have found out about its lists."""

    def __init__(self) -> None:
        # The lists that grow, by the expression that makes them.
        self.layouts: dict[object, ListLayout] = {}
        # The candidates are the lists that have forced a loop or a branch to be unrolled. The
        # barred lists may never grow.
        self.candidates: set[object] = set()
        self.barred: set[object] = set()
        # The error that tracing with lists that grow has met. Once it is set, no list grows.
        self.failure: ProgramError | None = None

    def made(self, tree: ast.expr, items: PythonList, scope: Scope) -> object:
        """The list that an expression gives, or a list that grows in its place.

        Only a display, a comprehension, an operator or `list()` surely gives a list that is new.
        """
        is_call = isinstance(tree, ast.Call) and getattr(tree.func, "id", "") == "list"
        is_new = isinstance(tree, ast.List | ast.ListComp | ast.BinOp)
        if is_new or (is_call and scope.find("list") is UNBOUND):
            if tree in self.layouts:
                return GrowingList(items, self.layouts[tree])
            items.origin = None if tree in self.barred else tree
        return items

    def resizing(self, items: list[object]) -> None:
        """Called before a list changes its length.

        If that forces a loop to be unrolled and unrolling fails, the list may grow instead.
        """
        try:
            current().changing(getattr(items, "serial", -1), "a list")
        except MustUnroll:
            self.candidates.add(getattr(items, "origin", None))
            raise

    def foresee(self, loop: ast.stmt, scope: Scope) -> None:
        """Before a long loop is traced, decides that the lists which its text changes will grow."""
        lists = [scope.find(name) for name in changed_lists(loop)]
        if self._adds({x.origin for x in lists if isinstance(x, PythonList)}):
            raise Retrace

    def _adds(self, origins: set[object]) -> bool:
        new = set() if self.failure else origins - {None, *self.layouts}
        self.layouts |= {x: ListLayout() for x in new}
        return bool(new)

    def has_other_way(self, error: ProgramError) -> bool:
        """Whether tracing can be tried another way after this error, which it then prepares.

        First the candidates are made to grow. If that fails too, no list grows.
        """
        if self._adds(self.candidates):
            return True
        if not self.layouts:
            return False
        self.layouts, self.failure = {}, error
        return True


def changed_lists(tree: ast.AST) -> set[str]:
    """The names on which the code calls a method that changes a list, or does `+= [...]`."""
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
