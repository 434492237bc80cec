"""Matching a request's operands to a program's names, and filling in the defaults."""

import unicodedata

from compiler.dtypes import BOOLEAN, INT64, DType, parse_dtype
from compiler.errors import LimitError, ProgramError, quoted
from compiler.frontend.builder import check_shape
from compiler.frontend.expression import free_names
from compiler.frontend.expression.free_names import Role, input_roles
from compiler.frontend.expression.source import parse
from compiler.frontend.functions.table import FUNCTIONS
from compiler.frontend.functions.tensorflow import check_arity
from compiler.frontend.inputs import Input
from compiler.frontend.names import find_op
from compiler.request import Limits, Operand, Program, Request

# How many operands an op that takes any number has, if the request does not list them.
_USUAL_COUNT = 2


def input_names(program: Program, limits: Limits, optional: bool = False) -> list[str]:
    """The inputs that a program needs, in order. It takes no dtypes or shapes.

    With `optional`, also those that it can do without: constants, and parameters with defaults.
    """
    if optional and program.expr is not None:
        return list(input_roles(parse(program.expr, limits), optional))
    return list(_roles(program, limits, 0))


def output_names(program: Program, limits: Limits) -> tuple[str | None, ...]:
    """The names in an expression's last line, with None for each part that is no plain name."""
    return () if program.expr is None else free_names.output_names(parse(program.expr, limits))


def own_dtypes(program: Program, limits: Limits) -> dict[str, str]:
    """The dtypes of the inputs that are conditions or indices, which ignore the default dtype."""
    dtypes = {"condition": BOOLEAN.name, "indices": INT64.name}
    return {
        name: dtypes[role] for name, role in _roles(program, limits, 0).items() if role in dtypes
    }


def bind(request: Request, limits: Limits) -> list[Input]:
    """The request's operands as inputs, each with its name, dtype and shape."""
    if len(request.operands) > limits.operands:
        raise _too_many(len(request.operands), limits)
    if request.program.format:
        return [_declared(at, operand, limits) for at, operand in enumerate(request.operands)]
    is_complete = request.operands and all(x.dtype for x in request.operands)
    is_op = request.program.expr is None
    roles = (
        {} if is_complete and not is_op else _roles(request.program, limits, len(request.operands))
    )
    if len(roles) > limits.operands and not request.operands:
        raise _too_many(len(roles), limits)
    if is_op or not request.operands:
        operands = dict(zip(roles, request.operands or [Operand()] * len(roles), strict=True))
    else:
        operands = _by_name(request.operands)
    default = None if request.dtype is None else parse_dtype(request.dtype)
    # Beside a tensor, an expression's bare number is typed as a literal even under a default
    # dtype: stored as float16, an epsilon of 1e-8 would be 0.
    numbers_stay_bare = default is None or (
        not is_op and not all(x.number for x in operands.values())
    )
    inputs = []
    for position, (name, operand) in enumerate(operands.items()):
        role = roles.get(name, "value")
        dtype: DType | None
        if operand.dtype is not None:
            dtype = parse_dtype(operand.dtype)
        elif operand.number == "bool" and (numbers_stay_bare or role == "condition"):
            dtype = BOOLEAN
        elif operand.number and (numbers_stay_bare or role != "value"):
            inputs.append(Input(position, name, None, (), operand.number, operand.values))
            continue
        elif role == "condition":
            dtype = BOOLEAN
        elif (dtype := INT64 if role == "indices" and default is not BOOLEAN else default) is None:
            raise ProgramError(
                f'operand {quoted(name)} has no dtype: give it one, or set a top-level "dtype"'
            )
        shape = request.shape if operand.shape is None else operand.shape
        if shape is not None:
            check_shape(shape, limits)
        number = operand.number if operand.number == "bool" and dtype is BOOLEAN else None
        inputs.append(Input(position, name, dtype, shape, number, operand.values))
    return inputs


def _declared(position: int, operand: Operand, limits: Limits) -> Input:
    """An imported model's operands come in its own order, each with its dtype and shape."""
    check_shape(shape := operand.shape or (), limits)
    dtype = parse_dtype(operand.dtype or "")
    return Input(position, operand.name or "", dtype, shape, None, operand.values, operand.constant)


def _too_many(count: int, limits: Limits) -> LimitError:
    return LimitError(f"{count} operands are over the limit of {limits.operands}")


def _roles(program: Program, limits: Limits, count: int) -> dict[str, Role]:
    if program.expr is not None:
        return input_roles(parse(program.expr, limits))
    op = find_op(program.op or "", FUNCTIONS)
    if count:
        check_arity(op, count)
    names = (
        [f"{op.inputs[0]}{at}" for at in range(count or _USUAL_COUNT)] if op.variadic else op.inputs
    )
    return {
        name: "condition" if at in op.conditions else "indices" if at in op.indices else "value"
        for at, name in enumerate(names)
    }


def _by_name(given: tuple[Operand, ...]) -> dict[str, Operand]:
    operands: dict[str, Operand] = {}
    for index, operand in enumerate(given):
        if operand.name is None:
            raise ProgramError(f"input {index} needs a name, as an expression takes inputs by name")
        # Python reads identifiers in this form, so µ and é match however they were typed.
        name = unicodedata.normalize("NFKC", operand.name.strip())
        name = name if name.isidentifier() else operand.name
        if name in operands:
            raise ProgramError(f"two inputs are named {quoted(name)}")
        operands[name] = operand
    return operands
