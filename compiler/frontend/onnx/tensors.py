"""The data of initializers and constants, which is in the model's file or in one sent with it."""

import math

import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)
import numpy as np
import onnx

from compiler.errors import ProgramError, quoted
from compiler.frontend.model import Array
from compiler.frontend.onnx.external_data import ExternalData
from compiler.frontend.onnx.program import Constant, dtype_of
from compiler.frontend.onnx.protobuf import Initializer


def array_of(initializer: Initializer, external: ExternalData) -> Array:
    """A view of the data, where the file holds it as plain bytes."""
    tensor, raw = initializer
    dtype, shape = np.dtype(dtype_of(tensor.data_type).name), tuple(tensor.dims)
    if tensor.data_location == tensor.EXTERNAL:
        raw = external.bytes_of(tensor, math.prod(shape) * dtype.itemsize)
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


def as_constant(array: Array) -> Constant:
    flat = array.flatten()
    parts = flat.view(flat.real.dtype) if array.dtype.kind == "c" else flat
    return Constant(array.dtype.name, list(array.shape), parts.tolist())
