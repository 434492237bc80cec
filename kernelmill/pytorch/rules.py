"""The table of the ATen ops that we have, and of the function of the language that each becomes.

The functions in `library/` are written in the expression language. Python never calls them: their
source goes at the top of each program that uses them. So they read the sizes of the tensors that
they are given, and hold for every shape.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

# Within the library these stand for the language's own values and namespaces.
Tensor: TypeAlias = Any
DType: TypeAlias = Any
Sizes: TypeAlias = Any
np: Any = None
tf: Any = None

# The dtype that an op's operands are converted to: none, its result's, or the one they promote to.
Promotion = Literal["none", "result", "common"]

_F = TypeVar("_F", bound=Callable[..., Any])


class Rule(NamedTuple):
    """A function's parameters take the ATen arguments of the same names, and `x` takes the first.

    `dtype` and `shape` are those of the op's first result, `op` is its name, and `rank` is the 2 of
    "pool2d". A parameter that the op's overload lacks keeps its default. Any other argument must
    have its own default, unless the rule `ignores` it by name or by "*". A result that is not
    computed is None.
    """

    function: str
    parameters: Mapping[str, object]
    promotion: Promotion
    ignores: list[str]


REQUIRED = inspect.Parameter.empty
# By an op's name, as "aten.add", or by an overload's, as "aten.view.dtype".
RULES: dict[str, Rule] = {}
_DEFINED: dict[str, Callable[..., Any]] = {}


def _register(ops: str, rule: Rule) -> None:
    for name in ops.split():
        RULES[name if name.startswith("prims.") else f"aten.{name}"] = rule


def helper(function: _F) -> _F:
    """Makes a function available to the others, in every file of the library."""
    assert function.__name__ not in _DEFINED, "a program has one namespace"
    _DEFINED[function.__name__] = function
    return function


def implements(ops: str, promotion: Promotion = "none", ignores: str = "") -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        defaults = {x.name: x.default for x in inspect.signature(function).parameters.values()}
        _register(ops, Rule(function.__name__, defaults, promotion, ignores.split()))
        return helper(function)

    return register


def same_as(
    functions: Mapping[str, str], parameters: str, promotion: Promotion = "none", ignores: str = ""
) -> None:
    """For ops that are each one function that the language has already."""
    for ops, function in functions.items():
        required = dict.fromkeys(parameters.split(), REQUIRED)
        _register(ops, Rule(function, required, promotion, ignores.split()))


@functools.lru_cache(maxsize=1024)
def _definition(name: str) -> tuple[str, frozenset[str]]:
    """A library function's text, with no annotations, and the library functions that it calls."""
    tree = _trees(_DEFINED[name].__module__)[name]
    tree.decorator_list, tree.returns = [], None
    tree.body = tree.body[1:] if ast.get_docstring(tree) else tree.body
    for argument in tree.args.args:
        argument.annotation = None
    called = [x.func for x in ast.walk(tree) if isinstance(x, ast.Call)]
    names = {x.id for x in called if isinstance(x, ast.Name)}
    return ast.unparse(tree), frozenset(names & _DEFINED.keys())


@functools.cache
def _trees(module: str) -> dict[str, ast.FunctionDef]:
    statements = ast.parse(inspect.getsource(sys.modules[module])).body
    return {x.name: x for x in statements if isinstance(x, ast.FunctionDef)}


def definitions(functions: Iterable[str]) -> list[str]:
    """The `def` of each of these functions that is the library's, and of each that those call."""
    needed, waiting = set[str](), [name for name in functions if name in _DEFINED]
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            waiting += _definition(name)[1]
    return [_definition(name)[0] for name in sorted(needed)]
