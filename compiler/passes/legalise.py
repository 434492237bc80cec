"""`tf` to `hlo`: each op becomes its definition, and the halves are widened to float32."""

from collections.abc import Sequence

from compiler.dtypes import HALF
from compiler.ir.rewrite import walk
from compiler.ir.tensor import cast
from compiler.ir.value import Value
from compiler.ops.table import OPS


def legalise(outputs: Sequence[Value]) -> tuple[Value, ...]:
    """Halves round only at an output, a Cast, or an op that works on their own bits."""
    carried: dict[Value, Value] = {}
    for value in walk(outputs):
        match value.op:
            case "input":
                result = value
            case "literal":
                result = value.attr
            case "carry":
                result = carried[value.args[0]]
            case name:
                op = OPS[name]
                operands = [
                    carried[x] if op.widens_halves else _rounded(carried[x], x) for x in value.args
                ]
                result = op.define(*operands, **dict(value.attr))
        carried[value] = cast(result, value.dtype.carrier)
    return tuple(_rounded(carried[output], output) for output in outputs)


def _rounded(wide: Value, original: Value) -> Value:
    if original.dtype in HALF and wide.op == "cast" and wide.args[0].dtype is original.dtype:
        return wide.args[0]
    return cast(wide, original.dtype)
