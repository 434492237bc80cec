"""A product's left operand for the instructions that multiply several steps of the depth at once.

Each group of steps is read as one word, so its elements must lie side by side in memory.
"""

from compiler.codegen.function import Lanes
from compiler.ir.hlo.movement import Coordinate, pad, permute, swapped, view
from compiler.ir.hlo.tensor import reshape
from compiler.ir.index import Affine, Digits, Index, MisfitError, loops_for
from compiler.ir.rewrite import chain_end
from compiler.ir.sizes import round_up, surely_equal, surely_multiple
from compiler.ir.value import Value, const
from compiler.passes.fusion.space import Indexer, IterationSpace


def only_moves(x: Value) -> bool:
    """Whether each element of `x` is one of its operand's."""
    return x.op in ("reshape", "broadcast") or (x.op == "view" and not x.attr.padded)


def padded_to(x: Value, axis: int, multiple: int) -> Value:
    """`x` with zeros at the end of an axis, up to a multiple of this size."""
    if surely_multiple(x.shape[axis], multiple):
        return x
    extra = round_up(x.shape[axis], multiple) - x.shape[axis]
    return pad(x, [(0, extra * (at == axis)) for at in range(len(x.shape))], const(0, x.dtype))


def lies_along_rows(x: Value) -> bool:
    """Whether the neighbours along the last axis of `x` are neighbours in memory."""
    flat = _position(x, chain_end(x, only_moves))
    return flat is not None and any(
        isinstance(digits, Digits) and surely_equal(digits.low, 1) and surely_equal(stride, 1)
        for digits, stride in flat.terms
    )


def is_scattered(b: Value) -> bool:
    """Whether a matrix's neighbours in memory lie along neither axis, as in PyTorch's filters."""
    source = chain_end(b, only_moves)
    is_moved = source is not b and surely_equal(source.size, b.size)
    return is_moved and not lies_along_rows(b) and not lies_along_rows(swapped(b))


def in_groups(a: Value, source: Value, group: int, elements: Value) -> Value | None:
    """The matrices `a`, which only move `source`, as read from `elements` in its place.

    It is None unless the groups lie side by side there, as a convolution's channels do. The moves
    become a single view, so the groups stay together even if fusion has to store it.
    """
    depth = a.shape[-1]
    if not surely_multiple(depth, group):
        return None
    if (a.args[0] if a.op == "reshape" else a) is source or a is source:
        return reshape(elements, a.shape)
    if (flat := _position(a, source)) is None:
        return None
    strides = {x: stride for x, stride in flat.terms if isinstance(x, Digits)}
    loops = loops_for([1, depth, a.size, *(end for digits in strides for end in digits)])
    steps = [
        (axis, stride * (loop.low // digits.low))
        for axis, loop in enumerate(loops)
        for digits, stride in strides.items()
        if digits.covers(loop)
    ]
    run = loops[-1].extent
    is_adjacent = steps and steps[-1][0] == len(loops) - 1 and surely_equal(steps[-1][1], 1)
    # A run of one group would leave the kernel no loop along memory.
    if not (is_adjacent and surely_multiple(run, group) and run > group):
        return None
    shape, at = tuple(loop.extent for loop in loops), Coordinate(tuple(steps), flat.offset)
    return reshape(view(reshape(elements, (elements.size,)), shape, [at]), a.shape)


def _position(x: Value, source: Value) -> Affine | None:
    """Where each element of `x` lies in `source`, if that needs no division."""
    rows, depth = Digits(x.shape[-1], x.size), Digits(1, x.shape[-1])
    indexer = Indexer(IterationSpace("reduce", x.size, (depth,), (rows,)))
    index = Index.of([rows, depth])
    try:
        while x is not source:
            ((x, index),) = indexer.operands(x, index)
    except MisfitError:
        return None
    return index.flat


def in_panels(b: Value, lanes: Lanes, group: int) -> Value:
    """B as a panel for each strip of columns: [strips, steps, columns, group], zero-padded."""
    rank = len(b.shape) - 2
    b = padded_to(padded_to(b, rank, group), rank + 1, lanes.total)
    *batch, depth, columns = b.shape
    shape = (*batch, depth // group, group, columns // lanes.total, lanes.total)
    return permute(reshape(b, shape), [*range(rank), *(rank + at for at in (2, 0, 3, 1))])
