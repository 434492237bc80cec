"""A function's syntax tree, from its source. Source that has changed since is never used."""

import ast
import copy
import dis
import functools
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from compiler.frontend.expression.flow.liveness import Liveness
from compiler.frontend.expression.free_names import stored_names

FunctionTree = ast.FunctionDef | ast.Lambda

# With any of these, an assignment may not end the life of a variable's earlier value.
_IRREGULAR = (ast.Try, ast.TryStar, ast.Match, ast.ClassDef, ast.NamedExpr, ast.Delete)
# Two codes are taken for the same if the arguments of these instructions agree.
_WITH_ARGUMENTS = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}
_WITH_ARGUMENTS |= {dis.opmap[name] for name in ("BINARY_OP", "IS_OP", "CONTAINS_OP")}


class Definition:
    """A `def` or a `lambda`, and what follows from its syntax."""

    def __init__(self, tree: FunctionTree, file: str, outer: "Definition | None" = None) -> None:
        self.tree, self.file, self.outer = tree, file, outer
        self.body = tree.body if isinstance(tree, ast.FunctionDef) else [_returning(tree.body)]

    @functools.cached_property
    def declared(self) -> frozenset[str]:
        """The names that it assigns to outside itself."""
        found = [x for x in own_nodes(self.body) if isinstance(x, ast.Global | ast.Nonlocal)]
        return frozenset(name for x in found for name in x.names)

    @functools.cached_property
    def has_try(self) -> bool:
        return any(isinstance(x, ast.ExceptHandler) for x in own_nodes(self.body))

    @functools.cached_property
    def read_outside_loops(self) -> frozenset[str]:
        """The names that it reads anywhere but within a `for` that binds them."""

        def reads(tree: ast.AST) -> set[str]:
            if isinstance(tree, ast.Name):
                return {tree.id} if isinstance(tree.ctx, ast.Load) else set()
            found = set[str]().union(*map(reads, ast.iter_child_nodes(tree)))
            return found - {*stored_names([tree.target])} if isinstance(tree, ast.For) else found

        return frozenset(reads(self.tree))

    @functools.cached_property
    def _liveness(self) -> Liveness | None:
        is_irregular = any(
            isinstance(x, _IRREGULAR) or (isinstance(x, ast.Name) and x.id in ("locals", "vars"))
            for x in ast.walk(self.tree)
        )
        return None if is_irregular else Liveness(self.body, ())

    def live_after(self, statement: ast.stmt) -> frozenset[str]:
        """The variables that may be read once a statement has ended."""
        if self._liveness:
            return self._liveness.after[statement]
        inside = set(ast.walk(statement))
        outside = [x for x in ast.walk(self.tree) if x not in inside]
        names = {x.id for x in outside if isinstance(x, ast.Name)}
        return live_before([statement], frozenset()) | names

    def rest(self, statement: ast.stmt) -> list[ast.stmt] | None:
        """What runs after a statement until the function ends. None within a loop or a `try`."""

        def within(body: list[ast.stmt]) -> list[ast.stmt] | None:
            for at, one in enumerate(body):
                if one is statement:
                    return body[at + 1 :]
                if isinstance(one, ast.If | ast.With):
                    for arm in (one.body, getattr(one, "orelse", [])):
                        if (found := within(arm)) is not None:
                            return found + body[at + 1 :]
            return None

        return within(self.body)


def _returning(value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Return(value), value)


def live_before(statements: Sequence[ast.stmt], live: frozenset[str]) -> frozenset[str]:
    start = ast.Pass()
    return Liveness([start, *statements], live).after[start]


def own_nodes(trees: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """The trees' nodes, except those inside nested functions and classes."""
    waiting = list(trees)
    while waiting:
        yield (tree := waiting.pop())
        if not isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            waiting += ast.iter_child_nodes(tree)


def definition_of(code: CodeType, scope: dict[str, Any]) -> Definition | None:
    """The code's definition, or None if its source is missing or no longer matches it.

    `scope` has the function's globals.
    """
    text = "".join(linecache.getlines(code.co_filename, scope))
    if not text and code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        text = sys.orig_argv[-len(sys.argv)]
    for tree, owner in _functions(text).get((code.co_name, code.co_firstlineno), ()):
        tree = _mangled(tree, owner)
        asserts = [x for x in ast.walk(tree) if isinstance(x, ast.Assert)]
        # Test runners compile assertions in a way of their own.
        skipped = {line for x in asserts for line in range(x.lineno, (x.end_lineno or 0) + 1)}
        try:
            if _operations(compiled(tree, code), skipped) == _operations(code, skipped):
                return Definition(tree, code.co_filename)
        except SyntaxError:
            continue
    return None


@functools.lru_cache(maxsize=16)
def _functions(text: str) -> dict[tuple[str, int], list[tuple[FunctionTree, str]]]:
    """A file's functions, each with the name of the class around it, by name and first line."""
    found: dict[tuple[str, int], list[tuple[FunctionTree, str]]] = {}
    try:
        waiting: list[tuple[ast.AST, str]] = [(ast.parse(text), "")]
    except (SyntaxError, ValueError):
        return found
    while waiting:
        tree, owner = waiting.pop()
        if isinstance(tree, FunctionTree):
            first = min(x.lineno for x in (tree, *getattr(tree, "decorator_list", ())))
            found.setdefault((getattr(tree, "name", "<lambda>"), first), []).append((tree, owner))
        owner = tree.name if isinstance(tree, ast.ClassDef) else owner
        waiting += [(child, owner) for child in ast.iter_child_nodes(tree)]
    return found


def _mangled(tree: FunctionTree, owner: str) -> FunctionTree:
    """The tree with each `__private` name mangled, as Python does within the class `owner`."""
    if not (prefix := owner.lstrip("_")):
        return tree
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        field = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}.get(type(node), "")
        if (name := getattr(node, field, "")).startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{prefix}{name}")
    return tree


def compiled(tree: FunctionTree, like: CodeType) -> CodeType:
    """The tree's code, with the free variables of the code that it is `like`."""
    tree = copy.copy(tree)
    # Defaults and decorators belong to the code around the function, and may hold lambdas.
    tree.args = copy.copy(tree.args)
    tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    module = ast.parse(f"def outer({', '.join(like.co_freevars)}): pass")
    outer: Any = module.body[0]
    if isinstance(tree, ast.Lambda):
        outer.body = [_returning(tree)]
    else:
        tree.decorator_list, outer.body = [], [tree]
        if tree.name not in like.co_freevars:
            outer.body.insert(0, ast.Global([tree.name]))
    ast.fix_missing_locations(module)
    code = compile(module, like.co_filename, "exec", dont_inherit=True)
    for _ in range(2):
        code = [x for x in code.co_consts if isinstance(x, CodeType)][-1]
    return code.replace(co_qualname=like.co_qualname)


def _operations(code: CodeType, skipped: set[int]) -> set[object]:
    """The code's operations and their positions, which do not depend on the code around it."""
    found: set[object] = {code.co_freevars, code.co_argcount}
    for step in dis.get_instructions(code):
        place: Any = step.positions
        if isinstance(step.argval, CodeType):
            found |= _operations(step.argval, skipped)
        elif place.lineno and place.lineno not in skipped and step.argval is not None:
            if step.opcode in _WITH_ARGUMENTS and step.opname not in ("LOAD_CLOSURE", "KW_NAMES"):
                is_set = isinstance(step.argval, frozenset)
                found.add((place, step.argval if is_set else repr(step.argval)))
            elif step.opname in ("FOR_ITER", "UNPACK_SEQUENCE"):
                found.add(place)
        elif step.opname.startswith(("UNARY", "BINARY")) and place.lineno not in skipped:
            found.add((place, step.opname))
    return found
