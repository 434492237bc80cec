"""A function's code again, with each loop, branch and call asking a `Site` what to do.

    while error > limit:               if site.compiles_loop():
        ...                                if site.binds("error"): error = site.value("error")
                                       else:
                                           with site.unrolled():
                                               while error > limit: ...

A site that cannot compile its statement lets Python run it, so the function behaves as it did.
The sites are constants of the new code, which has the names, the file and the lines of the old.
"""

import ast
import copy
import threading
import types
from typing import Any

from compiler.frontend.expression.free_names import stored_names
from kernelmill.jit.control_flow.definitions import (
    Definition,
    FunctionTree,
    compiled,
    definition_of,
    own_nodes,
)
from kernelmill.jit.control_flow.expressions import FOLDS
from kernelmill.jit.control_flow.lists import rebound_lists
from kernelmill.jit.control_flow.sites import MIDDLE, Site

_MOST_REMEMBERED = 1024
# The old code and the new, by the old one's id. Two codes from different files may compare equal.
_remembered: dict[int, tuple[types.CodeType, types.CodeType]] = {}
_lock = threading.Lock()


def rewritten_code(function: types.FunctionType) -> types.CodeType:
    """The function's code, rewritten. It is left as it is if it has no source, or has been."""
    code = function.__code__
    if Site.definition_of(code):
        return code
    with _lock:
        if id(code) not in _remembered:
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            definition = definition_of(code, function.__globals__)
            _remembered[id(code)] = code, _rewritten(definition, code) if definition else code
        return _remembered[id(code)][1]


def rewritten(function: types.FunctionType) -> types.FunctionType:
    """The function with its code rewritten, sharing its globals and its closure."""
    if (code := rewritten_code(function)) is function.__code__:
        return function
    new = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _rewritten(definition: Definition, code: types.CodeType) -> types.CodeType:
    sites: dict[str, Site] = {}
    try:
        new = compiled(_Rewriter(definition, sites).function(), code)
    except (SyntaxError, RecursionError):  # Python has limits on nesting, which this adds to.
        return code
    return _with_sites(new, sites) if new.co_freevars == code.co_freevars else code


def _with_sites(code: types.CodeType, sites: dict[str, Site]) -> types.CodeType:
    def constant(x: object) -> object:
        if isinstance(x, types.CodeType):
            return _with_sites(x, sites)
        return sites.get(x, x) if isinstance(x, str) else x

    return code.replace(co_consts=tuple(map(constant, code.co_consts)))


class _Rewriter:
    """Makes a new tree. The sites keep the nodes of the old one."""

    def __init__(self, definition: Definition, sites: dict[str, Site]) -> None:
        self._definition, self._sites = definition, sites
        self._own = self._site(definition.tree)

    def _site(self, tree: ast.stmt | ast.expr, is_test: bool = False) -> "_Calls":
        key = f"\0site {len(self._sites)}"
        self._sites[key] = Site(self._definition, tree, is_test)
        return _Calls(key, tree)

    def function(self) -> Any:
        old = self._definition.tree
        new = copy.copy(old)
        if isinstance(old, ast.Lambda):
            new.body = self._own("same", self._new(old.body))
        else:
            # This call does nothing, but its site lets `Site.definition_of` recognise the code.
            mark = ast.copy_location(ast.Expr(self._own("same", ast.Constant(None))), old)
            at = ast.get_docstring(old, clean=False) is not None
            new.body = [*old.body[:at], mark, *map(self._new, old.body[at:])]
        return new

    def _new(self, tree: Any, is_test: bool = False) -> Any:
        """The tree, rewritten. `is_test` says that only its truth matters, and not its value."""
        if isinstance(tree, list):
            return [self._new(item) for item in tree]
        if not isinstance(tree, ast.AST) or isinstance(
            tree, ast.ClassDef | ast.AsyncFunctionDef | ast.pattern
        ):
            return tree
        if isinstance(tree, FunctionTree):
            inner = Definition(tree, self._definition.file, self._definition)
            return _Rewriter(inner, self._sites).function()
        match tree:
            case ast.BoolOp(op=word, values=[first, *others]):
                rest = others[0] if len(others) == 1 else _located(tree, ast.BoolOp(word, others))
                site = self._site(_located(tree, ast.BoolOp(word, [first, rest])), is_test)
                plain = ast.BoolOp(word, [site("taken"), self._new(rest, is_test)])
                return site.choice(self._new(first, is_test), plain)
            case ast.Compare(ops=[symbol, *symbols], comparators=[middle, *others]) if others:
                rest = _located(
                    tree, ast.Compare(_located(tree, ast.Name(MIDDLE, ast.Load())), symbols, others)
                )
                site = self._site(_located(tree, ast.BoolOp(ast.And(), [tree, rest])), is_test)
                first = ast.Compare(
                    self._new(tree.left), [symbol], [site("keep_middle", self._new(middle))]
                )
                plain = ast.BoolOp(ast.And(), [site("taken"), self._new(rest, is_test)])
                return site.choice(_located(tree, first), plain)
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as symbol], comparators=[other]):
                sides, calls = self._new([tree.left, other]), _Calls(self._own.key, tree)
                same = calls("identical", *sides)
                return same if isinstance(symbol, ast.Is) else calls("negated", same)
            case ast.Name(id=name) if name == MIDDLE:
                return _Calls(self._own.key, tree)("middle")
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                site = self._site(tree, is_test)
                chosen = ast.IfExp(
                    site("taken"), *[self._new(x, is_test) for x in (then, otherwise)]
                )
                return site.choice(self._new(test, is_test=True), chosen)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _Calls(self._own.key, tree)("negated", self._new(operand, is_test=True))
        new: Any = copy.copy(tree)
        for field, value in ast.iter_fields(tree):
            setattr(new, field, self._new(value, is_test=field == "test"))
        match tree:
            case ast.Call(func=ast.Name(id=name), args=[ast.GeneratorExp()], keywords=[]) if (
                name in FOLDS
            ):
                site = self._site(tree)
                return _located(tree, ast.IfExp(site("compiles_fold"), site("taken"), new))
            case ast.Call():
                new.func = _Calls(self._own.key, tree.func)("callee", new.func)
            case ast.If() | ast.Assert():
                site = self._site(tree)
                takes, new.test = site("takes", new.test), site("taken")
                return _located(tree, ast.If(takes, site.bindings(self._definition), [new]))
            case ast.For() | ast.While():
                site = self._site(tree)
                new.body.insert(0, _located(tree, ast.Expr(site("trip"))))
                plain = _located(tree, ast.With([ast.withitem(site("unrolled"))], [new]))
                return _located(
                    tree, ast.If(site("compiles_loop"), site.bindings(self._definition), [plain])
                )
        return new


class _Calls:
    """Writes the calls of a site's methods, at the place of a tree."""

    def __init__(self, key: str, tree: ast.stmt | ast.expr) -> None:
        self.key, self._tree = key, tree

    def __call__(self, method: str, *args: ast.expr) -> ast.expr:
        call = ast.Call(ast.Attribute(ast.Constant(self.key), method, ast.Load()), [*args], [])
        # Python reports a method's call at the line where its attribute ends, so these nodes get no
        # extent. Errors then name the tree's first line.
        for node in (call, call.func, call.func.value):  # type: ignore[attr-defined]
            node.lineno = node.end_lineno = self._tree.lineno
            node.col_offset = node.end_col_offset = self._tree.col_offset
        return call

    def choice(self, condition: ast.expr, plain: ast.expr) -> ast.expr:
        choice = ast.IfExp(self("takes", condition), self("taken"), _located(self._tree, plain))
        return ast.copy_location(choice, self._tree)

    def bindings(self, definition: Definition) -> list[ast.stmt]:
        """What a compiled statement leaves: its variables, or the function's result."""
        statements: list[ast.stmt] = [ast.Pass()]
        if any(isinstance(x, ast.Return) for x in own_nodes([self._tree])):
            statements = [ast.Return(self("taken"))]
        for name in sorted({*stored_names([self._tree]), *rebound_lists(definition, self._tree)}):
            bind = ast.Assign([ast.Name(name, ast.Store())], self("value", ast.Constant(name)))
            statements.append(ast.If(self("binds", ast.Constant(name)), [bind], []))
        return [ast.copy_location(x, self._tree) for x in statements]


def _located(old: ast.AST, new: Any) -> Any:
    return ast.copy_location(new, old)
