"""Operands rounded to bfloat16, for the products whose precision allows it.

They are held as their bits, in uint16. The rounding is an elementwise op on the tensor that an
operand is read from, so it joins the kernel that makes that tensor.
"""

from compiler.backends.cpu.matmul.groups import in_groups, lies_along_rows, only_moves, padded_to
from compiler.backends.cpu.vectors.emitter import FLUSHING
from compiler.codegen.products import repeats_elements
from compiler.dtypes import BFLOAT16, UINT16, UINT32
from compiler.ir.hlo.movement import Span, stored, swapped, take_span
from compiler.ir.hlo.tensor import is_zero, reshape
from compiler.ir.machine import bitcast, convert
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, combine, const, node

# The steps of the depth that one instruction multiplies.
PAIR = 2
# A tensor is rounded whole unless it is this many times as large as the part that is read.
_MOST_UNREAD = 8


def rounded(x: Value) -> Value:
    """The bits of the nearest bfloat16s. Padding is added afterwards, as it then copies less."""
    if x.op == "pad" and is_zero(x.args[2]) and x.args[1].op == "view":
        inside, moved, _ = x.args
        moved = node("view", UINT16, (rounded(moved.args[0]),), moved.attr, moved.shape)
        return node("pad", UINT16, (inside, moved, const(0, UINT16, x.shape)), None, x.shape)
    if x.op == "cast" and x.args[0].dtype is BFLOAT16:
        return bitcast(x.args[0], UINT16)
    return bitcast(combine("convert", BFLOAT16, (x,), FLUSHING), UINT16)


def in_pairs(a: Value) -> Value | None:
    """A left operand, rounded as early among its moves as leaves its pairs of steps side by side.

    It is None if only a copy of every window of an image would do, which costs more than it saves.
    """
    stages = [a]
    while only_moves(x := stages[-1]) and not surely_at_most(_MOST_UNREAD * a.size, x.args[0].size):
        stages.append(x.args[0])
    for source in reversed(stages):
        if source is not stages[-1] and repeats_elements(source):
            return None
        bits = rounded(source)
        if (
            found := in_groups(a, source, PAIR, stored(bits) if bits.op == "pad" else bits)
        ) is not None:
            return found
    depth = a.shape[-1]
    return stored(padded_to(rounded(reshape(a, (a.size // depth, depth))), 1, PAIR))


def as_words(b: Value, is_packable: bool) -> Value:
    """A right operand, with each pair of rows rounded and joined as one row of words."""
    last = len(b.shape) - 1
    if is_packable or not lies_along_rows(swapped(b)):
        return _joined(b, last - 1)
    # A transposition of whole words is quick, where picking out every other element is not.
    return swapped(stored(_joined(swapped(b), last)))


def _joined(x: Value, axis: int) -> Value:
    x = padded_to(x, axis, PAIR)
    spans = [Span(at, x.shape[axis] // PAIR, PAIR) for at in range(PAIR)]
    low, high = (convert(rounded(take_span(x, axis, span)), UINT32) for span in spans)
    return low | high << 16
