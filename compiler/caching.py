"""A cached property that a fork cannot leave locked, and a cache key that is hashed once."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["HashedKey", "cached_property"]


class HashedKey:
    """A key that is hashed once.

    An LRU cache hashes its keys many times, which is slow for a model's hundreds of operands.
    """

    __slots__ = ("_hash", "parts")

    def __init__(self, *parts: object) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is HashedKey and self.parts == other.parts


if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """As `functools.cached_property`, without the lock that Python 3.11's takes.

        A child that is forked while another thread holds that lock would wait for ever.
        """

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
