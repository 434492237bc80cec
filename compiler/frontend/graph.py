"""The `tf` stage: a script, checked against its operands, as a typed graph of TF ops."""

import contextlib
import functools
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, COMPLEX128, FLOAT64, INT64, UINT64, DType, names, parse_dtype
from compiler.errors import ProgramError
from compiler.frontend.builder import Builder, carry
from compiler.frontend.expression.literals import Untyped, fold
from compiler.frontend.expression.parser import parse
from compiler.frontend.expression.script import Call, Literal, Name, Script, op_script
from compiler.frontend.names import find_op
from compiler.frontend.operands import CONSTANTS, Input, bind
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.value import Value, node
from compiler.ops.table import OPS, Op
from compiler.plan import Tensor
from compiler.request import Limits, NumberKind, Program, Request, Shape

# An unranked kernel is lowered for this shape, and its code holds no trace of it.
STAND_IN_SHAPE = (1024,)

_KINDS: tuple[NumberKind, ...] = ("int", "float", "complex")


class Graph(NamedTuple):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Value, ...]
    ranked: bool

    def shape_of(self, tensor: Tensor) -> Shape:
        return STAND_IN_SHAPE if tensor.shape is None else tensor.shape


@functools.lru_cache(maxsize=256)
def script_of(program: Program, limits: Limits) -> Script:
    return op_script(program) if program.expr is None else parse(program.expr, limits)


def build_graph(request: Request, limits: Limits) -> Graph:
    if request.program.op and all(x.dtype for x in request.operands):
        op = find_op(request.program.op)
        if not op.inputs or (
            request.operands and (op.variadic or op.indices or op.name == "Split")
        ):
            return _typed_op(op, request, limits)
    script = script_of(request.program, limits)
    inputs = bind(script, request, limits)
    ranked = all(operand.shape is not None for operand in inputs)
    if not ranked and any(operand.shape for operand in inputs):
        missing = next(operand.name for operand in inputs if operand.shape is None)
        raise ProgramError(
            f"operand {missing} has no shape: give every operand one, "
            "or none for the unranked kernel"
        )
    outputs = _Typer(request, inputs, limits, ranked).outputs(script)
    if not ranked and any(output.shape == () for output in outputs):
        raise ProgramError("each output of an unranked kernel must depend on a tensor: give shapes")
    return _store_numbers(inputs, outputs, ranked)


def _typed_op(op: Op, request: Request, limits: Limits) -> Graph:
    """An op whose operands do not share a dtype, or are not counted, or with several results."""
    builder, attrs = Builder(limits), {name: value for name, value, _ in request.program.attrs}
    inputs = tuple(
        Tensor(parse_dtype(x.dtype or ""), x.shape or (), f"input{position}")
        for position, x in enumerate(request.operands)
    )
    values = [builder.input(i, x.dtype, x.shape or ()) for i, x in enumerate(inputs)]
    return Graph(inputs, builder.call_all(op.name, *values, **attrs), ranked=True)


def _store_numbers(inputs: list[Input], outputs: list[Value], ranked: bool) -> Graph:
    """Choose each bare number's storage type, now that all its uses are known."""
    uses = [value for value in walk(outputs) if value.op == "number"]
    tensors = []
    for position, operand in enumerate(inputs):
        used_as = tuple(dict.fromkeys(use.dtype.carrier for use in uses if use.attr == position))
        dtype = operand.dtype or _storage(used_as, Untyped(operand.number or "float"))
        tensors.append(Tensor(dtype, operand.shape, operand.name, used_as))

    def read(value: Value) -> Value | None:
        if value.op != "number":
            return None
        return carry(node("input", tensors[value.attr].dtype, (), value.attr), value.dtype)

    return Graph(tuple(tensors), rewrite(outputs, read) if uses else tuple(outputs), ranked)


def _storage(used_as: tuple[DType, ...], number: Untyped) -> DType:
    if len(used_as) <= 1:
        return used_as[0] if used_as else number.widest
    if any(dtype.is_integer for dtype in used_as):
        return UINT64 if UINT64 in used_as else INT64
    return COMPLEX128 if number.kind == "complex" else FLOAT64


class _Typer:
    def __init__(self, request: Request, inputs: list[Input], limits: Limits, ranked: bool) -> None:
        self.builder = Builder(limits)
        self.ranked = ranked
        self.is_expression = request.program.expr is not None
        default = None if request.dtype is None else parse_dtype(request.dtype)
        self.named: dict[str, Value | Untyped] = {
            name: Untyped.literal(number) for name, number in CONSTANTS.items()
        }
        for position, (name, dtype, shape, number) in enumerate(inputs):
            if dtype is None:
                self.named[name] = Untyped(number or "float", position=position, default=default)
            else:
                shape = STAND_IN_SHAPE if shape is None else shape
                self.named[name] = node("input", dtype, (), position, shape)

    def outputs(self, script: Script) -> list[Value]:
        values: list[Value | Untyped] = []
        for step in script.steps:
            match step:
                case Literal(bool() as truth):
                    values.append(Untyped.literal(truth).typed(BOOLEAN))
                case Literal(number):
                    values.append(Untyped.literal(number))
                case Name(name):
                    values.append(self.named[name])
                case Call():
                    try:
                        values.append(self._call(step, [values[index] for index in step.operands]))
                    except ProgramError as error:
                        raise type(error)(error.cause, *step.position) from None
        results = [values[index] for index in script.outputs]
        return [x if isinstance(x, Value) else x.typed(x.dtype_alone) for x in results]

    def _call(self, call: Call, operands: list[Value | Untyped]) -> Value | Untyped:
        if not (self.ranked or call.op.elementwise):
            raise ProgramError(
                f"{call.op.name} needs shapes: only elementwise kernels are unranked"
            )
        numbers = [x for x in operands if isinstance(x, Untyped)]
        if (
            len(numbers) == len(operands)
            and (result := self._on_numbers(call, numbers)) is not None
        ):
            return result
        match call.symbol, operands:
            case "**", [Value() as x, Untyped(number=2 | 3 | 4 as exponent)]:
                self._check_accepts(call, x.dtype)
                times = call._replace(op=OPS["Mul"])
                square = self._apply(times, [x, x], x.dtype)
                if exponent == 2:
                    return square
                return self._apply(times, [square, x if exponent == 3 else square], x.dtype)
        return self._apply(call, operands, self._common_dtype(call, operands))

    def _on_numbers(self, call: Call, numbers: list[Untyped]) -> Value | Untyped | None:
        """A call with no typed operand. It is computed wide, and stays untyped if it can."""
        op = call.op
        if any(isinstance(value, DType) for _, value in call.attrs):
            beyond_int64 = isinstance(numbers[0].number, int) and numbers[0].number > INT64.max
            return self._apply(call, [*numbers], UINT64 if beyond_int64 else numbers[0].widest)
        if not (self.is_expression and op.elementwise and op.widens_halves) or op.conditions:
            return None
        if folded := fold(op.name, numbers):
            return folded
        kind = max((x.kind for x in numbers), key=_KINDS.index)
        wide = COMPLEX128 if kind == "complex" else FLOAT64
        as_integer = None
        if wide not in op.dtypes:
            as_integer = self._apply(call, [*numbers], INT64 if kind != "complex" else wide)
            as_float = carry(as_integer, FLOAT64)
        else:
            as_float = self._apply(call, [*numbers], wide)
            with contextlib.suppress(ProgramError):
                as_integer = self._apply(call, [*numbers], INT64)
        if as_float.dtype is BOOLEAN:
            return as_integer if kind == "int" and as_integer is not None else as_float
        if as_float.dtype.kind == "complex":
            kind = "complex"
        elif kind == "complex" or as_integer is None:
            kind = "float"
        default = next((x.default for x in numbers if x.default), None)
        return Untyped(kind, as_float=as_float, as_integer=as_integer, default=default)

    def _common_dtype(self, call: Call, operands: list[Value | Untyped]) -> DType:
        op = call.op
        free = [(i, x) for i, x in enumerate(operands) if i not in op.conditions | op.indices]
        typed = [(i, x.dtype) for i, x in free if isinstance(x, Value)]
        for index, dtype in typed:
            if dtype is not typed[0][1]:
                first = typed[0][1]
                if _rank(dtype) > _rank(first):
                    index, first = typed[0][0], dtype
                fix = f'cast({call.texts[index]}, to="{first}")' if self.is_expression else "Cast"
                raise ProgramError(
                    f"{op.name} was given {typed[0][1]} and {dtype}, and dtypes never mix "
                    f"by themselves: convert one with {fix}"
                )
        if typed or not free:
            return typed[0][1] if typed else BOOLEAN
        numbers = [x for _, x in free if isinstance(x, Untyped)]
        widest = max(numbers, key=lambda x: (x.default is not None, _KINDS.index(x.kind)))
        if widest.kind == "int" and widest.dtype_alone not in op.dtypes:
            widest = widest._replace(kind="float")
        return widest.dtype_alone

    def _check_accepts(self, call: Call, dtype: DType) -> None:
        if call.symbol == "/" and dtype.is_integer:
            raise ProgramError(f"/ is for floats: use // on {dtype}, or cast to a float first")
        if dtype not in call.op.dtypes:
            hint = "; for a power write **" if call.symbol == "^" else ""
            raise ProgramError(
                f"{call.op.name} does not take {dtype}; it takes {names(call.op.dtypes)}{hint}"
            )

    def _apply(self, call: Call, operands: list[Value | Untyped], dtype: DType) -> Value:
        op = call.op
        if operands:
            self._check_accepts(call, dtype)
        args = tuple(
            x if isinstance(x, Value) else x.typed(BOOLEAN if index in op.conditions else dtype)
            for index, x in enumerate(operands)
        )
        return self.builder.apply(op, args, call.attrs)[0]


def _rank(dtype: DType) -> tuple[int, int]:
    """Orders dtypes by how much they hold, to suggest the cast that loses least."""
    return ("bool", "unsigned", "signed", "float", "complex").index(dtype.kind), dtype.bits
