"""The data of initializers and constants, which is in the model's file or in one sent with it."""

import math

import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)
import numpy as np
import onnx

from compiler.errors import ProgramError, quoted
from compiler.frontend.model import Array
from compiler.frontend.onnx.graph import Constant, dtype_of
from compiler.frontend.onnx.reading.external_data import ExternalData
from compiler.frontend.onnx.reading.protobuf import Initializer
from compiler.ir.sizes import ceil_div

# This maps ONNX's number for each integer type of under 8 bits to its bits and its signedness.
NARROW_TYPES = {21: (4, False), 22: (4, True), 25: (2, False), 26: (2, True)}


def packed_bytes(initializer: Initializer, external: ExternalData) -> Array:
    """The elements of a tensor of under 8 bits, packed several to a byte as the file has them."""
    tensor, raw = initializer
    as_bytes = onnx.TensorProto()
    as_bytes.CopyFrom(tensor)
    as_bytes.data_type, bits = tensor.UINT8, NARROW_TYPES[tensor.data_type][0]
    size = ceil_div(math.prod(tensor.dims) * bits, 8)
    as_bytes.dims[:] = [size if min(tensor.dims, default=0) >= 0 and size < 2**63 else -1]
    return array_of(Initializer(as_bytes, raw), external)


def array_of(initializer: Initializer, external: ExternalData) -> Array:
    """A tensor's data, which is a view of the file if that holds it as plain bytes."""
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
