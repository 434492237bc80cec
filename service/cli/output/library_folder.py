"""Unpacking an exported library into a folder that may hold others, and the user's own files."""

import re
import shutil
import zipfile
from pathlib import Path

from service.cli.output.files import replacing
from service.errors import UsageError


def write_library(archive: zipfile.ZipFile, folder: Path, name: str) -> bool:
    """Write the library's files, and say whether they replace an earlier export of its name."""
    # Only the last part of a name counts, so that no service's answer can leave the folder.
    members = {folder / Path(member).name: member for member in archive.namelist()}
    is_earlier = _starts_with(folder / f"{name}.h", f"/* {name}, exported by Kernelmill ")
    for path in filter(Path.exists, members):
        is_ours = is_earlier
        if path.name == "Makefile":
            # All the libraries in a folder share one. An older export may have left its own.
            is_ours = _starts_with(
                path,
                "# Builds each library that Kernelmill ",
                f"# Builds {name} with a C compiler ",
            )
        if not is_ours:
            raise UsageError(
                f"{path} is not from an export of {name}, and would be overwritten: "
                "move it, or give -o another folder"
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None
    with replacing(list(members)) as files:
        for member, file in zip(members.values(), files, strict=True):
            shutil.copyfileobj(archive.open(member), file)
    # A build that takes NAME.*.o must not meet the earlier export's code or weights.
    code = re.compile(rf"{re.escape(name)}\.((x86_64_v\d|team|weights)\.o|sm_\w+\.(cubin|ptx))")
    for path in set(folder.iterdir()) - members.keys():
        if is_earlier and code.fullmatch(path.name):
            path.unlink()
    return is_earlier


def _starts_with(path: Path, *beginnings: str) -> bool:
    return path.is_file() and path.read_text(errors="replace").startswith(beginnings)
