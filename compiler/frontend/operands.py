"""Matching a request's operands to a script's names, and filling in the defaults."""

import math
import unicodedata
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, DType, parse_dtype
from compiler.errors import LimitError, ProgramError, quoted
from compiler.frontend.builder import check_shape
from compiler.frontend.expression.script import Call, Name, Script
from compiler.request import Limits, NumberKind, Operand, Request, Shape

CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}


class Input(NamedTuple):
    """An operand with its defaults applied. A bare number has a `number` kind and no dtype."""

    name: str
    dtype: DType | None
    shape: Shape | None
    number: NumberKind | None


def bind(script: Script, request: Request, limits: Limits) -> list[Input]:
    operands = _named(script, request)
    if len(operands) > limits.operands:
        raise LimitError(f"{len(operands)} operands are over the limit of {limits.operands}")
    default = None if request.dtype is None else parse_dtype(request.dtype)
    # Beside a tensor, an expression's bare number is typed as a literal even under a default
    # dtype: stored as float16, an epsilon of 1e-8 would be 0.
    numbers_stay_bare = default is None or (
        request.program.expr is not None and not all(x.number for x in operands.values())
    )
    must_be_bool = script.names_that_must_be_bool()
    inputs = []
    for name, operand in operands.items():
        if operand.dtype is not None:
            dtype = parse_dtype(operand.dtype)
        elif name in must_be_bool or (operand.number == "bool" and numbers_stay_bare):
            dtype = BOOLEAN
        elif operand.number and numbers_stay_bare:
            inputs.append(Input(name, None, (), operand.number))
            continue
        elif default is None:
            raise ProgramError(
                f'operand {quoted(name)} has no dtype: give it one, or set a top-level "dtype"'
            )
        else:
            dtype = default
        shape = request.shape if operand.shape is None else operand.shape
        if shape is not None:
            check_shape(shape, limits)
        inputs.append(Input(name, dtype, shape, None))
    return inputs


def _named(script: Script, request: Request) -> dict[str, Operand]:
    used = {step.name: step for step in reversed(script.steps) if isinstance(step, Name)}
    in_order = list(dict.fromkeys(step.name for step in script.steps if isinstance(step, Name)))
    if request.program.op is not None:
        if request.operands and len(request.operands) != len(in_order):
            call = script.steps[-1]
            assert isinstance(call, Call)
            raise ProgramError(
                f"{call.op.name} takes the operands ({', '.join(in_order)}), "
                f"but was given {len(request.operands)}"
            )
        return dict(zip(in_order, request.operands or [Operand()] * len(in_order), strict=True))
    if not request.operands:
        return {name: Operand() for name in in_order if name not in CONSTANTS}
    operands: dict[str, Operand] = {}
    for index, operand in enumerate(request.operands):
        if operand.name is None:
            raise ProgramError(f"input {index} needs a name, as an expression takes inputs by name")
        # Python reads identifiers in this form, so µ and é match however they were typed.
        name = unicodedata.normalize("NFKC", operand.name.strip())
        if name in operands:
            raise ProgramError(f"two inputs are named {quoted(name)}")
        operands[name] = operand
    for name in in_order:
        if name not in operands and name not in CONSTANTS:
            raise ProgramError(
                f"{quoted(name)} is not defined; the inputs are {quoted(list(operands), 200)}",
                *used[name].position,
            )
    return operands
