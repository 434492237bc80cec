"""The values that some tracers have, for Python and NumPy to compute with while tracing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelmill.jit.tracing.tracer import Tracer


def values_of(x: Any, of: Callable[[Any], Any] = lambda value: value) -> Any:
    if type(x) is Tracer:
        return of(x.value)
    if isinstance(x, slice):
        return slice(*values_of((x.start, x.stop, x.step), of))
    if isinstance(x, dict):
        return {name: values_of(item, of) for name, item in x.items()}
    return type(x)(values_of(item, of) for item in x) if type(x) in (tuple, list) else x


def frozen(value: Any) -> Any:
    """For code that is not traced: a write there would not reach the program."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def read_only(x: Any) -> Any:
    return values_of(x, frozen)


def is_equal(array: Any, other: Any) -> bool:
    return bool(
        (array.dtype, array.shape, array.tobytes()) == (other.dtype, other.shape, other.tobytes())
    )
