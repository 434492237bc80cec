"""The arguments of `load` as files, which a client uploads and an engine reads."""

import contextlib
import io
import json
import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelmill.arrays import as_attribute, as_operand

PathLike = str | os.PathLike[str]
# Files, or arrays by name.
Weights = PathLike | Sequence[PathLike] | Mapping[str, object]
# By name, a TensorType or an example array; or the API's list of objects.
DeclaredInputs = Mapping[str, Any] | Sequence[Mapping[str, Any]]
# Told the bytes sent so far, and in all.
Progress = Callable[[int, int], None]


class ModelFiles(NamedTuple):
    name: str
    program: Path
    weights: list[Path]
    inputs: str | None  # As JSON.
    # Whether the program was just written from an object in memory, and so cannot be damaged.
    is_fresh: bool = False


@contextlib.contextmanager
def model_files(
    program: object, name: str | None, weights: Weights | None, inputs: DeclaredInputs | None
) -> Iterator[ModelFiles]:
    with contextlib.ExitStack() as stack:

        def temporary(file_name: str) -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()), file_name)

        program_path = _program_file(program, temporary)
        if isinstance(weights, Mapping):
            paths = _saved(weights, temporary)
        elif not weights and program_path.suffix.lower() == ".onnx":
            # The names that PyTorch and Hugging Face give a model's external data.
            beside = [program_path.with_name(program_path.name + x) for x in (".data", "_data")]
            paths = [path for path in beside if path.is_file()]
        else:
            several = [weights] if isinstance(weights, str | os.PathLike) else weights or ()
            paths = [Path(os.path.expanduser(path)) for path in several]
        if name is None:
            name = re.sub(r"[^\w.-]+", "-", program_path.stem, flags=re.A).strip("_.-")[:100]
        is_fresh = not isinstance(program, str | os.PathLike)
        yield ModelFiles(name or "model", program_path, paths, _as_json(inputs), is_fresh)


@contextlib.contextmanager
def as_form(files: ModelFiles, progress: Progress | None) -> Iterator[dict[str, Any]]:
    """The keywords with which httpx streams the files."""
    paths = [("program", files.program), *(("weights", path) for path in files.weights)]
    total = sum(path.stat().st_size for _, path in paths)
    with contextlib.ExitStack() as stack:
        parts, before = [], 0
        for field, path in paths:
            file = stack.enter_context(_ReportingFile(path, progress, before, total))
            parts.append((field, (path.name, file, "application/octet-stream")))
            before += path.stat().st_size
        yield {"files": parts, "data": {} if files.inputs is None else {"inputs": files.inputs}}


class _ReportingFile(io.FileIO):
    def __init__(self, path: Path, progress: Progress | None, before: int, total: int) -> None:
        super().__init__(path)
        self._progress, self._before, self._total = progress, before, total

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        if self._progress:
            self._progress(self._before + self.tell(), self._total)
        return chunk


def _program_file(program: object, temporary: Callable[[str], Path]) -> Path:
    if isinstance(program, str | os.PathLike):
        return Path(os.path.expanduser(program))
    if hasattr(program, "SerializeToString"):  # An onnx.ModelProto.
        (path := temporary("model.onnx")).write_bytes(program.SerializeToString())
    elif hasattr(program, "mlir_module_serialized"):  # A jax.export.Exported.
        (path := temporary("model.mlirbc")).write_bytes(_serialised(program))
    else:
        raise TypeError(
            "a model's program is a file's path, an onnx.ModelProto or a jax.export.Exported, "
            f"not {type(program).__name__}"
        )
    return path


def _serialised(exported: Any) -> bytes:
    """JAX leaves unused arguments out of a module, but its callers still pass them."""
    if len(exported.module_kept_var_idx) < len(exported.in_avals):
        import jax

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in exported.in_avals]
        args, kwargs = jax.tree.unflatten(exported.in_tree, shapes)
        whole = jax.jit(exported.call, keep_unused=True)
        exported = jax.export.export(whole, platforms=exported.platforms)(*args, **kwargs)
    return bytes(exported.mlir_module_serialized)


def _saved(weights: Mapping[str, object], temporary: Callable[[str], Path]) -> list[Path]:
    """safetensors has no complex128, and .npz has no bfloat16."""
    import safetensors.numpy

    arrays = {name: np.asarray(as_operand(value)) for name, value in weights.items()}
    for name, array in arrays.items():
        if array.dtype.kind in "OSUMm" or array.dtype.names:
            raise TypeError(f"the weight {name!r} must be an array of numbers, not {array.dtype}")
    wide = {name: arrays.pop(name) for name in list(arrays) if arrays[name].dtype == np.complex128}
    paths = []
    if arrays:
        paths.append(temporary("weights.safetensors"))
        safetensors.numpy.save_file(arrays, paths[-1])
    if wide:
        paths.append(temporary("weights.npz"))
        np.savez(paths[-1], **wide)  # type: ignore[arg-type]
    return paths


def _as_json(inputs: DeclaredInputs | None) -> str | None:
    if isinstance(inputs, Mapping):
        if not all(hasattr(x, "dtype") and hasattr(x, "shape") for x in inputs.values()):
            raise TypeError(
                "declare each input as a TensorType(dtype, shape), or by an example array"
            )
        inputs = [{"name": name, "dtype": x.dtype, "shape": x.shape} for name, x in inputs.items()]

    def plain(value: Any) -> object:
        return operator.index(value) if isinstance(value, np.integer) else str(as_attribute(value))

    return None if inputs is None else json.dumps(list(inputs), default=plain)
