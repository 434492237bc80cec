"""The whole job without HTTP: an executor with its models, and what a service asks of one."""

from service.engine.engine import DEFAULT_TARGET, Engine
from service.executor.checks import as_planned, output_bytes
from service.executor.compilation import Compiled, Compiler
from service.executor.running import Execution
from service.executor.weights import Weight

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
