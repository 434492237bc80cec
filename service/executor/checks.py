"""What a call must satisfy before its plan may run."""

import itertools
import math
import weakref
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from compiler.errors import LimitError, ProgramError, quoted
from compiler.plan import Form, Plan
from compiler.request import Operand
from kernelmill.tensors import Keep
from service.executor.weights import Weight
from service.numbers import NUMPY_DTYPES, number_as_array

# This stands for every output's position while it is not known how many outputs there are.
EVERY_OUTPUT = -1

_NUMBERS = (bool, int, float, complex, np.generic)
_bytes_by_form = weakref.WeakKeyDictionary[Form, int]()


def output_bytes(plan: Plan) -> int:
    """What running a plan allocates: its outputs and its scratch space."""
    return sum(output.nbytes for output in plan.outputs) + sum(plan.scratch_bytes)


def check_runnable(plan: Plan, max_output_bytes: int) -> None:
    if plan.steps is None:
        raise ProgramError("give each input a shape, or its data")
    needed = output_bytes(plan) + (_setup_bytes(plan) if plan.setups else 0)
    if needed > max_output_bytes:
        raise LimitError(
            f"the outputs and scratch space would take {needed:,} bytes, and the limit is "
            f"{max_output_bytes:,}; check the shapes for a broadcast you did not intend"
        )
    # The inputs that come from constant operands are arrays already, and so need no check.
    given = itertools.chain(plan.request.operands, itertools.repeat(Operand()))
    inputs = [x for x, operand in zip(plan.inputs, given, strict=False) if not operand.constant]
    for dtype, shape in {x[:2] for x in (*inputs, *plan.outputs)}:
        check_addressable(shape or (), dtype.itemsize)


def _setup_bytes(plan: Plan) -> int:
    """What set-ups add to a run's memory: the largest scratch space, and any growth of weights."""
    if (known := _bytes_by_form.get(plan.form)) is None:
        sources = {position for setup in plan.setups for position in setup.sources}
        made = sum(x.result.nbytes for x in plan.setups)
        used = sum(plan.inputs[i].nbytes for i in sources)
        known = max(sum(x.scratch_bytes) for x in plan.setups) + max(0, made - used)
        _bytes_by_form[plan.form] = known
    return known


def check_addressable(shape: Sequence[int], itemsize: int) -> None:
    """Refuse a shape of 2^63 bytes or more, as NumPy does even if one of its sizes is 0."""
    if math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise LimitError(f"the shape {list(shape)} is too large to address")


def check_count(plan: Plan, inputs: Sequence[object]) -> None:
    if len(inputs) != len(plan.inputs):
        raise ProgramError(f"the program takes {len(plan.inputs)} inputs, and got {len(inputs)}")


def as_planned(plan: Plan, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, with numbers as arrays. Kernels trust their sizes, so each one is checked.

    Besides dense arrays, whatever has a dtype and a shape passes as it is, such as a weight.
    """
    check_count(plan, inputs)
    values = list(inputs)
    for position, (value, tensor) in enumerate(zip(inputs, plan.inputs, strict=True)):
        dtype = NUMPY_DTYPES[tensor.dtype]
        if type(value) is Weight and value.dtype is dtype and value.shape == tensor.shape:
            continue  # A model has hundreds, so they take the shortest way.
        if isinstance(value, _NUMBERS):
            number = value.item() if isinstance(value, np.generic) else value
            value = values[position] = number_as_array(number, tensor, position)
        is_dense = not isinstance(value, np.ndarray) or value.flags.c_contiguous
        if value.shape != tensor.shape or value.dtype != dtype or not is_dense:
            raise ProgramError(
                f"input {quoted(tensor.name or position)} must be a dense {tensor.dtype} array of "
                f"shape {list(tensor.shape or ())}, not {value.dtype} {list(value.shape)}"
            )
    return values


def kept_of(keep: Keep, plan: Plan) -> frozenset[int]:
    """The positions of the plan's outputs that `keep` names.

    The first part of a program that is cut may not know the outputs, so they are checked later.
    """
    if not plan.is_probe:
        return kept_positions(keep, len(plan.outputs))
    if isinstance(keep, bool | np.bool_):
        return frozenset([EVERY_OUTPUT] if keep else [])
    return kept_positions(keep, plan.limits.operands)


def kept_positions(keep: Keep, outputs: int) -> frozenset[int]:
    if isinstance(keep, bool | np.bool_):
        return frozenset(range(outputs if keep else 0))
    is_list = isinstance(keep, list | tuple | range | np.ndarray)
    if not is_list or not all(x is not bool and issubclass(x, Real) for x in set(map(type, keep))):
        raise ProgramError(f"keep is true, false or a list of output positions, not {quoted(keep)}")
    positions = frozenset(range(outputs))
    if unknown := [position for position in keep if position not in positions]:
        raise ProgramError(
            f"keep names output {quoted(unknown[0])}, and the outputs are 0 to {outputs - 1}"
        )
    return frozenset(map(int, keep))
