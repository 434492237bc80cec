"""Writing files so that a reader sees the old content or all of the new, never a part."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from service.errors import UsageError


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be written. Calling this first makes a slip cost no work."""
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it exists, and is not a regular file")
    if not Path(os.path.realpath(path)).parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")


@contextlib.contextmanager
def replacing(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Files to write, which take the place of `paths` only once all of them are whole."""
    for path in paths:
        check_destination(path)
    destinations = [Path(os.path.realpath(path)) for path in paths]  # A link stays a link.
    drafts = [path.with_name(f".kernelmill-{os.urandom(8).hex()}.part") for path in destinations]
    try:
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(draft.open("xb")) for draft in drafts]
            for draft, destination in zip(drafts, destinations, strict=True):
                if destination.exists():
                    shutil.copymode(destination, draft)
            yield files
        for draft, destination in zip(drafts, destinations, strict=True):
            draft.replace(destination)
    except OSError as error:
        names = ", ".join(map(str, paths))
        raise UsageError(f"cannot write {names}: {error.strerror or error}") from None
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()
