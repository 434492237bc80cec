"""The table of functions, by the dotted names that a text calls them by."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from compiler.dtypes import DType
from compiler.errors import ProgramError, quoted
from compiler.frontend.arrays.exact import with_sizes
from compiler.frontend.tracing import current

Definition = TypeVar("Definition", bound=Callable[..., Any])
Converter = Callable[[object, str], object]

# TensorFlow's and PyTorch's spellings, which op attributes have too.
_KEYWORD_ALIASES = {"dim": "axis", "axes": "axis", "keepdim": "keepdims", "newshape": "shape"}


@dataclass(eq=False)
class Function:
    """A function of the language, with what the interpreter must know about it."""

    name: str
    define: Callable[..., Any]
    elementwise: bool = False
    # Whether NumPy's result is a view that picks elements of the first argument. The functions
    # that share memory in other ways, or only at times, are in `expression.views`.
    view: bool = False
    # Whether its arguments go in square brackets, as those of `np.r_` do.
    is_indexed: bool = False
    # Whether the result is stored in the first argument, and nothing is returned.
    in_place: bool = False
    # Whether it takes arrays in their cells, as a function that only passes them on does.
    keeps_cells: bool = False
    # The dtype that it stands for as an argument, as `float` does.
    as_dtype: DType | None = None
    # Its attributes that are functions too, such as the `at` of `add.at`.
    members: dict[str, "Function"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._signature = inspect.signature(self.define)
        parameters = self._signature.parameters.values()
        self._converters = {p.name: _converter(p) for p in parameters}
        self._ordered = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._keywords = {_plain(p.name): p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]

    def __call__(self, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
        return with_sizes(self._call, args, keywords)

    def _call(self, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
        if not self.elementwise:
            current().need_shapes(self.name)
        count = len(self._ordered)
        if len(args) > count and not self._rest:
            raise self._misuse(f"was given {len(args)} arguments by position")
        given = dict(zip(self._ordered, args, strict=False))
        for spelling, value in keywords.items():
            if (name := self._keyword(spelling)) in given:
                raise ProgramError(f"{self.name} was given {name} twice")
            given[name] = value
        for name in self._required:
            if name not in given:
                raise self._misuse(f"needs its argument {name}")
        given = {name: self._converted(name, value) for name, value in given.items()}
        rest = [self._converted(self._rest or "", value) for value in args[count:]]
        return self.define(*map(given.pop, self._ordered[: len(args)]), *rest, **given)

    def by_position(
        self, args: Sequence[object], keywords: Mapping[str, object]
    ) -> tuple[list[object], dict[str, object]]:
        """The same arguments, with as many keywords as possible turned into positional ones."""
        args, keywords = list(args), dict(keywords)
        spellings = {self._keywords.get(_plain(x)): x for x in keywords}
        while len(args) < len(self._ordered) and self._ordered[len(args)] in spellings:
            args.append(keywords.pop(spellings[self._ordered[len(args)]]))
        return args, keywords

    def _keyword(self, spelling: str) -> str:
        word = _plain(spelling)
        name = self._keywords.get(word) or self._keywords.get(_KEYWORD_ALIASES.get(word, ""))
        if name is None and not self._takes_any:
            raise self._misuse(f"has no argument {quoted(spelling)}")
        return name or spelling

    def _converted(self, name: str, value: object) -> object:
        convert = self._converters.get(name)
        return convert(value, f"{self.name}'s {name}") if convert else value

    @property
    def parameters(self) -> str:
        names = [*self._ordered, *([f"*{self._rest}"] if self._rest else [])]
        return ", ".join(names + [f"{x}=" for x in self._keywords.values() if x not in names])

    def _misuse(self, what: str) -> ProgramError:
        return ProgramError(f"{self.name} {what}; it takes ({self.parameters})")


def _plain(keyword: str) -> str:
    return keyword.replace("_", "").lower()


def _converter(parameter: inspect.Parameter) -> Converter | None:
    """The converter in a parameter's annotation, which may also have `| None`."""
    options = typing.get_args(parameter.annotation)
    if typing.get_origin(parameter.annotation) is typing.Annotated:
        return typing.cast(Converter, options[1])
    if options[1:] == (type(None),) and typing.get_origin(options[0]) is typing.Annotated:
        convert = typing.get_args(options[0])[1]
        return lambda value, what: None if value is None else convert(value, what)
    return None


# A name with no dot is written with no prefix, and one that starts with a dot is a method.
FUNCTIONS: dict[str, Function] = {}


def function(names: str, **properties: Any) -> Callable[[Definition], Definition]:
    """Add a function under each of the names. Its annotations say how arguments are converted."""

    def declare(define: Definition) -> Definition:
        for name in names.split():
            FUNCTIONS[name] = Function(name.removeprefix("np.").lstrip("."), define, **properties)
        return define

    return declare
