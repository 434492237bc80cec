"""How a request names a model: `NAME` for its latest version, or `NAME:VERSION`."""

import re
from typing import NamedTuple

from compiler.errors import ProgramError, quoted
from service.errors import NotFoundError

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"
VERSION_PATTERN = r"[1-9][0-9]{0,8}"

_REFERENCE = re.compile(rf"({NAME_PATTERN})(?::({VERSION_PATTERN}))?")


class Reference(NamedTuple):
    name: str
    version: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if not (found := _REFERENCE.fullmatch(text)):
            raise ProgramError(
                f"{quoted(text)} does not name a model: a name is up to 100 letters, digits, dots, "
                "dashes and underscores, starting with a letter or digit, and may be followed by "
                "a version, as in minilm:2"
            )
        return cls(found[1], int(found[2]) if found[2] else None)

    def not_found(self, versions: list[int]) -> NotFoundError:
        if not versions:
            return NotFoundError(f"there is no model {self.name!r}")
        return NotFoundError(
            f"the model {self.name!r} has no version {self.version}; it has {quoted(versions, 200)}"
        )


def checked_name(text: str) -> str:
    """The name for a new version, whose number is not the caller's to choose."""
    name, version = Reference.parse(text)
    if version is not None:
        raise ProgramError(f"versions are numbered as they are added: use the name {name!r} alone")
    return name
