"""The arguments of `load` as files, which a client uploads and an engine reads."""

import contextlib
import json
import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelmill.arrays import as_attribute, as_operand, has_type, holds_numbers
from kernelmill.linked_files import WeightFile, external_data, with_shards
from kernelmill.program_files import DeclaredInputs, Weights, program_file

# An example is one shape, a shape for each input, or a dict of inputs' shapes and named sizes.
Examples = Sequence[Sequence[Any] | Mapping[str, Any]]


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
    """The files for the arguments of `load`. Those that it has to write are deleted afterwards."""
    if not isinstance(batching, bool | np.bool_ | None):
        raise TypeError(f"batching must be True, False or None, not {batching!r}")
    with contextlib.ExitStack() as stack:

        def temporary(file_name: str) -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()), file_name)

        written = program_file(program, weights, inputs, temporary)
        program_path, weights, inputs = written.path, written.weights, written.inputs
        precision = written.precision if precision is None else precision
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


def _saved(weights: Mapping[str, object], temporary: Callable[[str], Path]) -> list[Path]:
    """Write arrays to files. It may take two: safetensors has no complex128, .npz no bfloat16."""
    import safetensors.numpy

    arrays = {name: np.asarray(as_operand(value)) for name, value in weights.items()}
    for name, array in arrays.items():
        if not holds_numbers(array):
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
        if not all(map(has_type, inputs.values())):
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
