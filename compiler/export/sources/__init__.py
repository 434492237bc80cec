"""The parts of a library that are the same for every program."""

import string
from importlib import resources


def filled(source: str, library: str, **parts: object) -> str:
    """A source with its $placeholders filled. $name is the library's, and $NAME is in capitals."""
    text = resources.files(__name__).joinpath(source).read_text()
    return string.Template(text).substitute(parts, name=library, NAME=library.upper())
