"""A run's outputs, saved or printed."""

import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from kernelmill.arrays import Array
from service.cli.output.files import check_destination, replacing
from service.errors import UsageError

_MOST_PRINTED = 1000
_ARCHIVES = (".npz", ".safetensors")


def check_paths(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in (".npy", *_ARCHIVES):
            raise UsageError(
                f"an output's name gives its format: end {path} with .npy, .npz or .safetensors"
            )
        if _is_archive(path) and len(paths) > 1:
            raise UsageError(f"{path} would take every output: give it as the only -o")
        check_destination(path)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise UsageError("two outputs would go to the same file")


def save(arrays: Sequence[Array], paths: Sequence[Path], names: Sequence[str] = ()) -> None:
    named = dict(zip(names or [f"arr_{at}" for at in range(len(arrays))], arrays, strict=True))
    if not _is_archive(paths[0]) and len(paths) != len(arrays):
        raise UsageError(
            f"the program has {len(arrays)} output{'s' * (len(arrays) > 1)}, and -o names "
            f"{len(paths)}: give -o once for each, or once with a .npz file"
        )
    with replacing(paths) as files:
        if paths[0].suffix.lower() == ".safetensors":
            files[0].write(_as_safetensors(named))
        elif _is_archive(paths[0]):
            with zipfile.ZipFile(files[0], "w") as archive:  # savez could not name one "file".
                for name, array in named.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
        else:
            for file, array in zip(files, arrays, strict=True):
                np.save(file, array, allow_pickle=False)


def _as_safetensors(named: dict[str, Array]) -> bytes:
    if any(array.dtype == np.complex128 for array in named.values()):
        raise UsageError("safetensors has no complex128: save to a .npz file")
    # The library copies an array's memory as it lies, whatever its strides.
    return safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in named.items()})


def show(arrays: Sequence[Array], names: Sequence[str] = ()) -> None:
    for position, array in enumerate(arrays):
        label = f"{names[position]}: " if names else ""
        print(f"{label}{array.dtype.name} {list(array.shape)}")
        # Each value's own text is the shortest that reads back the same, and has no shared scale.
        print(
            np.array2string(
                array, 100, separator=", ", threshold=_MOST_PRINTED, formatter={"all": str}
            )
        )
    if any(array.size > _MOST_PRINTED for array in arrays):
        print("kernelmill: that is only a part; -o FILE.npy saves it all", file=sys.stderr)


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() in _ARCHIVES
