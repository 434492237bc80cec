"""A run's outputs, saved or printed."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from kernelmill.arrays import Array
from service.cli.output_files import check_destination, replacing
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


def save(arrays: Sequence[Array], paths: Sequence[Path]) -> None:
    if not _is_archive(paths[0]) and len(paths) != len(arrays):
        raise UsageError(
            f"the program has {len(arrays)} output{'s' * (len(arrays) > 1)}, and -o names "
            f"{len(paths)}: give -o once for each, or once with a .npz file"
        )
    with replacing(paths) as files:
        if paths[0].suffix.lower() == ".safetensors":
            files[0].write(_as_safetensors(arrays))
        elif _is_archive(paths[0]):
            np.savez(files[0], *arrays)
        else:
            for file, array in zip(files, arrays, strict=True):
                np.save(file, array, allow_pickle=False)


def _as_safetensors(arrays: Sequence[Array]) -> bytes:
    if any(array.dtype == np.complex128 for array in arrays):
        raise UsageError("safetensors has no complex128: save to a .npz file")
    # The library copies an array's memory as it lies, whatever its strides.
    named = {f"arr_{index}": np.asarray(array, order="C") for index, array in enumerate(arrays)}
    return safetensors.numpy.save(named)


def show(arrays: Sequence[Array]) -> None:
    for array in arrays:
        print(f"{array.dtype.name} {list(array.shape)}")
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
