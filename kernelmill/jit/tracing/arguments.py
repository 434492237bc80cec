"""A call's arguments and a function's results, as flat lists and what is needed to rebuild them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelmill.arrays import as_operand
from kernelmill.jit.tracing.gpu_arrays import as_gpu_array
from kernelmill.jit.tracing.tracer import Tracer
from kernelmill.tensors import KeptTensor

# The operators and methods of an array, without those that only make, describe or show one.
_ARRAY_BEHAVIOUR = frozenset(dir(np.ndarray)) - {
    *(x for x in dir(object) if x not in ("__eq__", "__lt__", "__le__", "__gt__", "__ge__")),
    *("__array__", "__array_finalize__", "__array_interface__", "__array_priority__", "__len__"),
    *("__module__", "__setstate__", "dtype", "shape", "ndim", "size"),
}


class _Identity:
    """A key that compares an object by identity. It holds the object, so its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def is_array(x: object) -> bool:
    return isinstance(x, KeptTensor) or (hasattr(x, "__array__") and not isinstance(x, type))


def why_not_plain(array: object) -> str | None:
    """Why a trace, which follows ndarray's rules, cannot take this array. None if it can."""
    kind: Any = type(array)
    return _why_not_plain(kind)


@functools.lru_cache(maxsize=256)
def _why_not_plain(kind: Any) -> str | None:
    if issubclass(kind, KeptTensor | np.generic):
        return None
    own = [x for x in kind.__mro__ if x not in (np.ndarray, np.memmap, object)]
    if all(_ARRAY_BEHAVIOUR.isdisjoint(vars(x)) for x in own):
        return None
    cure = ".filled(value)" if issubclass(kind, np.ma.MaskedArray) else ".to_numpy(), .numpy()"
    return (
        f"a {kind.__name__} has operators and methods of its own, which jit cannot follow: "
        f"make it a plain array first, with {cure} or np.asarray(x), or keep it with put(x)"
    )


def _is_container(x: object) -> bool:
    return type(x) in (list, tuple, dict) or (isinstance(x, tuple) and hasattr(x, "_make"))


def _items(x: Any) -> Any:
    return x.values() if isinstance(x, dict) else x


def _holds_array(x: object) -> bool:
    return any(map(_holds_array, _items(x))) if _is_container(x) else is_array(x)


def _is_input(x: object) -> bool:
    return type(x) in (int, float, complex) or is_array(x)


def signature(x: Any, inputs: list[Any]) -> object:
    """All that a trace depends on in an argument. Its arrays and numbers are added to `inputs`."""
    if type(x) in (int, float, complex):
        inputs.append(x)
        return type(x)
    if is_array(x):
        x = as_gpu_array(x)
        if refusal := why_not_plain(x):
            raise TypeError(refusal)
        is_ready = type(x) is np.ndarray or isinstance(x, KeptTensor | np.generic)
        # A subclass's array is taken as a view, so that a write reaches it.
        convert = np.asarray if isinstance(x, np.ndarray) else as_operand
        inputs.append(x := x if is_ready else convert(x))
        return x.dtype, x.shape, not isinstance(x, np.ndarray) and type(x)
    if _is_container(x) and _holds_array(x):
        return (
            type(x),
            tuple(x) if isinstance(x, dict) else (),
            *[signature(item, inputs) for item in _items(x)],
        )
    return _fixed(x)


def _fixed(x: Any) -> object:
    """The key of an argument that is built into the program, as a string or a shape is."""
    if _is_container(x):
        return type(x), tuple(x) if isinstance(x, dict) else (), *map(_fixed, _items(x))
    return (
        (type(x), repr(x))
        if isinstance(x, int | float | complex | str | None | np.dtype)
        else _Identity(x)
    )


def with_tracers(
    x: Any, name: str, tracer: Callable[[str], Any], other: Callable[[Any, str], Any]
) -> Any:
    """The argument with `tracer(name)` for each input, in the order of `signature`.

    Every other item becomes `other(item, name)`.
    """
    if _is_input(x):
        return tracer(name)
    if not _is_container(x):
        return other(x, name)
    keys = x if isinstance(x, dict) else range(len(x))
    if _holds_array(x):
        return _rebuilt(
            x,
            [
                with_tracers(item, f"{name}_{key}", tracer, other)
                for key, item in zip(keys, _items(x), strict=True)
            ],
        )
    return mapped(x, lambda item: other(item, name))


def _rebuilt(like: Any, items: list[Any]) -> Any:
    if isinstance(like, dict):
        return dict(zip(like, items, strict=True))
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    """Nested lists, tuples and dicts again, with the function applied to each leaf."""
    if type(x) is Tracer or not _is_container(x):
        return function(x)
    return _rebuilt(x, [mapped(item, function) for item in _items(x)])
