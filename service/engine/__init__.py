"""The whole job without HTTP: plan a request, compile it once, and run it on a device."""

from service.engine.engine import (
    DEFAULT_TARGET,
    Compiled,
    Compiler,
    Engine,
    Execution,
    as_planned,
    output_bytes,
)

__all__ = [
    "DEFAULT_TARGET",
    "Compiled",
    "Compiler",
    "Engine",
    "Execution",
    "as_planned",
    "output_bytes",
]
