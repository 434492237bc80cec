"""From the text of an expression to its syntax tree. Python's `ast` parses it; nothing runs it."""

import ast
import functools
import re

from compiler.caching import cached_property
from compiler.errors import LimitError, Place, ProgramError
from compiler.request import Limits

# Word processors and web pages put these in a formula. Each stands for one character, so columns do
# not move.
_TYPOGRAPHY = str.maketrans(
    "\u00a0\u2009\u202f\u2212\u2013\u00d7\u00b7\u00f7\u2018\u2019\u201c\u201d", "   --**/''\"\""
)
# A block's header may run over several lines, so its two ends are looked for apart.
_HEADER_START = re.compile(r"\s*(for|def|if|elif|else|while|with|class|try)\b")
_HEADER_END = re.compile(r"[^#]*:\s*(#.*)?$")
# A tree takes some hundred times the memory of its text, so only short ones are kept.
_LONGEST_REMEMBERED = 4096

Located = ast.expr | ast.stmt


class Source:
    def __init__(self, text: str) -> None:
        written = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff").translate(_TYPOGRAPHY))
        self.lines = _unindented(written)
        self._margins = [len(a) - len(b) for a, b in zip(written, self.lines, strict=True)]
        self.statements = self._parsed()

    def _parsed(self) -> list[ast.stmt]:
        try:
            statements = ast.parse("\n".join(self.lines)).body
        except SyntaxError as error:
            line = min(error.lineno or 1, len(self.lines))
            cause = error.msg + "; for a product write 2 * x" * ("decimal literal" in error.msg)
            raise ProgramError(cause, line, (error.offset or 1) + self._margins[line - 1]) from None
        except (MemoryError, RecursionError):
            raise too_deep() from None
        except ValueError as error:
            raise ProgramError(f"the expression is not valid text: {error}") from None
        if not statements:
            raise ProgramError("the expression is empty")
        return statements

    def locate(self, error: ProgramError, tree: Located) -> ProgramError:
        """Give the error the tree's line and column, unless it has a nearer place already."""
        if error.line is None:
            error.line, error.column, _ = self.place(tree)
            error.args = error.cause, error.line, error.column
        return error

    def place(self, tree: Located) -> Place:
        before = self.lines[tree.lineno - 1].encode(errors="replace")[: tree.col_offset]
        column = self._margins[tree.lineno - 1] + len(before.decode(errors="replace")) + 1
        return Place(tree.lineno, column)

    @cached_property
    def stored(self) -> frozenset[str]:
        """The names that the text assigns to anywhere."""
        names = [x for root in self.statements for x in ast.walk(root) if isinstance(x, ast.Name)]
        return frozenset(x.id for x in names if isinstance(x.ctx, ast.Store))

    @cached_property
    def result(self) -> ast.expr | None:
        """The expression that the last line gives or assigns to, or None for a closing `def`."""
        last = self.statements[-1]
        while isinstance(last, ast.For | ast.While | ast.If | ast.With):
            last = last.body[-1]
        match last:
            case ast.Expr(value=value) | ast.Return(value=value) if last is self.statements[-1]:
                return value
            case (
                ast.Assign(targets=[target, *_])
                | ast.AugAssign(target=target)
                | ast.AnnAssign(target=target)
            ):
                return _as_read(target)
        return None


def _as_read(target: ast.expr) -> ast.expr:
    while isinstance(target, ast.Subscript | ast.Attribute | ast.Starred):
        target = target.value
    if isinstance(target, ast.Tuple | ast.List):
        return ast.copy_location(ast.Tuple([*map(_as_read, target.elts)], ast.Load()), target)
    return (
        ast.copy_location(ast.Name(target.id, ast.Load()), target)
        if isinstance(target, ast.Name)
        else target
    )


def _unindented(lines: list[str]) -> list[str]:
    """The lines without their common margin or, if they have no block, without any indentation."""
    if not all(any(map(end.match, lines)) for end in (_HEADER_START, _HEADER_END)):
        return [line.lstrip() for line in lines]
    code = [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
    margin = min((line[: len(line) - len(line.lstrip())] for line in code), key=len)
    return [line.removeprefix(margin) for line in lines]


def too_deep() -> LimitError:
    return LimitError("the expression is nested too deeply: name parts of it")


_remembered = functools.lru_cache(maxsize=128)(Source)


def parse(text: str, limits: Limits) -> Source:
    if len(text.encode(errors="replace")) > limits.expression_bytes:
        raise LimitError(f"the expression is over the limit of {limits.expression_bytes} bytes")
    return _remembered(text) if len(text) <= _LONGEST_REMEMBERED else Source(text)
