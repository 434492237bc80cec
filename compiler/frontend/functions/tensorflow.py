"""Calling an op by its own name, under TensorFlow's rules: dtypes never mix."""

import functools
from collections.abc import Mapping, Sequence

from compiler.dtypes import BOOLEAN, INT64, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import known_number
from compiler.frontend.arrays.conversion import array, as_operand
from compiler.frontend.arrays.untyped import (
    KINDS,
    WIDEST,
    Operand,
    dtype_alone,
    highest_kind,
    kind_of,
    on_numbers,
    typed,
    widest,
)
from compiler.frontend.builder import Attrs
from compiler.frontend.functions.table import FUNCTIONS, Function
from compiler.frontend.names import find_op, normalised
from compiler.frontend.tracing import current
from compiler.ir.value import Value
from compiler.ops.table import Op

# The attributes that TensorFlow's Python functions take right after their one operand.
_SECOND_ARGUMENTS = ("axis", "to", "shape", "perm", "k", "multiples", "paddings", "alpha")
_ELEMENTWISE_TWIN = {"Max": "maximum", "Min": "minimum"}


@functools.lru_cache(maxsize=1024)
def op_function(spelling: str) -> Function:
    """The op with this spelling, as a function of the language."""
    op = find_op(spelling, FUNCTIONS)

    def call(*args: object, **keywords: object) -> object:
        operands = list(args)
        if op.variadic and operands and isinstance(operands[0], list | tuple):
            operands = [*operands[0]]
            keywords = _by_position(op, args[1:], keywords)
        elif len(op.inputs) == 1 and not op.variadic and op.name not in _ELEMENTWISE_TWIN:
            operands, keywords = operands[:1], _by_position(op, args[1:], keywords)
        attrs = op.parse_attrs({name: _attribute(x, name) for name, x in keywords.items()})
        results = apply_op(op, spelling, operands, attrs, in_expression=True)
        return results[0] if len(results) == 1 and op.name != "Split" else tuple(results)

    return Function(op.name, call, elementwise=op.elementwise)


def _by_position(
    op: Op, extra: Sequence[object], keywords: Mapping[str, object]
) -> dict[str, object]:
    first = op.attrs[0].name if op.attrs else None
    if not extra:
        return dict(keywords)
    if len(extra) > 1 or first not in _SECOND_ARGUMENTS or first in keywords or op.name == "Split":
        check_arity(op, len(op.inputs) + len(extra), spread=False)
    return {str(first): extra[0], **keywords}


def _attribute(x: object, name: str, depth: int = 0) -> object:
    if isinstance(x, list | tuple):
        if depth == 2:
            raise ProgramError(f"the lists of attribute {name} are nested too deeply")
        current().spend(len(x))
        return tuple(_attribute(item, name, depth + 1) for item in x)
    if isinstance(x, Function) and x.as_dtype:
        return x.name  # TensorFlow and NumPy disagree on `float`, and the name's error says so.
    return x if x is None or isinstance(x, str | DType) else known_number(x, f"attribute {name}")


def check_arity(op: Op, given: int, spread: bool = True) -> None:
    if given == len(op.inputs) or (op.variadic and given and spread):
        return
    advice = f"{op.name} takes the operands ({', '.join(op.inputs)}), but was given {given}"
    if given > len(op.inputs) and op.attrs:
        advice += f"; attributes go by keyword, as in {op.attrs[0].name}=..."
    if given == 2 and op.name in _ELEMENTWISE_TWIN:
        advice += f"; to compare two values use {_ELEMENTWISE_TWIN[op.name]}(x, y)"
    raise ProgramError(advice)


def apply_op(
    op: Op, spelling: str, given: Sequence[object], attrs: Attrs, in_expression: bool
) -> Sequence[Operand]:
    """The op's results, once the numbers and lists among its operands have been given dtypes."""
    check_arity(op, len(given))
    if not op.elementwise:
        current().need_shapes(op.name)
    current().spend(len(given))
    builder, own_dtypes = current().builder, op.conditions | op.indices
    shared = [x for at, x in enumerate(given) if at not in own_dtypes]
    tensors = [x for x in shared if isinstance(x, Value)]
    operands = [
        array(x, tensors[0].dtype)
        if isinstance(x, list | tuple) and tensors and at not in own_dtypes
        else as_operand(x)
        for at, x in enumerate(given)
    ]
    data = [x for at, x in enumerate(operands) if at not in own_dtypes]
    numbers = [x for x in data if not isinstance(x, Value)]

    def call(*values: Value) -> Sequence[Value]:
        """Applies the op, with `values` in place of the operands that share a dtype."""
        _check_spelling(op, spelling, values)
        rest = iter(values)
        args = [
            next(rest)
            if at not in own_dtypes
            else x
            if isinstance(x, Value)
            else typed(x, BOOLEAN if at in op.conditions else INT64)
            for at, x in enumerate(operands)
        ]
        return builder.apply(op, args, attrs)

    if data and len(numbers) == len(data):
        kind = highest_kind(numbers)
        if any(isinstance(value, DType) for _, value in attrs):
            return call(*map(widest, numbers))
        if in_expression and op.elementwise and op.widens_halves and kind != "bool":
            wide = next(
                (WIDEST[k] for k in KINDS[KINDS.index(kind) :] if WIDEST[k] in op.dtypes), None
            )
            if wide is not None:
                return [on_numbers(op.name, lambda *values: call(*values)[0], wide, numbers)]
    dtype = _shared_dtype(op, data, in_expression)
    return call(*[typed(x, dtype) for x in data])


def _shared_dtype(op: Op, data: Sequence[Operand], in_expression: bool) -> DType:
    dtypes = list(dict.fromkeys(x.dtype for x in data if isinstance(x, Value)))
    if len(dtypes) > 1:
        wider = max(dtypes, key=lambda dtype: (KINDS.index(kind_of(dtype)), dtype.bits))
        fix = f'cast(..., to="{wider}")' if in_expression else "Cast"
        raise ProgramError(
            f"{op.name} was given {dtypes[0]} and {dtypes[1]}, and under TensorFlow's names "
            f"dtypes never mix by themselves: convert one with {fix}"
        )
    numbers = [x for x in data if not isinstance(x, Value)]
    if dtypes or not numbers:
        return dtypes[0] if dtypes else BOOLEAN
    dtype = dtype_alone(max(numbers, key=lambda x: KINDS.index(kind_of(x))))
    return dtype_alone(0.0) if dtype.is_integer and dtype not in op.dtypes else dtype


def _check_spelling(op: Op, spelling: str, operands: Sequence[Value]) -> None:
    """Refuse NumPy's name for an op where NumPy would answer otherwise."""
    word = "" if spelling.strip().lower().startswith("stablehlo.") else normalised(spelling)
    if word == "divide" and operands[0].dtype.is_integer:
        raise ProgramError(
            "divide on integers would mislead: the op Div truncates and FloorDiv rounds down, "
            "and for NumPy's float64 quotient write the expression x / y"
        )
    if word == "floordivide" and not operands[0].dtype.is_integer:
        raise ProgramError(
            "floor_divide on floats would mislead: the op FloorDiv floors the rounded quotient, "
            "and ExactFloorDiv is NumPy's"
        )
    if word == "dot" and any(len(x.shape) > 2 for x in operands):
        raise ProgramError(
            "dot above rank 2 would mislead: the op MatMul multiplies batches of matrices, "
            "and for NumPy's dot write the expression dot(a, b)"
        )
