"""`tf` to `hlo`: each op becomes its definition, and the halves are widened to float32."""

from collections.abc import Sequence

from compiler.dtypes import BOOLEAN, HALF
from compiler.ir.counted import results_of
from compiler.ir.rewrite import walk
from compiler.ir.tensor import HALF_FACTOR, cast, is_zero
from compiler.ir.value import Value, combine, const, node
from compiler.ops.table import OPS, Op


def legalise(outputs: Sequence[Value]) -> tuple[Value, ...]:
    """Halves round only at an output, a Cast, a product, or an op that works on their own bits."""
    wide = unrounded(outputs, in_loop=False)
    return tuple(_rounded(*pair) for pair in zip(wide, outputs, strict=True))


def unrounded(outputs: Sequence[Value], in_loop: bool) -> tuple[Value, ...]:
    """The outputs in `hlo`, with halves left as float32. In a loop the inputs come so too."""
    carried: dict[Value, Value] = {}
    several: dict[Value, Sequence[Value]] = {}
    for value in walk(outputs):
        result: Value | Sequence[Value]
        match value.op:
            case "input" if in_loop and value.dtype in HALF:
                result = node("input", value.dtype.carrier, (), value.attr, value.shape)
            case "input" | "count" | "table":
                result = value
            case "literal":
                result = value.attr
            case "carry":
                result = carried[value.args[0]]
            case "result":
                result = several[value.args[0]][value.attr]
            case "for":
                operands = tuple(carried[x] for x in value.args)
                body = value.attr._replace(following=unrounded(value.attr.following, in_loop=True))
                result = results_of(node("for", BOOLEAN, operands, body), body.following)
            case name:
                op = OPS[name]
                result = op.define(
                    *(_operand(op, carried[x], x) for x in value.args), **dict(value.attr)
                )
        if not isinstance(result, Value):
            several[value] = result
        elif 0 in result.shape:
            carried[value] = const(0, value.dtype.carrier, result.shape)
        else:
            carried[value] = cast(result, value.dtype.carrier)
    return tuple(carried[output] for output in outputs)


def _operand(op: Op, wide: Value, original: Value) -> Value:
    if not op.widens_halves:
        return _rounded(wide, original)
    return _factor(wide, original) if op.rounds_operands and original.dtype in HALF else wide


def _factor(wide: Value, original: Value) -> Value:
    """Rounded before it is moved or padded, so that the product can load the half itself."""
    moves = []
    while wide.op in ("reshape", "view") or (wide.op == "pad" and is_zero(wide.args[2])):
        moves.append(wide)
        wide = wide.args[wide.op == "pad"]
    wide = combine("cast", wide.dtype, (_rounded(wide, original),), HALF_FACTOR)
    for move in reversed(moves):
        wide = move.with_args((move.args[0], wide, move.args[2]) if move.op == "pad" else (wide,))
    return wide


def _rounded(wide: Value, original: Value) -> Value:
    if original.dtype in HALF and wide.op == "cast" and wide.args[0].dtype is original.dtype:
        return wide.args[0]
    return cast(wide, original.dtype)
