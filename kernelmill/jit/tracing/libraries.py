"""NumPy, SciPy and `math` as a traced function sees them.

NumPy's dispatch reaches a tracer only through an argument, so it misses `np.zeros(n)`,
`np.array([a, b])` and `math.exp(dt)`. So the function is given stand-ins for these modules.
"""

import dis
import functools
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from compiler.dtypes import DTYPES
from compiler.frontend.functions.table import FUNCTIONS
from kernelmill.errors import JitError
from kernelmill.jit.tracing.active import active
from kernelmill.jit.tracing.tracer import Tracer, is_computable, traced_call

# These are traced even with no tracer among their arguments, so that the array is never sent.
_CREATION_FUNCTIONS = frozenset(
    f"np.{name}"
    for name in (
        "zeros ones empty ndarray full eye identity tri arange linspace logspace indices"
    ).split()
)
# Classes that make an array or a scalar when they are called, by their names in the language.
_CONSTRUCTORS = {getattr(np, x.name): x.name for x in DTYPES if hasattr(np, x.name)}
_CONSTRUCTORS[np.ndarray] = "ndarray"
_INDEXED = ("r_", "c_", "mgrid", "ogrid")
_LIBRARIES = ("numpy", "scipy", "math", "cmath")


def is_library(x: object) -> bool:
    owner = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None)
    return isinstance(owner, str) and owner.partition(".")[0] in _LIBRARIES


def library_stand_in(x: Any) -> Any:
    """The stand-in for one of those libraries' modules or functions, and otherwise `x` itself."""
    if isinstance(x, ModuleType):
        return _Module(x, x.__name__) if is_library(x) else x
    if type(x).__name__ == "norm_gen":
        return _Module(x, "scipy.stats.norm")
    for name in _INDEXED:
        if x is getattr(np, name):
            return _Indexed(x, f"np.{name}")
    if not callable(x) or isinstance(x, type | np.ufunc) or not is_library(x):
        return x
    owner = ".".join(part for part in x.__module__.split(".") if not part.startswith("_"))
    return _function(x, f"{owner}.{getattr(x, '__name__', '')}")


class _Module:
    def __init__(self, module: object, name: str) -> None:
        self.__module, self.__name = module, name

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__module, name)
        if isinstance(member, type) and member in _CONSTRUCTORS:
            # Anywhere but in a call it must be the class itself, for `is`, `isinstance` and dtypes.
            caller = sys._getframe(1)
            is_called = caller.f_lasti in _callees(caller.f_code)
            return _function(member, f"np.{_CONSTRUCTORS[member]}") if is_called else member
        is_function = (
            callable(member)
            and hasattr(member, "__name__")
            and not isinstance(member, type | np.ufunc)
        )
        found = (
            _function(member, f"{self.__name}.{name}") if is_function else library_stand_in(member)
        )
        setattr(self, name, found)
        return found


@functools.lru_cache(maxsize=1024)
def _callees(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions that load an attribute which is then called."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]

    def start(step: Any) -> tuple[int, int | None]:
        return step.positions.lineno, step.positions.col_offset

    calls = {start(x) for x in steps if x.opname.startswith("CALL") and start(x)[1] is not None}
    loads = ("LOAD_ATTR", "LOAD_METHOD")
    return frozenset(
        step.offset
        for step, following in itertools.pairwise(steps)
        if step.opname in loads and following.opname not in loads and start(step) in calls
    )


class _Indexed:
    """Stands in for `np.r_` or a similar object, which takes its arguments in square brackets."""

    def __init__(self, real: Any, name: str) -> None:
        self._real, self._name = real, name

    def __getitem__(self, key: Any) -> Any:
        if (trace := active.get()) is None:
            return self._real[key]
        return trace.record(
            lambda text: f"{self._name}[{text.key(key)}]", lambda of: self._real[of(key)]
        )


def _function(function: Callable[..., Any], dotted: str) -> Callable[..., Any]:
    name = dotted.replace("numpy.", "np.", 1)
    is_from_math = name.startswith(("math.", "cmath."))

    def call(*args: Any, **keywords: Any) -> Any:
        trace = active.get()
        if trace is None:
            return function(*args, **keywords)
        if is_from_math and not keywords and _has_tracer(args) and is_computable(*args):
            return trace.inputs.computed(function, *args)
        is_ours = name in FUNCTIONS or (isinstance(function, type) and function in _CONSTRUCTORS)
        if is_ours and (name in _CREATION_FUNCTIONS or _has_tracer([args, *keywords.values()])):
            return traced_call(trace, name, function, args, keywords)
        return trace.inputs.adopted(function(*args, **keywords))

    vars(call)["language_name"] = name
    return call


def language_name(x: Any) -> str | None:
    """What a text calls a library's module or function, or the stand-in for one."""
    if type(x) is Tracer:
        return None
    if isinstance(x, np.ufunc):
        return f"{'np' if getattr(np, x.__name__, None) is x else 'scipy.special'}.{x.__name__}"
    x = library_stand_in(x)
    if type(x) is _Module:
        return str(vars(x)["_Module__name"]).replace("numpy", "np", 1)
    if type(x) is _Indexed:
        return x._name
    return vars(x).get("language_name") if isinstance(x, FunctionType) else None


def _has_tracer(x: Any) -> bool:
    return type(x) is Tracer or (type(x) in (list, tuple) and any(map(_has_tracer, x)))


class Ops:
    """The language's functions that NumPy lacks, for use under `jit`: `ops.gelu(x)`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*args: Any, **keywords: Any) -> Any:
            if (trace := active.get()) is None:
                raise JitError(f"ops.{name} works only inside a function that is under jit")
            return trace.record(lambda text: f"{name}({text.arguments(args, keywords)})", None)

        vars(call)["language_name"] = name
        return call


ops = Ops()
