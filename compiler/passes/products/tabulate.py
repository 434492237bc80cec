"""A function from one byte to another becomes a table of its 256 results, made in a set-up.

Between two quantised layers, an activation dequantises a byte, does its math and quantises again:

    y = quantise(sigmoid(dequantise(x, s)), t)
    table = quantise(sigmoid(dequantise(0 ... 255, s)), t);  y = table[x]

The table is computed by the same operations, so no result changes.
"""

from collections.abc import Callable, Sequence

from compiler.dtypes import INT8, INT32, UINT8
from compiler.ir.hlo.movement import Span, iota, stored, take_span
from compiler.ir.hlo.tensor import cast, reshape
from compiler.ir.kinds import is_formula
from compiler.ir.rewrite import walk
from compiler.ir.value import Value, broadcast, combine, node
from compiler.passes.scalar.cost import instructions
from compiler.passes.setups import Constants

_ENTRIES = (256,)
# A function of fewer instructions than this is quicker to compute than to look up.
_LEAST_INSTRUCTIONS = 8


def tabulate(outputs: Sequence[Value], constants: Constants) -> Sequence[Value]:
    order = walk(outputs) if constants.positions else []
    # For each value that is a function of one tensor of bytes: that, and its longest chain of work.
    functions: dict[Value, tuple[Value, int]] = {}
    for value in order:
        if (found := _as_function(value, functions, constants)) is not None:
            functions[value] = found
        elif value.dtype in (INT8, UINT8) and value not in constants:
            functions[value] = value, 0
    if not functions:
        return outputs
    new: dict[Value, Value] = {}
    for value in order:
        source, work = functions.get(value, (value, 0))
        if value.dtype in (INT8, UINT8) and work >= _LEAST_INSTRUCTIONS:
            every_byte = cast(iota(_ENTRIES, 0, INT32), source.dtype)
            table = stored(applied_to(value, source, every_byte, _repeated))
            first = take_span(table, 0, Span(0, 1))
            # A kernel is given the table's first element, and finds the others from there.
            new[value] = combine("tabulated", value.dtype, (new[source], reshape(first, ())))
        else:
            new[value] = value.with_args(tuple([new[x] for x in value.args]))
    return [new[output] for output in outputs]


def _as_function(
    value: Value, functions: dict[Value, tuple[Value, int]], constants: Constants
) -> tuple[Value, int] | None:
    known = [functions[x] for x in value.args if x in functions]
    if not known or not is_formula(value.op):
        return None
    others = [x for x in value.args if x not in functions]
    if len({source for source, _ in known}) > 1 or not all(
        (number := _repeated(x)) is not None and number in constants for x in others
    ):
        return None
    return known[0][0], instructions(value) + max(work for _, work in known)


def _repeated(x: Value) -> Value | None:
    """The scalar that fills a tensor, if one does."""
    if x.op == "const":
        return reshape(x, ())
    return x.args[0] if x.op == "broadcast" and not x.args[0].shape else None


def applied_to(
    formula: Value, source: Value, other: Value, repeated: Callable[[Value], Value | None]
) -> Value:
    """An elementwise formula of `source`, for another tensor of any shape in its place.

    For each of its other operands, `repeated` gives what is broadcast to make that.
    """
    new = {source: other}
    for x in walk([formula], {source}, lambda y: y.args if repeated(y) is None else ()):
        if (small := repeated(x)) is None:
            new[x] = node(x.op, x.dtype, tuple([new[y] for y in x.args]), x.attr, other.shape)
        else:
            new[x] = broadcast(small, other.shape)
    return new[formula]
