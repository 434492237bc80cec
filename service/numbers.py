"""Converting Python's numbers to a dtype, and refusing any that the dtype cannot hold."""

import functools
import math
from typing import Any

import numpy as np

from compiler.dtypes import BFLOAT16, DTYPES, DType
from compiler.errors import ProgramError, quoted
from compiler.float_mode import in_default_float_mode
from compiler.plan import Tensor
from compiler.request import NumberKind
from kernelmill.arrays import Array, Number
from kernelmill.wire import numpy_dtype

NUMPY_DTYPES: dict[Any, np.dtype[Any]] = {dtype: numpy_dtype(dtype.name) for dtype in DTYPES}


@functools.lru_cache(64)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name is cached, as NumPy works it out each time and a model has hundreds of inputs."""
    return dtype.name


def kind_of(number: Number) -> NumberKind:
    if isinstance(number, int):
        return "bool" if isinstance(number, bool) else "int"
    return "float" if isinstance(number, float) else "complex"


def overflow_threshold(dtype: DType) -> float:
    """The smallest magnitude that rounds to infinity."""
    return (2 - dtype.epsilon / 2) * 2.0**dtype.exponent_bias if dtype.bits < 64 else math.inf


def misfit(number: Number, dtype: DType) -> str | None:
    """Why the dtype cannot hold the number, or None if it can. Floats may round."""
    if isinstance(number, complex):
        if dtype.kind != "complex":
            return "it is complex"
        return misfit(number.real, dtype) or misfit(number.imag, dtype)
    if dtype.kind in ("float", "complex"):
        if isinstance(number, float) and not math.isfinite(number):
            return None
        part = dtype.part
        # The second bound is float64's, which a large integer can pass.
        fits = abs(number) < overflow_threshold(part) and abs(number) < 2**1024 - 2**970
        return None if fits else f"the largest is {part.largest:g}"
    if dtype.kind == "bool":
        return None if number in (0, 1) else "write true or false"
    if isinstance(number, float) and not number.is_integer():
        return "it is not a whole number"
    return None if dtype.min <= number <= dtype.max else f"the range is {dtype.min} to {dtype.max}"


@in_default_float_mode
def narrowed(values: Array, dtype: DType) -> Array:
    """float64 values in a float dtype, rounded once."""
    if dtype is not BFLOAT16:
        return values.astype(NUMPY_DTYPES[dtype], copy=False)
    # ml_dtypes goes through float32. Rounding that step to odd keeps the second one right.
    single = values.astype(np.float32)
    overshot = np.abs(single) > np.abs(values)
    odd = (single.view(np.uint32) - overshot) | (single != values)
    return np.asarray(odd, np.uint32).view(np.float32).astype(NUMPY_DTYPES[dtype])


@in_default_float_mode
def number_as_array(number: Any, tensor: Tensor, position: int) -> Array:
    """A bare number as the array that the plan reads it from."""
    for dtype in tensor.used_as or (tensor.dtype,):
        if reason := misfit(number, dtype):
            raise ProgramError(
                f"input {quoted(tensor.name or position)} is {_shown(number)}, "
                f"which {dtype} cannot hold: {reason}"
            )
    if tensor.dtype is BFLOAT16:
        return narrowed(np.array(number, np.float64), BFLOAT16)
    return np.array(int(number) if tensor.dtype.is_integer else number, NUMPY_DTYPES[tensor.dtype])


def _shown(number: Number) -> str:
    # Python refuses to print an integer of thousands of digits.
    huge = isinstance(number, int) and number.bit_length() > 1024
    return "a number of hundreds of digits" if huge else quoted(number)
