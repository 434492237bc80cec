"""Stand-ins for Python's built-in functions, which treat a tracer as what it stands for."""

import builtins
import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kernelmill.jit.tracing.active import active
from kernelmill.jit.tracing.tracer import Tracer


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


def _isinstance(x: Any, kind: Any) -> bool:
    return issubclass(x.__class__, kind) if type(x) is Tracer else isinstance(x, kind)


def _hasattr(x: Any, name: str) -> bool:
    return hasattr(x.__class__ if type(x) is Tracer else x, name)


def _getattr(x: Any, name: str, *default: Any) -> Any:
    is_absent = type(x) is Tracer and not _hasattr(x, name)
    return getattr(x.__class__ if is_absent else x, name, *default)


def _len(x: Any) -> int:
    """Python's own `len` would turn a traced size into a number."""
    return x.__len__() if type(x) is Tracer else len(x)


def _print(*args: Any, **keywords: Any) -> None:
    if (trace := active.get()) is None:
        return print(*args, **keywords)
    trace.is_printing = True
    try:
        return print(*args, **keywords)
    finally:
        trace.is_printing = False


def _extreme(real: Callable[..., Any], skipping_nan: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for Python's `max` or `min`, which would branch on each comparison."""

    def extreme(*args: Any, **keywords: Any) -> Any:
        trace = active.get()
        if trace is None or keywords or not args:
            return real(*args, **keywords)

        def is_unknown(x: Any) -> bool:
            return type(x) is Tracer and not trace.has_value(x)

        if len(args) == 1 and type(args[0]) is Tracer and args[0].is_list:
            return args[0].reduced(real.__name__)
        if len(args) == 1 and is_unknown(x := args[0]) and len(x.traced_shape) == 1:
            # Python keeps a NaN that comes first, and skips any later one.
            return np.where(x[0] != x[0], x[0], skipping_nan(x))[()]
        items = list(args[0] if len(args) == 1 else args)
        if not any(map(is_unknown, items)) or any(np.ndim(x) for x in items):
            return real(items)
        return trace.record(lambda text: f"{real.__name__}({text(items)})", None, gives="alike")

    return extreme


STAND_INS: dict[str, Any] = {
    "type": Type,
    "isinstance": _isinstance,
    "hasattr": _hasattr,
    "getattr": _getattr,
    "len": _len,
    "print": _print,
    "max": _extreme(max, np.nanmax),
    "min": _extreme(min, np.nanmin),
}
_BY_ID = {id(getattr(builtins, name)): x for name, x in STAND_INS.items()}
_lock = threading.Lock()
# How many traces are using each stand-in, by the id of a module's globals and the name.
_loans = collections.Counter[tuple[int, str]]()


def builtin_stand_in(x: object) -> Any:
    return _BY_ID.get(id(x))


def is_stand_in(name: object, x: object) -> bool:
    return type(name) is str and name in STAND_INS and STAND_INS[name] is x


@contextlib.contextmanager
def lent(scope: dict[str, Any], names: Iterable[str]) -> Iterator[None]:
    """Put stand-ins among a module's globals, for code that is not copied, such as a method.

    Other threads may safely call them, as they act like the real ones on anything but a tracer.
    """
    with _lock:
        names = [x for x in names if is_stand_in(x, scope.setdefault(x, STAND_INS[x]))]
        _loans.update((id(scope), name) for name in names)
    try:
        yield
    finally:
        with _lock:
            for name in names:
                _loans[id(scope), name] -= 1
                if not _loans[id(scope), name]:
                    del _loans[id(scope), name]
                    if is_stand_in(name, scope.get(name)):
                        del scope[name]
