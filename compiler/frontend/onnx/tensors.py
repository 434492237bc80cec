"""The data of initializers and constants, which is in the model's file or in one sent with it."""

import math
from collections.abc import Mapping
from pathlib import PurePosixPath, PureWindowsPath

import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)
import numpy as np
import onnx

from compiler.errors import ProgramError, quoted
from compiler.frontend.model import Array
from compiler.frontend.onnx.program import Constant, dtype_of
from compiler.frontend.onnx.protobuf import Initializer


def array_of(initializer: Initializer, files: Mapping[str, memoryview]) -> Array:
    """A view of the data, where the file holds it as plain bytes."""
    tensor, raw = initializer
    dtype, shape = np.dtype(dtype_of(tensor.data_type).name), tuple(tensor.dims)
    if tensor.data_location == tensor.EXTERNAL:
        raw = _external(tensor, files, math.prod(shape) * dtype.itemsize)
    try:
        if min(shape, default=0) < 0:
            raise ValueError
        if raw is None:
            array = onnx.numpy_helper.to_array(tensor)
        else:
            array = np.frombuffer(raw, dtype).reshape(shape)
    except (ValueError, TypeError, OverflowError):
        raise ProgramError(
            f"the data of tensor {quoted(tensor.name)} does not fit {dtype} {quoted(list(shape))}"
        ) from None
    return array


def _external(tensor: onnx.TensorProto, files: Mapping[str, memoryview], size: int) -> memoryview:
    """The location is only ever looked up among the names that were sent: no path is opened."""
    entries = {entry.key: str(entry.value) for entry in tensor.external_data}
    location = entries.get("location", "")
    path, what = PureWindowsPath(location), f"the data of tensor {quoted(tensor.name)}"
    if path.anchor or ".." in path.parts:
        raise ProgramError(f"{what} is in {quoted(location)}, a path that leaves the upload")
    file = files.get(str(PurePosixPath(*path.parts)), files.get(path.name))
    if file is None:
        raise ProgramError(f"{what} is in {quoted(location)}: send that file too, as weights")
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not all(x.isdecimal() and len(x) < 20 for x in (offset, length)):
        raise ProgramError(f"{what} has the offset {quoted(offset)} and length {quoted(length)}")
    if (end := int(offset) + int(length)) > len(file):
        raise ProgramError(
            f"{quoted(location)} is truncated: it has {len(file):,} bytes, and {what} ends "
            f"at {end:,}"
        )
    return file[int(offset) : end]


def as_constant(array: Array) -> Constant:
    flat = array.flatten()
    parts = flat.view(flat.real.dtype) if array.dtype.kind == "c" else flat
    return Constant(array.dtype.name, list(array.shape), parts.tolist())
