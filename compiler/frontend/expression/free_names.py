"""Which names a text reads without defining them. It needs no dtypes or shapes."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from compiler.frontend.expression.namespaces import CONSTANTS, PREDEFINED
from compiler.frontend.expression.source import Source
from compiler.frontend.names import SPELLINGS, normalised

# How a name is used, where that settles its dtype.
Role = Literal["value", "condition", "indices"]

WEIGHTS = "weights"

_WORD_KEYWORDS = {
    "to",
    "dtype",
    "type",
    "dstt",
    "outputtype",
    "padding",
    "dataformat",
    "mode",
    "side",
}
# Only this many enclosing scopes are searched, so that deep nesting takes linear time.
_MOST_SCOPES = 20
_TAKES = ("take", "takealongaxis")


def words_of(call: ast.Call) -> list[ast.Name]:
    """The arguments that may be bare words, as in `cast(x, to=f32)` and `padding=SAME`."""
    places = [x.value for x in call.keywords if normalised(x.arg or "") in _WORD_KEYWORDS]
    return [x for x in places if isinstance(x, ast.Name)]


def parameters(arguments: ast.arguments) -> list[str]:
    every = (
        *arguments.posonlyargs,
        *arguments.args,
        *arguments.kwonlyargs,
        arguments.vararg,
        arguments.kwarg,
    )
    return [x.arg for x in every if x]


def defaults_of(arguments: ast.arguments) -> dict[str, ast.expr]:
    positional = [*arguments.posonlyargs, *arguments.args]
    pairs = [
        *zip(positional[::-1], arguments.defaults[::-1], strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs if default}


def stored_names(trees: Iterable[ast.AST]) -> Iterator[str]:
    """The names that statements bind in their own scope."""
    stack = list(trees)
    while stack:
        match tree := stack.pop():
            case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name):
                yield name
            case ast.alias():
                yield tree.asname or tree.name.partition(".")[0]
            case ast.ClassDef(name=name):
                yield name
            case ast.Lambda() | ast.comprehension():
                pass
            case _:
                stack += ast.iter_child_nodes(tree)


def input_roles(source: Source, optional: bool = False) -> dict[str, Role]:
    """The inputs, in order of first use; for a closing `def`, its parameters come first."""
    last = source.statements[-1]
    roles: dict[str, Role] = {}
    statements: list[ast.AST] = [*source.statements]
    if isinstance(last, ast.FunctionDef):
        defaults = defaults_of(last.args)
        names = [
            x for x in parameters(last.args) if (optional or x not in defaults) and x != WEIGHTS
        ]
        roles = dict.fromkeys(names, "value")
        statements[-1:] = [
            *defaults.values(),
            *(ast.Name(x, ast.Store()) for x in defaults),
            *last.body,
        ]
    for name, role in free_reads(statements):
        if name in roles or name not in PREDEFINED or (optional and name in CONSTANTS):
            roles[name] = role if role != "value" else roles.get(name, role)
    return roles


def free_reads(statements: Sequence[ast.AST]) -> Iterator[tuple[str, Role]]:
    """Each read of a name that no earlier line has bound. A function is read where it is used."""
    unread: dict[str, ast.FunctionDef] = {}
    roles: dict[ast.AST, Role] = {}
    # A scope is a chain of sets of bound names, the innermost first.
    outermost: tuple[set[str], ...] = (set(),)
    stack = [(tree, outermost) for tree in reversed(statements)]
    while stack:
        tree, scope = stack.pop()
        parts: list[ast.AST] = []
        match tree:
            case ast.Name(id=name, ctx=ast.Store()):
                scope[0].add(name)
            case ast.Name(id=name):
                if name in unread:
                    function = unread.pop(name)
                    parts, scope = (
                        [*function.body],
                        ({*parameters(function.args)}, *scope[-_MOST_SCOPES:]),
                    )
                elif not any(name in names for names in scope):
                    yield name, roles.get(tree, "value")
            case ast.Subscript(value=ast.Name(id="weights"), slice=ast.Constant(value=str(key))):
                yield key, "value"
            case ast.Subscript(value=ast.Name(id="weights"), slice=ast.JoinedStr()):
                parts = [tree.slice]
            case ast.Subscript(slice=key):
                roles |= dict.fromkeys(key.elts if isinstance(key, ast.Tuple) else [key], "indices")
                parts = [tree.value, key]
            case ast.FunctionDef(name=name):
                unread[name] = tree
                parts = [*defaults_of(tree.args).values(), ast.Name(name, ast.Store())]
            case ast.Lambda():
                stack.append((tree.body, ({*parameters(tree.args)}, *scope[-_MOST_SCOPES:])))
                parts = [*defaults_of(tree.args).values()]
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
                parts = [*(x for g in tree.generators for x in (g.iter, g.target, *g.ifs)), item]
                scope = (set(), *scope[-_MOST_SCOPES:])
            case ast.Import() | ast.ImportFrom():
                scope[0].update(stored_names([tree]))
            case ast.Assign():
                parts = [tree.value, *tree.targets]
            case ast.AnnAssign(value=ast.expr() as value):
                parts = [value, tree.target]
            case ast.AugAssign(target=ast.Name(id=name)):
                parts = [ast.Name(name, ast.Load()), tree.value, tree.target]
            case ast.Raise():
                parts = []
            case ast.For():
                parts = [tree.iter, tree.target, *tree.body, *tree.orelse]
            case ast.Call(func=callee):
                roles |= _roles_in(tree)
                words = words_of(tree)
                is_ours = isinstance(callee, ast.Name) and callee.id not in unread
                parts = [*tree.args] if is_ours else [callee, *tree.args]
                parts += [x.value for x in tree.keywords if x.value not in words]
            case _:
                parts = list(ast.iter_child_nodes(tree))
        stack += [(part, scope) for part in reversed(parts)]


def _roles_in(call: ast.Call) -> dict[ast.AST, Role]:
    """The arguments of a call that are conditions or indices."""
    name = normalised(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))
    op = SPELLINGS.get(name)
    places: dict[int, Role] = {}
    if name in _TAKES:  # As a method, its indices come first.
        owner = getattr(getattr(call.func, "value", None), "id", None)
        places[isinstance(call.func, ast.Name) or owner in PREDEFINED] = "indices"
    if op is not None:
        places |= {
            at: "indices" if at in op.indices else "condition" for at in op.conditions | op.indices
        }
    return {call.args[at]: role for at, role in places.items() if at < len(call.args)}


def output_names(source: Source) -> tuple[str | None, ...]:
    last, result = source.statements[-1], source.result
    if isinstance(last, ast.FunctionDef):
        result = last.body[-1].value if isinstance(last.body[-1], ast.Return) else None
    outputs = result.elts if isinstance(result, ast.Tuple) else [result]
    return tuple(x.id if isinstance(x, ast.Name) else None for x in outputs)
