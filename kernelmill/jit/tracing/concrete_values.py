"""The concrete values of tracers that depend on no array argument.

NumPy computes them while tracing, for Python to branch on or to pass to a function that we lack.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from compiler.frontend.arrays.cells import Cell
from compiler.ir.value import Value
from kernelmill.jit.tracing.tracer import UNKNOWN, Tracer

# An array of up to this size always has its value worked out.
_ALWAYS_COMPUTED = 4096
# Larger ones, such as a mask, share this many elements in a whole trace.
_LARGE_ELEMENTS = 2**24

# Does what a line does in NumPy, given the function that turns tracers into their values.
Eager = Callable[[Callable[[Any], Any]], Any]


class ConcreteValues:
    def __init__(self) -> None:
        self._elements_left = _LARGE_ELEMENTS
        self._stale: set[Cell] = set()

    def has_value(self, tracer: Tracer) -> bool:
        content = tracer.content
        is_stale = isinstance(content, Cell) and content.root in self._stale
        return tracer.value is not UNKNOWN and not is_stale

    def forget(self, root: Cell) -> None:
        """Note that this memory has been assigned something that has no concrete value."""
        self._stale.add(root)

    def computed(self, eager: Eager | None, involved: Iterable[object]) -> Any:
        """What NumPy gives, or UNKNOWN if the operands and results `involved` are too large."""
        if eager is None:
            return UNKNOWN
        size = max((x.size for x in involved if isinstance(x, Value)), default=0)
        if size > _ALWAYS_COMPUTED:
            if size > self._elements_left:
                return UNKNOWN
            self._elements_left -= size
        with np.errstate(all="ignore"):
            return eager(values_of)


def values_of(x: Any, of: Callable[[Any], Any] = lambda value: value) -> Any:
    """`x`, with `of(value)` in place of each tracer in it."""
    if type(x) is Tracer:
        return of(x.value)
    if isinstance(x, slice):
        return slice(*values_of((x.start, x.stop, x.step), of))
    if isinstance(x, dict):
        return {name: values_of(item, of) for name, item in x.items()}
    return type(x)(values_of(item, of) for item in x) if type(x) in (tuple, list) else x


def frozen(value: Any) -> Any:
    """A read-only view for code that is not traced, whose writes would not reach the program."""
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
