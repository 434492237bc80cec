"""Inputs whose values decide a plan, as `n` does in `range(n)`. Each value has its own plan."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from compiler.errors import ProgramError, ValuesNeeded, quoted
from compiler.request import Request
from kernelmill.arrays import Number
from service.executor.tensors import DeviceTensor
from service.executor.weights import Weight

_FEW_VALUES = 1024


class Undecided(NamedTuple):
    """A request whose plan needs the values of the input at `position`."""

    request: Request
    position: int
    # These are the arguments of the `ValuesNeeded` that planning raised.
    details: tuple[object, ...]

    @classmethod
    def of(cls, request: Request, error: ValuesNeeded) -> "Undecided":
        return cls(request, error.position, error.args)

    def error(self) -> ValuesNeeded:
        error = ValuesNeeded(*self.details)  # type: ignore[arg-type]
        error.position = self.position
        return error


def is_quick_to_read(value: object) -> bool:
    """Whether `decided` would read no device, no file and no long array to get this value."""
    if isinstance(value, np.ndarray):
        return value.size <= _FEW_VALUES
    return not isinstance(value, DeviceTensor | Weight)


def decided(needed: Undecided, inputs: Mapping[int, object]) -> Request:
    """The request with the values of the input that its planning stopped at."""
    if needed.position not in inputs:
        raise needed.error()
    value, operands = inputs[needed.position], list(needed.request.operands)
    operand = operands[needed.position]
    if isinstance(value, DeviceTensor | Weight):
        value = value.numpy() if isinstance(value, DeviceTensor) else value.value()
    if isinstance(value, np.ndarray):
        values = tuple(value.ravel().tolist())
    elif isinstance(value, Number):
        values = (value,)
    else:
        raise ProgramError(
            f"input {quoted(operand.name or needed.position)} decides a shape or a count, so it "
            "cannot be a kept tensor: send its data"
        )
    operands[needed.position] = operand._replace(values=values)
    return needed.request._replace(operands=tuple(operands))
