"""The `hlo` ops whose elements depend on those before them: scans, sorts and scatters.

`passes/ordering.py` turns each into the launches that a target needs. What is only a matter of
keys and gathers, such as a stable order or a binary search, is composed here.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from compiler.dtypes import INT32, UINT16, UINT32, UINT64
from compiler.ir.hlo.movement import gather, index_dtype, iota
from compiler.ir.hlo.tensor import Combiner, count, reshape
from compiler.ir.machine import bitcast, convert, select
from compiler.ir.sizes import ceil_div, round_up, surely_at_most
from compiler.ir.value import Value, broadcast, const, node
from compiler.request import Shape

# How a scatter's update meets the element that is there.
# With "append" the positions are flags, and each flagged update goes after the one before it.
Update = Literal["replace", "add", "mul", "max", "min", "append"]


class Scan(NamedTuple):
    combiner: Combiner
    axis: int


class Scatter(NamedTuple):
    update: Update
    # Whether the tensor is given as one element, which fills it.
    is_filled: bool = False


class Scheduled(NamedTuple):
    """The attribute of an ordering op that is one launch, over the shape of its last operand.

    scan(*starts, *terms): in each of `splits` ranges of the axis, the running results from the
    start at the range's first place.
    sort(keys): each run of the target's length along the last axis, sorted.
    merge(run, keys): each pair of sorted runs along the last axis, merged.
    scatter(tensor, rows, positions, updates): as in `hlo`, with a position for each element.
    To "append", its tensor has where each range of `rows` updates starts in the result.
    fold(terms, step, first, end, start): the start, updated by each of terms[first:end:step].
    """

    # What the kernel's code depends on.
    rule: Combiner | Scatter | None
    axis: int | None
    splits: int = 1
    # How many of the first operands are scalars or whole buffers, which the schedule indexes.
    whole: int = 0


def stored_around(anchor: Value) -> tuple[Value, ...]:
    """The values that a scheduled op reads or writes in no fixed order, and which cannot fuse."""
    if anchor.op == "scatter":
        return (anchor,) if anchor.attr.rule.is_filled else (anchor, anchor.args[0])
    return tuple(x for x in anchor.args[: anchor.attr.whole] if x.op != "count")


def scan(x: Value, combiner: Combiner, axis: int) -> Value:
    """Each element combined with all that come before it on the axis."""
    if x.size == 0 or x.shape[axis] == 1:
        return x
    return node("scan", x.dtype, (x,), Scan(combiner, axis), x.shape)


def compact(x: Value, mask: Value) -> Value:
    """A vector's elements where the mask is true, in order. The rest of it is unspecified."""
    if x.size in (0, 1):
        return x
    return node("compact", x.dtype, (broadcast(mask, x.shape), x), None, x.shape)


def range_length(length: int, splits: int) -> int:
    """The number of terms in each range of a split scan but the last. They fill whole vectors."""
    return round_up(ceil_div(length, splits), 16)


def sort(keys: Value) -> Value:
    """Unsigned integers, ascending along the last axis."""
    if keys.size == 0 or keys.shape[-1] == 1:
        return keys
    words = convert(keys, UINT16) if keys.dtype.bits < 16 else keys
    return convert(node("sort", words.dtype, (words,), None, keys.shape), keys.dtype)


def sorting_order(keys: Value) -> Value:
    """The positions that sort unsigned integers along the last axis; equal ones keep their order.

    A key and its position are sorted as one word. A key that is too wide for that is sorted a few
    bits at a time, from the lowest up.
    """
    if keys.size == 0:
        return const(0, INT32, keys.shape)
    length, last = keys.shape[-1], len(keys.shape) - 1
    positions = order = broadcast(iota(keys.shape, last), keys.shape)
    if keys.dtype.bits < 32 and surely_at_most(length, 1 << 32 - keys.dtype.bits):
        word, low_bits = UINT32, 32 - keys.dtype.bits
    else:
        word, low_bits = UINT64, 32 if length <= 2**32 else 40
    for shift in range(0, keys.dtype.bits, word.bits - low_bits):
        digits = take(keys, order) >> shift if shift else keys
        ranked = sort(convert(digits, word) << low_bits | convert(positions, word))
        moves = convert(ranked & (1 << low_bits) - 1, positions.dtype)
        order = take(order, moves) if shift else moves
    return order


def take(x: Value, positions: Value) -> Value:
    """From each row of `x`, the elements at the positions in the same row."""
    return gather(x, [*range(len(x.shape) - 1), positions], positions.shape)


def partition_point(sequence: Value, shape: Shape, is_before: Callable[[Value], Value]) -> Value:
    """How many of a vector's elements pass a test that its first ones pass: a binary search.

    The test is given a tensor of `shape`, and there is a count for each of its elements.
    """
    dtype = index_dtype(sequence.size).unsigned
    found, length = const(0, dtype, shape), count(sequence.size, dtype)
    for bit in reversed(range(int(sequence.size.bit_length()))):
        last = found + ((1 << bit) - 1)
        passes = (last < length) & is_before(gather(sequence, [last], shape))
        found = select(passes, found + (1 << bit), found)
    return bitcast(found, dtype.signed)


def scatter(tensor: Value, positions: Value, updates: Value, update: Update) -> Value:
    """The tensor after each row of the matrix `updates` has been applied to one of its rows.

    `positions` has that row's number for each update, and one past the last row drops the update.
    The tensor is taken as a matrix whose rows are as long as the updates.
    """
    if updates.size == 0 or tensor.size == 0:
        return tensor
    columns = updates.shape[1]
    operands = (reshape(tensor, (tensor.size // columns, columns)), positions, updates)
    return node("scatter", tensor.dtype, operands, Scatter(update), tensor.shape)
