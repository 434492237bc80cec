"""The whole job without HTTP: plan a request, compile it once, and run it on a device."""

from service.engine.engine import DEFAULT_TARGET, Engine, Execution
from service.executor.checks import as_planned, output_bytes
from service.executor.compilation import Compiled, Compiler
from service.executor.tensors import Weight

__all__ = [
    "DEFAULT_TARGET",
    "Compiled",
    "Compiler",
    "Engine",
    "Execution",
    "Weight",
    "as_planned",
    "output_bytes",
]
