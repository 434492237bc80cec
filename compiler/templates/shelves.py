"""Templates that outlive their process. Those of one family lie in numbered slots."""

import hashlib
from collections.abc import Iterator
from typing import Protocol

from compiler.caching import HashedKey, cached_property
from compiler.digests import digest_of
from compiler.plan import Origin
from compiler.templates.format import decode, encode
from compiler.templates.formulas import Template

_SLOTS = 32


class Shelf(Protocol):
    """A cache of bytes. It may lose anything, but gives back only what was put under that key."""

    def read(self, key: str) -> bytes | None: ...
    def write(self, key: str, value: bytes) -> None: ...


class Shelved:
    """One family's templates on a shelf."""

    def __init__(self, shelf: Shelf, family: HashedKey, target: str) -> None:
        self.shelf, self._family, self._target = shelf, family, target

    def __iter__(self) -> Iterator[tuple[Template, Origin]]:
        for key in self._keys:
            if (text := self.shelf.read(key)) is None:
                return
            if found := decode(text):
                yield found

    def add(self, template: Template, origin: Origin) -> None:
        """Puts it in the first free slot. If two processes race for that, one template is lost."""
        if (text := encode(template, origin)) is None:
            return
        for key in self._keys:
            if (taken := self.shelf.read(key)) is None:
                return self.shelf.write(key, text)
            if taken == text:
                return

    @cached_property
    def _keys(self) -> list[str]:
        family = hashlib.sha256(repr(self._family.parts).encode()).hexdigest()
        digest = digest_of(self._target, family)
        return [f"plan-{digest}-{slot}" for slot in range(_SLOTS)]
