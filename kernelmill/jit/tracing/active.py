"""The trace that this thread or task is recording, if any."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelmill.jit.tracing.trace import Trace

active: ContextVar["Trace | None"] = ContextVar("trace", default=None)
