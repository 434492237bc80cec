"""Keeping the caller's floating-point mode out of Python's own arithmetic.

Other libraries can make a thread flush subnormals to zero or round another way. Generated code
guards itself (`backends/cpu/entry.py`); this guards constant folding and number conversion.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FE_DFL_ENV = ctypes.c_void_p(-1)
_FENV_BYTES = 64  # At least the size of C's fenv_t.


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _is_default(subnormal: float = 1e-310, small: float = 1e-30) -> bool:
    """Whether this thread keeps subnormals and rounds to nearest.

    The operands are parameters so that Python cannot fold the test when it compiles the file.
    """
    return subnormal + subnormal > 0 and 1 + small == 1 - small


def in_default_float_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` with IEEE 754's defaults, then give the thread its own mode back."""
    if sys.platform != "linux":  # Other systems run only clients, and their C libraries differ.
        return function

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _is_default():
            return function(*args, **kwargs)
        callers = ctypes.create_string_buffer(_FENV_BYTES)
        _libc().fegetenv(callers)
        _libc().fesetenv(_FE_DFL_ENV)
        try:
            return function(*args, **kwargs)
        finally:
            _libc().fesetenv(callers)

    return guarded
