"""NumPy, SciPy and `math` as a traced function sees them.

NumPy's dispatch reaches a tracer only through an argument, so it misses `np.zeros(n)`,
`np.array([a, b])` and `math.exp(dt)`. The function's own names for these are stood in for.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from compiler.frontend.functions.table import FUNCTIONS
from kernelmill.errors import JitError
from kernelmill.jit.trace import active
from kernelmill.jit.tracer import Tracer, is_computable, traced_call

# These are traced even with no tracer among their arguments, so that the array is never sent.
_MAKERS = frozenset(
    f"np.{name}"
    for name in "zeros ones empty full eye identity tri arange linspace logspace indices".split()
)
_STOOD_IN = ("numpy", "scipy", "math", "cmath")


def is_library(x: object) -> bool:
    owner = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None)
    return isinstance(owner, str) and owner.partition(".")[0] in _STOOD_IN


def stand_in(x: Any) -> Any:
    """For a module of those libraries or one of their functions; anything else stays as it is."""
    if isinstance(x, ModuleType):
        return _Module(x, x.__name__) if is_library(x) else x
    if type(x).__name__ == "norm_gen":
        return _Module(x, "scipy.stats.norm")
    if not callable(x) or isinstance(x, type | np.ufunc) or not is_library(x):
        return x
    owner = ".".join(part for part in x.__module__.split(".") if not part.startswith("_"))
    return _function(x, f"{owner}.{getattr(x, '__name__', '')}")


class _Module:
    def __init__(self, module: object, name: str) -> None:
        self.__module, self.__name = module, name

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__module, name)
        is_function = (
            callable(member)
            and hasattr(member, "__name__")
            and not isinstance(member, type | np.ufunc)
        )
        found = _function(member, f"{self.__name}.{name}") if is_function else stand_in(member)
        setattr(self, name, found)
        return found


def _function(function: Callable[..., Any], dotted: str) -> Callable[..., Any]:
    name = dotted.replace("numpy.", "np.", 1)
    is_pythons = name.startswith(("math.", "cmath."))

    def call(*args: Any, **keywords: Any) -> Any:
        trace = active.get()
        if trace is None:
            return function(*args, **keywords)
        if is_pythons and not keywords and _has_tracer(args) and is_computable(*args):
            return trace.computed(function, *args)
        if name in FUNCTIONS and (name in _MAKERS or _has_tracer([args, *keywords.values()])):
            return traced_call(trace, name, function, args, keywords)
        return trace.adopted(function(*args, **keywords))

    return call


def _has_tracer(x: Any) -> bool:
    return type(x) is Tracer or (type(x) in (list, tuple) and any(map(_has_tracer, x)))


class _TypeOfType(type):
    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        if cls is not Type:
            return super().__call__(*args, **keywords)
        if len(args) == 1 and type(args[0]) is Tracer:
            return args[0].__class__
        found = type(*args, **keywords)
        return Type if found is type else found

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, type) if cls is Type else super().__instancecheck__(x)

    def __subclasscheck__(cls, x: type) -> bool:
        return issubclass(x, type) if cls is Type else super().__subclasscheck__(x)


class Type(type, metaclass=_TypeOfType):
    """Stands in for `type`, and gives for a tracer the type of what it stands for."""


class Ops:
    """The language's functions that NumPy lacks, for use under `jit`: `ops.gelu(x)`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*args: Any, **keywords: Any) -> Any:
            if (trace := active.get()) is None:
                raise JitError(f"ops.{name} works only inside a function that is under jit")
            return trace.record(lambda text: f"{name}({text.arguments(args, keywords)})", None)

        return call


ops = Ops()
