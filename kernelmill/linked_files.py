"""The files that a model's own files name: ONNX's external data, and the shards of an index.

The model's author chose those names, so they are followed only within the folder of the file that
has them. What is not found there is left out, and the service then says which file it misses.
"""

import json
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

# This is how protobuf writes the key of a tensor's location.
_LOCATION_KEY = b"\n\x08location"


class WeightFile(NamedTuple):
    name: str  # What it is sent as: its location if it is external data, and else its base name.
    path: Path


def external_data(model: Path, given: Sequence[Path]) -> list[WeightFile]:
    """An ONNX model's data files: those given or, if none is, those that lie beside it."""
    locations = _relative(_locations_in(model))
    if not given:
        return [WeightFile(str(x), model.parent / x) for x in locations if _is_beside(model, x)]
    in_folder = {os.path.abspath(model.parent / x): x for x in locations}

    def location_of(path: Path) -> object:
        """A file from elsewhere goes by the longest location that its path ends with."""
        parts = Path(whole := os.path.abspath(path)).parts
        endings = (PurePosixPath(*parts[start:]) for start in range(1, len(parts)))
        return in_folder.get(whole) or next((x for x in endings if x in locations), path.name)

    return [WeightFile(str(location_of(path)), path) for path in given]


def with_shards(given: Sequence[Path]) -> list[WeightFile]:
    """The given files, and the shards of each index that are not among them."""
    paths, names = list(given), {path.name for path in given}
    for index in (path for path in given if is_index(path.name)):
        shards = _relative((shards_by_weight(index) or {}).values())
        paths += [index.parent / x for x in shards if x.name not in names and _is_beside(index, x)]
    return [WeightFile(path.name, path) for path in paths]


def is_index(file_name: str) -> bool:
    return file_name.lower().endswith(".json")


def shards_by_weight(index: Path) -> dict[str, str] | None:
    """The map in an index, such as model.safetensors.index.json. None for any other file."""
    try:
        shards = dict(json.loads(index.read_bytes())["weight_map"].items())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return shards if all(isinstance(shard, str) for shard in shards.values()) else None


def _relative(names: Iterable[str]) -> dict[PurePosixPath, None]:
    """Each path once, in order, without those that lead out of a folder on some system."""
    paths = map(PureWindowsPath, dict.fromkeys(names))
    inside = (path for path in paths if not path.anchor and ".." not in path.parts)
    return dict.fromkeys(PurePosixPath(*path.parts) for path in inside)


def _is_beside(owner: Path, relative: PurePosixPath) -> bool:
    """Whether the file is within its owner's folder, once links are followed.

    If the owner is a link, as in Hugging Face's cache, the folder that it leads to counts too.
    """
    if not os.path.isfile(path := owner.parent / relative):
        return False
    folders = owner.parent.resolve(), owner.resolve().parent
    return any(map(path.resolve().is_relative_to, folders))


def _locations_in(model: Path) -> list[str]:
    """The locations of an ONNX model's external data.

    A model that has none may hold gigabytes of weights, so it is searched before it is parsed.
    """
    if not model.stat().st_size:
        return []
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(_LOCATION_KEY) < 0:
            return []
    import onnx
    from google.protobuf.message import DecodeError, Message

    def locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            if message.data_location == message.EXTERNAL:
                yield from (str(x.value) for x in message.external_data if x.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    yield from locations(part)

    try:
        return list(locations(onnx.ModelProto.FromString(model.read_bytes())))
    except DecodeError:
        return []  # The importer says what is wrong with it.
