"""Variables, and the functions that a text defines."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.errors import ProgramError, quoted

UNBOUND = object()


class Scope:
    __slots__ = ("names", "outer")

    def __init__(self, names: dict[str, object], outer: "Scope | None" = None) -> None:
        self.names, self.outer = names, outer

    def find(self, name: str) -> object:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            scope = scope.outer
        return UNBOUND


@dataclass(frozen=True, eq=False)
class Closure:
    name: str
    tree: ast.FunctionDef | ast.Lambda
    defaults: dict[str, object]
    scope: Scope

    def bound(self, args: Sequence[object], keywords: Mapping[str, object]) -> Scope:
        """The scope of one call."""
        signature = self.tree.args
        ordered = [x.arg for x in (*signature.posonlyargs, *signature.args)]
        every = [*ordered, *(x.arg for x in signature.kwonlyargs)]
        names = dict(zip(ordered, args, strict=False))
        problem = None
        if signature.vararg:
            names[signature.vararg.arg] = tuple(args[len(ordered) :])
        elif len(args) > len(ordered):
            problem = f"was given {len(args)} arguments"
        for name in keywords.keys() - (set(every) - names.keys()):
            problem = (
                f"was given {name} twice" if name in names else f"has no argument {quoted(name)}"
            )
        names = self.defaults | names | dict(keywords)
        if missing := [name for name in every if name not in names]:
            problem = problem or f"needs its argument {missing[0]}"
        if problem:
            raise ProgramError(f"{self.name} {problem}; it takes ({', '.join(every)[:200]})")
        return Scope(names, self.scope)
