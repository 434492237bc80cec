"""What an expression of the user's means while a loop or a branch is translated."""

import ast
import builtins
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelmill.jit.control_flow.definitions import Definition
from kernelmill.jit.tracing.builtin_names import STAND_INS
from kernelmill.jit.tracing.hints import Untranslatable
from kernelmill.jit.tracing.libraries import language_name
from kernelmill.jit.tracing.tracer import Tracer
from kernelmill.tensors import KeptTensor

_CALLED = (
    "abs all any bool complex divmod enumerate float int len list max min pow range reversed round "
    "slice sum tuple zip"
).split()
BUILTINS = {id(x): name for name in _CALLED for x in (vars(builtins)[name], STAND_INS.get(name))}
del BUILTINS[id(None)]
# These only ask about their arguments, so one answer holds for every trip.
_QUESTIONS = [
    x
    for name in ("isinstance", "hasattr", "getattr", "callable", "type")
    for x in (vars(builtins)[name], STAND_INS.get(name))
    if x
]
_OPERANDS = (np.ndarray, np.generic, KeptTensor, int, float, complex)
# Values of these types can be written in a text.
WITH_TEXT = (*_OPERANDS, str, type(None), type(...), slice, range, np.dtype)


class Known(NamedTuple):
    """The value of an expression, which is the same in every trip."""

    value: Any


class Library(NamedTuple):
    """A module or a function, by its name in the language."""

    name: str


class Spread(NamedTuple):
    """What a helper's `*args` or `**keywords` is given, by position or by name."""

    items: dict[Any, Any]
    is_named: bool


Meaning = ast.expr | Known | Library | Spread


_CLASSES = {f"np.{name}": Known(x) for name, x in vars(np).items() if isinstance(x, type)}


class Variables:
    """What the names mean in one scope."""

    def __init__(
        self, definition: Definition, scopes: Sequence[Mapping[str, Any]], unbound: Collection[str]
    ) -> None:
        self.definition, self.scopes, self.unbound = definition, scopes, unbound
        # The text's name for each variable that it binds.
        self.renamed: dict[str, str] = {}
        # The variables that are assigned once, and so may be aliases.
        self.single: set[str] = set()
        # The variables that stand for a plain object, and so do not appear in the text.
        self.aliases: dict[str, Any] = {}
        # Whether the scope is a lambda's or a comprehension's, where no `def` can stand.
        self.is_within_expression = False
        # Whether the scope is the block's own, where `return` gives the traced function's result.
        self.is_outermost = False

    def value(self, name: str) -> Any:
        for scope in () if name in self.unbound else self.scopes:
            if name in scope:
                return scope[name]
        raise Untranslatable(f"{name} has no value")


def known(x: Any) -> Known | Library:
    name = None if is_operand(x) or is_dtype(x) else language_name(x)
    return Library(name) if name else Known(x)


def key_of(meaning: object) -> object:
    """A key that is equal for two arguments which build the same thing into a helper."""
    if isinstance(meaning, Spread):
        return tuple((name, key_of(x)) for name, x in meaning.items.items())
    if isinstance(meaning, Known):
        return id(meaning.value)
    return meaning if isinstance(meaning, Library) else None


def is_operand(x: object) -> bool:
    return type(x) is Tracer or isinstance(x, _OPERANDS)


def is_mutable(x: Any) -> bool:
    return x.is_array if type(x) is Tracer else isinstance(x, np.ndarray)


def is_dtype(x: object) -> bool:
    if type(x) is Tracer or not isinstance(x, type):
        return type(x) is not Tracer and isinstance(x, np.dtype)
    return x in (bool, int, float, complex) or issubclass(x, np.generic)


def is_plain_object(meaning: object) -> bool:
    """Whether it is a known object, such as a dict or a flag, that is no array or number."""
    if isinstance(meaning, Known):
        return type(meaning.value) is bool or not is_operand(meaning.value)
    return isinstance(meaning, Library)


def holds_object(x: Any) -> bool:
    """Whether x is, or has in it, something that cannot be written in a text."""
    if issubclass(type(x), list | tuple):
        return any(map(holds_object, x)) or hasattr(x, "_fields")
    return type(x) is not Tracer and not isinstance(x, WITH_TEXT)


def truth_of(meaning: object) -> bool | None:
    """A plain object's truth, or None if only the running program can tell."""
    if isinstance(meaning, Known) and is_plain_object(meaning):
        return bool(meaning.value)
    return True if isinstance(meaning, Library) else None


def compared(symbol: ast.cmpop, left: object, right: object) -> bool | None:
    """A comparison's result, or None if it depends on an array's or a number's value."""
    if not all(isinstance(x, Known | Library) for x in (left, right)):
        return None
    sides: list[Any] = [side.value if isinstance(side, Known) else side for side in (left, right)]
    x, y = sides
    if isinstance(symbol, ast.Is | ast.IsNot) and any(type(side) is bool for side in sides):
        is_open = not all(isinstance(side, Known) for side in (left, right))
        if is_open or any(type(side) is Tracer for side in sides):
            return None
    if isinstance(symbol, ast.Is | ast.IsNot) and (is_plain_object(left) or is_plain_object(right)):
        return (x is y or (type(x) is type(y) is Library and x == y)) == isinstance(symbol, ast.Is)
    if any(is_operand(side) or isinstance(side, list | tuple) for side in (x, y)):
        return None
    if isinstance(symbol, ast.Eq | ast.NotEq):
        return bool(x == y) == isinstance(symbol, ast.Eq)
    return (
        (x in y) == isinstance(symbol, ast.In) if isinstance(symbol, ast.In | ast.NotIn) else None
    )


def answer_of(function: Any, args: list[Any], keywords: dict[str, Any]) -> Known | Library | None:
    """The result of a call that only asks about known values."""
    args = [_CLASSES.get(x.name, x) if isinstance(x, Library) else x for x in args]
    if keywords or not all(isinstance(x, Known) for x in args):
        return None
    values, owner = [x.value for x in args], getattr(function, "__self__", None)
    if isinstance(owner, dict) and function.__name__ in ("get", "items", "keys", "values"):
        found = function(*values)
        return known(found if function.__name__ == "get" else tuple(found))
    is_length = BUILTINS.get(id(function)) == "len" and not any(map(is_operand, values))
    if is_length or any(function is x for x in _QUESTIONS):
        try:
            return known(function(*values))
        except (TypeError, AttributeError) as error:
            raise Untranslatable(f"it raises {error!r}") from None
    return None
