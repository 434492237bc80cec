"""Callers' values in the form that kernels and the wire need."""

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Number = bool | int | float | complex

# These are DLPack's numbers for the types of device.
CPU, CUDA, CUDA_MANAGED = 1, 2, 13


def is_python_number(value: object) -> bool:
    """NumPy's float64 and complex128 are instances of Python's types too, but have a dtype."""
    return isinstance(value, Number) and not isinstance(value, np.generic)


def holds_numbers(array: Array) -> bool:
    """False for objects, text, dates and records."""
    return array.dtype.kind not in "OSUMm" and not array.dtype.names


def has_type(value: object) -> bool:
    """Whether it states a dtype and a shape, as a `TensorType` and any library's array do."""
    return hasattr(value, "dtype") and hasattr(value, "shape")


def as_operand(value: object) -> Array | Number:
    """A Python number as it is; anything else as a row-major array in native byte order.

    NumPy's scalars have a dtype, so they become arrays. Nothing is copied without need.
    """
    if isinstance(value, Number) and not isinstance(value, np.generic):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("kernels cannot honour a mask: pass array.filled(value) instead")
    try:
        array = _from_torch(value) if hasattr(value, "resolve_conj") else np.asarray(value)
    except TypeError as error:
        if (where := cuda_device_of(value)) is None:
            raise
        raise TypeError(
            f"this array is on GPU {where[1]}, where it can only be an input of an Engine that has "
            'opened that GPU in this process, as Engine(gpu="auto") does: use one, or copy the '
            "array to the host with .get() or .cpu()"
        ) from error
    if array.dtype.isnative:
        return np.asarray(array, order="C")
    return array.astype(array.dtype.newbyteorder("="), order="C")


def as_array(value: object) -> Array:
    """As `as_operand`, but a Python number becomes an array too, of NumPy's default dtype."""
    array = np.asarray(as_operand(value))
    if not holds_numbers(array):
        raise TypeError(f"a tensor is made from an array of numbers, not {type(value).__name__}")
    return array


def cuda_device_of(value: Any) -> tuple[int, int] | None:
    """DLPack's type and number of the device that has an array, if that is an NVIDIA GPU."""
    if isinstance(value, np.ndarray | type) or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        where: tuple[int, int] = value.__dlpack_device__()
    except (BufferError, ValueError):  # It is on several devices, or on one that DLPack lacks.
        return None
    return where if where[0] in (CUDA, CUDA_MANAGED) else None


def detached(array: Any) -> Any:
    """A torch tensor without its gradient, and with its lazy signs applied; or else the array."""
    is_torch = hasattr(array, "resolve_conj")
    return array.detach().resolve_conj().resolve_neg() if is_torch else array


def _from_torch(tensor: Any) -> Array:
    tensor = detached(tensor)
    if str(tensor.dtype) == "torch.bfloat16":  # Tensor.numpy() refuses it, so pass its bits.
        bits = tensor.view(tensor.new_empty(0).short().dtype).numpy()
        return np.asarray(bits.view(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy())


def as_attribute(value: object) -> object:
    """An attribute as JSON can hold it: a dtype by name, and NumPy's numbers as Python's."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, type):  # `float` is as ambiguous as "float", and gets the same error.
        return value.__name__
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [as_attribute(item) for item in value]
    return str(value) if type(value).__module__ == "torch" else value
