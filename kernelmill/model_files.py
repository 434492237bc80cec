"""The arguments of `load` as files, which a client uploads and an engine reads."""

import contextlib
import io
import itertools
import json
import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from kernelmill.arrays import as_attribute, as_operand
from kernelmill.linked_files import WeightFile, external_data, with_shards

# The version of StableHLO in the oldest jaxlib that the `stablehlo` extra allows.
_OLDEST_STABLEHLO = "1.17.0"

PathLike = str | os.PathLike[str]
# Files, or arrays by name.
Weights = PathLike | Sequence[PathLike] | Mapping[str, object]
# By name, a TensorType or an example array; or the API's list of objects.
DeclaredInputs = Mapping[str, Any] | Sequence[Mapping[str, Any]]
# Each is a shape, a shape for each input, or by name some inputs' shapes and some named sizes.
Examples = Sequence[Sequence[Any] | Mapping[str, Any]]
# Told the bytes sent so far, and in all.
Progress = Callable[[int, int], None]


class ModelFiles(NamedTuple):
    name: str
    program: Path
    weights: list[WeightFile]
    inputs: str | None  # As JSON.
    # Whether the program was just written from an object in memory, and so cannot be damaged.
    is_fresh: bool = False
    precision: str | None = None
    warm: str | None = None  # As JSON.
    batching: bool | None = None


@contextlib.contextmanager
def model_files(
    program: object,
    name: str | None,
    weights: Weights | None,
    inputs: DeclaredInputs | None,
    precision: str | None = None,
    warm: Examples | None = None,
    batching: bool | None = None,
) -> Iterator[ModelFiles]:
    if not isinstance(batching, bool | np.bool_ | None):
        raise TypeError(f"batching must be True, False or None, not {batching!r}")
    with contextlib.ExitStack() as stack:

        def temporary(file_name: str) -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()), file_name)

        if hasattr(program, "standalone"):  # A function under `jit`.
            if weights:
                raise TypeError("a function's weights are the arrays that it captures: give none")
            alone = program.standalone(inputs or {})
            weights, inputs = alone.weights, alone.inputs
            precision = alone.precision if precision is None else precision
            (program_path := temporary(f"{alone.name}.py")).write_text(alone.text, "utf-8")
        elif _is_from_pytorch(program, "ExportedProgram"):
            from kernelmill.pytorch.exported import model_of

            if weights or inputs:
                raise TypeError("an ExportedProgram has its weights and its inputs: give neither")
            text, weights, inputs = model_of(program)
            (program_path := temporary("model.py")).write_text(text, "utf-8")
        else:
            program_path = _program_file(program, temporary)
        if isinstance(weights, Mapping):
            paths = _saved(weights, temporary)
        else:
            several = [weights] if isinstance(weights, str | os.PathLike) else weights or ()
            paths = [Path(os.path.expanduser(path)) for path in several]
        is_onnx = program_path.suffix.lower() == ".onnx"
        files = external_data(program_path, paths) if is_onnx else with_shards(paths)
        if name is None:
            name = re.sub(r"[^\w.-]+", "-", program_path.stem, flags=re.A).strip("_.-")[:100]
        is_fresh = not isinstance(program, str | os.PathLike)
        examples = None if warm is None else json.dumps(warm, default=_as_shape)
        options = precision, examples, None if batching is None else bool(batching)
        yield ModelFiles(name or "model", program_path, files, _as_json(inputs), is_fresh, *options)


@contextlib.contextmanager
def as_form(files: ModelFiles, progress: Progress | None) -> Iterator[dict[str, Any]]:
    """The keywords with which httpx streams the files."""
    fields = ["program", *["weights"] * len(files.weights)]
    named = [(files.program.name, files.program), *files.weights]
    sizes = [path.stat().st_size for _, path in named]
    total, starts = sum(sizes), itertools.accumulate(sizes, initial=0)
    with contextlib.ExitStack() as stack:
        parts = []
        for field, (name, path), size, before in zip(fields, named, sizes, starts, strict=False):
            file = stack.enter_context(_SentFile(path, size, progress, before, total))
            parts.append((field, (name, file, "application/octet-stream")))
        texts = {"inputs": files.inputs, "precision": files.precision, "warm": files.warm}
        texts["batching"] = None if files.batching is None else json.dumps(files.batching)
        yield {"files": parts, "data": {name: x for name, x in texts.items() if x is not None}}


class _SentFile(io.RawIOBase):
    """It is open only while it is read, as a model may have more files than a process may open."""

    def __init__(
        self, path: Path, size: int, progress: Progress | None, before: int, total: int
    ) -> None:
        self._path, self._size, self._position = path, size, 0
        self._progress, self._before, self._total = progress, before, total
        self._file: IO[bytes] | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        self._file = self._file or self._path.open("rb", buffering=0)
        self._file.seek(self._position)
        chunk = self._file.read(size)
        self._position += len(chunk)
        if not chunk:
            self.close()
        if self._progress:
            self._progress(self._before + self._position, self._total)
        return chunk

    def close(self) -> None:
        """A request that is sent again opens it again."""
        file, self._file = self._file, None
        if file:
            file.close()


def _is_from_pytorch(program: object, name: str) -> bool:
    """By the name of its class, so that PyTorch need not be imported."""
    kinds = type(program).__mro__
    return any(x.__name__ == name and x.__module__.startswith("torch.") for x in kinds)


def _program_file(program: Any, temporary: Callable[[str], Path]) -> Path:
    if isinstance(program, str | os.PathLike):
        return Path(os.path.expanduser(program))
    if hasattr(program, "SerializeToString"):  # An onnx.ModelProto.
        (path := temporary("model.onnx")).write_bytes(program.SerializeToString())
    elif hasattr(program, "mlir_module_serialized"):  # A jax.export.Exported.
        (path := temporary("model.mlirbc")).write_bytes(_serialised(program))
    elif _is_from_pytorch(program, "ONNXProgram"):
        program.save(path := temporary("model.onnx"), external_data=True)
    elif _is_from_pytorch(program, "Module"):
        raise TypeError(
            "a module does not say what inputs it takes, so export it with examples of them: "
            'mill.load(torch.export.export(module.eval(), (x,)), name="model")'
        )
    else:
        raise TypeError(
            "a model's program is a file's path, an onnx.ModelProto, a jax.export.Exported, or "
            f"PyTorch's ExportedProgram or ONNXProgram, not {type(program).__name__}"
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
    return _for_older_readers(bytes(exported.mlir_module_serialized))


def _for_older_readers(artifact: bytes) -> bytes:
    """A service's jaxlib may be older than ours. A module that needs a later op stays as it is."""
    from jax.interpreters import mlir
    from jaxlib.mlir.dialects import stablehlo

    # An older JAX cannot write that version, and has no need to.
    with contextlib.suppress(ValueError, TypeError), mlir.make_ir_context() as context:
        context.attach_diagnostic_handler(lambda _: True)
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        return bytes(stablehlo.serialize_portable_artifact(module, _OLDEST_STABLEHLO, True))
    return artifact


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


def _as_shape(value: Any) -> object:
    """In an example, NumPy's integers stand for sizes, and arrays for their shapes."""
    return int(value) if isinstance(value, np.integer) else list(np.shape(value))
