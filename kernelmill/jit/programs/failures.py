"""Turns an error in a trace's text into one at the line that the user wrote."""

import builtins
import functools
import re
from typing import Any

from compiler.errors import Fault, LimitError, ProgramError
from kernelmill.errors import JitError, RequestError
from kernelmill.jit.text.lines import Text


class RunError(JitError, ProgramError):
    """A call has failed. Handlers for a client's errors and for an engine's both catch it."""

    def __init__(self, detail: str, request_id: str | None, line: int) -> None:
        JitError.__init__(self, detail, 422, request_id)
        self.args, self.cause, self.line = (detail,), detail, line

    def __str__(self) -> str:
        return self.detail

    def __reduce__(self) -> Any:
        return RunError, (self.detail, self.request_id, self.line)


def at_users_line(error: ProgramError | RequestError, text: Text) -> Exception:
    if error.line not in text.places or isinstance(error, LimitError | RunError):
        return error
    file, line = text.places[error.line]
    cause = re.sub(r"^line \d+, column \d+: ", "", str(error))
    detail = f"{file}, line {line}: {cause}"
    return _also(_pythons_error(cause))(detail, getattr(error, "request_id", None), line)


def is_beyond_compiled_numbers(error: Exception) -> bool:
    """Whether Python would have gone on, with a larger whole number or one of another type."""
    return any(words in str(error) for words in ("outgrows int64", "write the base as a"))


def _pythons_error(cause: str) -> type | None:
    """The class of what the plain function would have raised, where the cause tells."""
    if Fault(cause).is_index:
        return IndexError
    if cause.startswith("this assertion fails"):
        return AssertionError
    kind = (raised := re.match(r"this raises (\w+)", cause)) and getattr(builtins, raised[1], None)
    return kind if isinstance(kind, type) and issubclass(kind, Exception) else None


@functools.cache
def _also(kind: type | None) -> type[RunError]:
    """A `RunError` that is also a `kind`, so that the caller's `except IndexError` catches it."""
    if kind is None or issubclass(RunError, kind):
        return RunError
    return type(kind.__name__, (RunError, kind), {"__module__": __name__})
