"""The ops that a module may use, each with the function that maps it onto ours."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    keywords: frozenset[str]
    rounds: bool


RULES: dict[str, Rule] = {}


def rule(*names: str, rounds: bool = False) -> Callable[[Function], Function]:
    """Add an op. A bare name is in the stablehlo dialect, and `@name` is a custom call's target.

    The function takes operands by position, and by keyword the attributes that it names. The
    keywords `result`, `result_dtypes` and `regions` get the last result's type, each result's dtype
    and the op's regions. With `rounds`, float16 and bfloat16 results are rounded at once, where our
    ops would keep them as float32.
    """

    def declare(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        for name in names:
            is_bare = "." not in name and not name.startswith("@")
            RULES[f"stablehlo.{name}" if is_bare else name] = Rule(function, keywords, rounds)
        return function

    return declare
