"""The names in a trace's text: the user's own, unless they are reserved or would clash."""

import itertools
import keyword
import re
import unicodedata
from collections.abc import Container

from compiler.frontend.expression.namespaces import PREDEFINED

# While a trace runs, a block's variable `x` is called `_7_x`, so that no two are alike.
_LOCAL = re.compile(r"\b_\d+_(\w+)")
_RESERVED = re.compile(r"t\d+(_\d+)?|_\d+(_\w+)?|weights")


class Names:
    def __init__(self) -> None:
        self._inputs: set[str] = set()
        self._numbers = itertools.count(1)

    def input(self, wish: str) -> str:
        name = unicodedata.normalize("NFKC", wish)[:40]
        name = name if name.isidentifier() and not keyword.iskeyword(name) else "input"
        name = f"in_{name}" if _RESERVED.fullmatch(name) or name in PREDEFINED else name
        self._inputs.add(name := _unused(name, self._inputs))
        return name

    def local(self, wish: str) -> str:
        return f"_{next(self._numbers)}_{wish.strip()}"

    @staticmethod
    def parameter(wish: str) -> str:
        """A parameter's name, which is the same in every function so that a call can use it."""
        return f"_0_{wish}"


def _unused(wish: str, taken: Container[str]) -> str:
    names = itertools.chain([wish], (f"{wish}_{n}" for n in itertools.count(1)))
    return next(x for x in names if x not in taken)


def with_final_names(text: str) -> str:
    """The text with each block's variable under the user's name, or the nearest that is free."""
    taken, final = {*re.findall(r"(?<![.\w])\w+", text), *PREDEFINED}, dict[str, str]()

    def name_of(match: re.Match[str]) -> str:
        if match[0] not in final:
            wish = f"my_{match[1]}" if _RESERVED.fullmatch(match[1]) else match[1]
            final[match[0]] = _unused(wish, taken)
            taken.add(final[match[0]])
        return final[match[0]]

    return _LOCAL.sub(name_of, text)


def with_users_names(message: str) -> str:
    return _LOCAL.sub(r"\1", message)
