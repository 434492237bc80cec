"""From an execute body's inputs to the compiler's operands and their values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from compiler import pipeline
from compiler.dtypes import DType, parse_dtype
from compiler.errors import ProgramError
from compiler.request import Limits, Operand, Request, as_shape
from service.api.reading.json_input import is_list, read_array, read_number
from service.api.reading.requests import ExecuteRequest, InputWithData
from service.models.model import Model
from service.numbers import kind_of
from service.scheduling.jobs import type_of
from service.scheduling.references import TensorRef
from service.system.deadline import Deadline


class Operands(NamedTuple):
    request: Request
    # The values that are known, by position: those that the JSON holds or names, and any weights.
    values: dict[int, Any]
    # The positions of the inputs whose bytes follow the JSON, in the order of those bytes.
    raw: list[int]


def read_operands(
    asked: ExecuteRequest, model: Model | None, limits: Limits, deadline: Deadline
) -> Operands:
    values: dict[int, Any] = {}
    operands = [given.operand() for given in asked.inputs]
    with_lists, raw = [], []
    for position, given in enumerate(asked.inputs):
        if given.tensor is not None:
            values[position] = kept = TensorRef.parse(given.tensor)
            operands[position] = _kept_operand(given, kept, position)
        elif model is None and _is_bare_number(given):
            values[position] = number = read_number(given.data, _place(position))
            operands[position] = Operand(given.name, None, (), kind_of(number))
        elif given.has_data:
            with_lists.append(position)
        elif given.shape is None and asked.shape is None and model is None:
            raise ProgramError(f'inputs[{position}] needs "data", or a "shape" in a binary request')
        else:
            raw.append(position)
    # A request may name a model's inputs in any order.
    model_positions = (
        model.positions([one.name for one in operands]) if model else range(len(operands))
    )

    # A complex number is a list too, so a shape can be told from the data only by its dtype.
    dtypes: Sequence[DType | None] = ()
    if with_lists and model:
        dtypes = [parse_dtype(model.signature.inputs[at].dtype or "") for at in model_positions]
    elif with_lists:
        dtypes = pipeline.input_dtypes(asked.request_for(operands, None), limits)
    for position in with_lists:
        given, dtype = asked.inputs[position], dtypes[position]
        assert dtype is not None
        takes_default = given.shape is None and is_list(given.data)
        shape = as_shape(asked.shape if takes_default else given.shape)
        values[position] = array = read_array(
            given.data, dtype, shape, _place(position), limits.rank, deadline
        )
        operands[position] = operands[position]._replace(shape=array.shape)
        given.data = None  # This frees the JSON, which is larger than the array.
    request = asked.request_for(operands, model)
    if model is None:
        if asked.seed is not None:
            raise ProgramError('"seed" goes with a model: give an op or an expression an input')
        return Operands(request, values, raw)
    placed = {model_positions[position]: value for position, value in values.items()}
    placed.update(enumerate(model.own_values(asked.seed), len(model_positions)))
    return Operands(request, placed, [model_positions[position] for position in raw])


def _kept_operand(given: InputWithData, kept: TensorRef, position: int) -> Operand:
    dtype, shape = type_of(kept).dtype, kept.shape
    if given.has_data:
        raise ProgramError(f'inputs[{position}] has both "tensor" and "data"; give one')
    if (
        as_shape(given.shape) not in (None, shape)
        or parse_dtype(given.dtype or dtype.name) != dtype
    ):
        raise ProgramError(
            f"the tensor in inputs[{position}] is {dtype} {list(shape)}; leave its type out"
        )
    return given.operand()._replace(dtype=dtype.name, shape=shape)


def _is_bare_number(given: InputWithData) -> bool:
    is_number = given.has_data and not is_list(given.data)
    return is_number and given.dtype is None and not given.shape


def _place(position: int) -> str:
    return f"inputs[{position}].data"
