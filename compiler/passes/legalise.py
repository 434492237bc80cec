"""`tf` to `hlo`: each op becomes its definition, and the halves are widened to float32.

Broadcasts become explicit. A half is rounded only at an output, a Cast, a product, or an op that
works on its own bits:

    Relu(AddV2(x, b)), in float16    ->    t = cast(x, float32) + broadcast(cast(b, float32))
                                           cast(max(t, 0), float16)
"""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence

from compiler.dtypes import BOOLEAN, HALF
from compiler.errors import Place
from compiler.ir.hlo.flow import bodies_of, results_of, with_bodies
from compiler.ir.hlo.movement import half_factor
from compiler.ir.hlo.tensor import cast
from compiler.ir.kinds import SLICING
from compiler.ir.rewrite import in_place_of, walk
from compiler.ir.value import Value, const, node
from compiler.ops.table import INTERNAL_OPS, OPS, Op
from compiler.passes.products.precision import Permission

# By an op's name, a backend's own definition of it. Where that gives None, the usual one holds.
Definitions = Mapping[str, Callable[..., Value | None]]


def legalise(
    outputs: Sequence[Value], permission: Permission | None = None, own: Definitions | None = None
) -> tuple[Value, ...]:
    """The outputs in `hlo`. `permission` marks inexact products, and `own` replaces definitions."""
    wide = unrounded(outputs, in_body=False, permission=permission, own=own)
    return in_place_of(outputs, tuple(map(_rounded, wide, outputs)))


def unrounded(
    outputs: Sequence[Value],
    in_body: bool,
    permission: Permission | None = None,
    own: Definitions | None = None,
) -> tuple[Value, ...]:
    """The outputs in `hlo`, with halves left as float32. In a body the inputs come so too."""
    widened: dict[Value, Value] = {}
    several: dict[Value, Sequence[Value]] = {}
    for value in walk(outputs):
        result: Value | Sequence[Value]
        match value.op:
            case "input" if in_body and value.dtype in HALF:
                result = node("input", value.dtype.carrier, (), value.attr, value.shape)
            case "input" | "count" | "table":
                result = value
            case "literal":
                result = value.attr
            case "implicit_cast":
                result = widened[value.args[0]]
            case "result":
                result = several[value.args[0]][value.attr]
            case "for" | "while" | "if":
                flow = node(value.op, BOOLEAN, tuple(widened[x] for x in value.args), value.attr)
                flow = with_bodies(flow, lambda body: unrounded(body, True, permission))
                result = results_of(flow, bodies_of(flow)[0])
            case "located":
                (inner,) = value.args
                operands = {widened[x] for x in inner.args}
                result = _located(widened[inner], operands, value.attr)
            case name if name in SLICING or name in ("check", "copy"):
                args = tuple(widened[x] for x in value.args)
                result = node(name, value.dtype.carrier, args, value.attr, value.shape)
            case name:
                op = OPS.get(name) or INTERNAL_OPS[name]
                args = tuple(_operand(op, widened[x], x) for x in value.args)
                special = own[name](*args, **dict(value.attr)) if own and name in own else None
                result = op.define(*args, **dict(value.attr)) if special is None else special
                if permission and op.rounds_operands and isinstance(result, Value):
                    result = permission.applied(value, args, result)
        if not isinstance(result, Value):
            several[value] = in_place_of(itertools.repeat(value), result)
            continue
        if 0 in result.shape:
            widened[value] = const(0, value.dtype.carrier, result.shape)
        else:
            widened[value] = cast(result, value.dtype.carrier)
        in_place_of([value], [widened[value]])
    return tuple(widened[output] for output in outputs)


def _located(result: Value, operands: Container[Value], place: Place) -> Value:
    """An op's definition, with checks that say where the op came from."""
    new: dict[Value, Value] = {}
    for x in walk([result], operands):
        attr = (
            x.attr._replace(place=place) if x.op == "check" and x.attr.place == Place() else x.attr
        )
        new[x] = node(x.op, x.dtype, tuple([new.get(y, y) for y in x.args]), attr, x.shape)
    return new.get(result, result)


def _operand(op: Op, wide: Value, original: Value) -> Value:
    if not op.widens_halves:
        return _rounded(wide, original)
    return (
        half_factor(wide, original.dtype) if op.rounds_operands and original.dtype in HALF else wide
    )


def _rounded(wide: Value, original: Value) -> Value:
    if original.dtype in HALF and wide.op == "cast" and wide.args[0].dtype is original.dtype:
        return wide.args[0]
    return cast(wide, original.dtype)
