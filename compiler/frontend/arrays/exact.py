"""Turning bounded tensors into ones of their exact sizes, for ops that cannot work on a bound."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from compiler.errors import ProgramError
from compiler.frontend.arrays.untyped import Untyped
from compiler.frontend.extents import Extent, SizeNeeded, extents_in, storage
from compiler.frontend.known import elements, known, scalars
from compiler.frontend.readings import current_readings
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

Result = TypeVar("Result")

_WHAT = "this array's size"


def with_sizes(work: Callable[..., Result], *args: Any) -> Result:
    """`work(*args)`, which is tried again with exact sizes if it turns out to need one."""
    try:
        return work(*args)
    except ProgramError as error:
        # Once a length has been read, an array of that exact size may meet the extent, and seem not
        # to fit it.
        has_been_read = any(x.length in (current_readings() or ()) for x in _extents(args))
        if not (isinstance(error, SizeNeeded) or has_been_read):
            raise
        tracing = current()
        sized = exact(args)
        before, tracing.makes_extents = tracing.makes_extents, False
        try:
            return work(*sized)
        finally:
            tracing.makes_extents = before


def exact(x: Any) -> Any:
    """A tensor, or a nest of lists and dicts of them, with a size in place of each extent."""
    if lengths := [extent.length for extent in _extents(x)]:
        elements(lengths, _WHAT, scalars)  # All at once, so that the program is cut only once.
    return _exact(x)


def _extents(x: object) -> Iterator[Extent]:
    if isinstance(x, Value | Untyped):
        yield from extents_in(x.shape).values()
    elif isinstance(x, Extent):
        yield x
    elif isinstance(x, list | tuple | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from _extents(item)


def _exact(x: Any) -> Any:
    if not any(_extents(x)):
        return x
    if isinstance(x, Extent):
        return known(x.length, _WHAT, scalars)
    if isinstance(x, Untyped):
        return dataclasses.replace(x, as_float=_exact(x.as_float), as_integer=_exact(x.as_integer))
    if isinstance(x, dict):
        return {name: _exact(item) for name, item in x.items()}
    if not isinstance(x, Value):
        return type(x)([_exact(item) for item in x])
    stored, ends = storage(current().builder.packed(x)), _exact(x.shape)
    # The comparison also tells the slice, by a guard, that no end is past its axis.
    ends = [end if end <= bound else bound for end, bound in zip(ends, stored.shape, strict=True)]
    return op("StridedSlice", stored, begin=[0] * len(ends), end=ends)
