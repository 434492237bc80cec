"""Stopping the planner part way. Its time depends on a program's loops, and has no useful bound."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

# The compiler calls this as it makes values and walks graphs. It raises to stop the work.
checkpoint = contextvars.ContextVar[Callable[[], None]]("checkpoint", default=lambda: None)


@contextlib.contextmanager
def stopped_by(check: Callable[[], None]) -> Iterator[None]:
    """Whatever this thread plans meanwhile calls `check` often, and ends with its exception."""
    token = checkpoint.set(check)
    try:
        yield
    finally:
        checkpoint.reset(token)
