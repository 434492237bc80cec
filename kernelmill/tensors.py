"""Tensors that stay on a device between calls."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelmill.arrays import Array

# Which of a call's outputs stay on the device: none, all, or those at these positions.
Keep = bool | Sequence[int]


class KeptTensor(abc.ABC):
    """A tensor on a device. It never changes, is an input like any array, and frees itself."""

    id: str | None = None  # What a service knows it by.

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], device: str) -> None:
        self.dtype = dtype
        self.shape = shape
        self.device = device

    @abc.abstractmethod
    def numpy(self) -> Array:
        """Its value, in a new array."""

    @abc.abstractmethod
    def delete(self) -> None:
        """Free it now. Doing so twice is harmless."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a kept tensor becomes an array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __eq__(self, other: object) -> bool:
        """Compare by identity. Numbers and arrays are refused, as that would mislead."""
        if isinstance(other, int | float | complex | list | np.ndarray | np.generic):
            raise TypeError("compare a kept tensor in an expression, or compare its .numpy()")
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<kept {self.dtype.name}{list(self.shape)} on the {self.device.upper()}>"

    def __reduce__(self) -> Any:
        raise TypeError("a kept tensor cannot be pickled; use its .numpy()")

    def __copy__(self) -> "KeptTensor":
        return self

    def __deepcopy__(self, _: object) -> "KeptTensor":
        return self
