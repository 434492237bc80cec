"""The text of one LLVM function: its blocks, its scopes, and which values each scope holds."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compiler.dtypes import BOOLEAN, FLOAT16, FLOAT32, FLOAT64, DType

_FLOAT_TYPES = {FLOAT16: "half", FLOAT32: "float", FLOAT64: "double", BOOLEAN: "i1"}


class Lanes(NamedTuple):
    """The elements that one value covers: `copies` registers of `width` each.

    The host has wide registers. A GPU has only scalars, since its vector arithmetic contracts.
    """

    width: int = 1
    copies: int = 1

    @property
    def total(self) -> int:
        return self.width * self.copies

    @property
    def single(self) -> "Lanes":
        return Lanes(self.width)

    def covering(self, other: "Lanes") -> "Lanes":
        return Lanes(max(self.width, other.width), max(self.copies, other.copies))


UNIFORM = Lanes()


class Bundle(NamedTuple):
    """The registers that hold a value, and the depth of the scope that defines them."""

    names: tuple[str, ...]
    width: int
    depth: int

    @property
    def lanes(self) -> Lanes:
        return Lanes(self.width, len(self.names))


def llvm_type(dtype: DType, width: int = 1) -> str:
    """The LLVM type of a scalar or a vector.

    bfloat16 is an i16, since LLVM's own conversions of it flush subnormals or call a library.
    """
    scalar = _FLOAT_TYPES.get(dtype) or f"i{dtype.bits}"
    return scalar if width == 1 else f"<{width} x {scalar}>"


@dataclass
class Scope:
    """A loop's body or a branch's arm. Its text joins its parent's when it closes."""

    block: str
    # Nothing is hoisted out to a depth less than this, so that an arm stays lazy.
    floor: int
    lines: list[str] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)


class Function:
    """The lines written so far, in a stack of open scopes, and the registers of each value."""

    def __init__(self) -> None:
        self.scopes = [Scope("entry", floor=0)]
        self.bound: dict[Any, Bundle] = {}
        self.globals: dict[str, str] = {}
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, stem: str = "%v") -> str:
        return f"{stem}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.scopes[-1].lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = self.fresh()
        self.do(f"{name} = {instruction}")
        return name

    def begin(self, block: str) -> None:
        self.scopes[-1].lines.append(f"{block}:")
        self.scopes[-1].block = block

    def bind(self, key: Hashable, names: list[str], width: int) -> None:
        self.bound[key] = Bundle(tuple(names), width, self.depth)
        self.scopes[-1].keys.append(key)

    @contextlib.contextmanager
    def nested(self, block: str, lazy: bool) -> Iterator[Scope]:
        """Open a scope, which the caller then appends. Nothing is hoisted out of a `lazy` one."""
        scope = Scope(block, self.depth + 1 if lazy else self.scopes[-1].floor, [f"{block}:"])
        self.scopes.append(scope)
        yield scope
        for key in self.scopes.pop().keys:
            del self.bound[key]

    def append(self, scope: Scope) -> None:
        self.scopes[-1].lines += scope.lines

    @contextlib.contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Write into an enclosing scope, ahead of the loops that are still open in it."""
        scopes = self.scopes
        self.scopes = scopes[: max(depth, scopes[-1].floor) + 1]
        yield
        self.scopes = scopes

    def body(self) -> str:
        return "\n".join(["entry:", *self.scopes[0].lines, "  ret void"])
