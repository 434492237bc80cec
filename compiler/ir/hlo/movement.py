"""The `hlo` ops that move elements. Each is an index rule, and copies nothing once it is fused."""

import functools
import itertools
import math
import operator
from collections.abc import Container, Sequence
from typing import NamedTuple

from compiler.dtypes import HALF, INT8, INT32, INT64, UINT8, UINT64, DType
from compiler.errors import OUT_OF_RANGE, Fault
from compiler.ir.hlo.tensor import CAST_FACTOR, HALF_FACTOR, cast, count, is_zero, reshape
from compiler.ir.machine import bitcast, convert, eq, maximum, minimum, select
from compiler.ir.rewrite import substitute
from compiler.ir.sizes import surely_at_most, surely_equal, surely_same
from compiler.ir.value import Value, broadcast, combine, const, is_shape, node
from compiler.request import Shape

# Each element of a concatenation tests every piece, so many are joined a few at a time.
_MOST_PIECES = 8


class Coordinate(NamedTuple):
    """A position along an operand's axis: `start`, plus each of the result's times its step."""

    steps: tuple[tuple[int, int], ...]
    start: int = 0

    @classmethod
    def along(cls, axis: int, start: int = 0, step: int = 1) -> "Coordinate":
        return cls(((axis, step),), start)


class View(NamedTuple):
    """The attribute of a `view`. If it is `padded`, some positions lie outside the operand."""

    coordinates: tuple[Coordinate, ...]
    padded: bool = False


def view(x: Value, shape: Shape, coordinates: Sequence[Coordinate], padded: bool = False) -> Value:
    """A tensor of `shape` that reads `x` at these coordinates, one for each axis of `x`."""
    if 0 in shape:
        return const(0, x.dtype, shape)
    if x.op == "const":
        return node("const", x.dtype, (), x.attr, shape)
    if x.size == 1:
        return broadcast(reshape(x, ()), shape)
    if all(at == Coordinate.along(i) for i, at in enumerate(coordinates)) and is_shape(x, shape):
        return x
    return node("view", x.dtype, (x,), View(tuple(coordinates), padded), shape)


def permute(x: Value, order: Sequence[int]) -> Value:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return view(x, shape, [Coordinate.along(order.index(axis)) for axis in range(len(order))])


def inverse_order(order: Sequence[int]) -> Shape:
    """The order of axes that undoes a permutation by `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def swapped(x: Value) -> Value:
    """`x` with its last two axes exchanged."""
    return x.args[0] if is_swapped(x) else permute(x, _swapping(len(x.shape)))


def is_swapped(x: Value) -> bool:
    order = _swapping(len(x.shape))
    return (
        x.op == "view"
        and len(x.shape) >= 2
        and x.attr.coordinates == tuple(map(Coordinate.along, order))
        and x.shape == tuple(x.args[0].shape[axis] for axis in order)
    )


def _swapping(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


class Span(NamedTuple):
    """`length` positions along one axis, `step` apart."""

    start: int
    length: int
    step: int = 1


def take_spans(x: Value, spans: Sequence[Span]) -> Value:
    coordinates = [Coordinate.along(axis, at.start, at.step) for axis, at in enumerate(spans)]
    return view(x, tuple(span.length for span in spans), coordinates)


def take_span(x: Value, axis: int, span: Span) -> Value:
    return take_spans(x, [span if i == axis else Span(0, n) for i, n in enumerate(x.shape)])


def reverse(x: Value, axes: Sequence[int]) -> Value:
    spans = [Span(n - 1, n, -1) if i in axes else Span(0, n) for i, n in enumerate(x.shape)]
    return take_spans(x, spans)


def index_dtype(size: int) -> DType:
    """A signed type that holds the difference of any two positions on an axis of this size."""
    return INT32 if size < 2**30 else INT64


def iota(shape: Shape, axis: int, dtype: DType | None = None) -> Value:
    """The positions along an axis, in a shape that broadcasts to `shape`."""
    size = shape[axis]
    dtype = dtype or index_dtype(size)
    line = (size, *[1] * (len(shape) - axis - 1))
    return const(0, dtype, line) if size <= 1 else reshape(node("iota", dtype, shape=(size,)), line)


def place(x: Value, starts: Sequence[int], steps: Sequence[int], background: Value) -> Value:
    """`background` with `x` laid over it from `starts`, at positive `steps`. It may overhang."""
    shape = background.shape
    if x.size == 0 or background.size == 0:
        return background
    tests, coordinates, positions = [], [], list[int | Value]()
    for axis, (size, start, step) in enumerate(zip(x.shape, starts, steps, strict=True)):
        is_spread = step != 1 and size != 1
        reach = (size - 1) * step + 1
        dtype = index_dtype(shape[axis] + reach + abs(start))
        distance = bitcast(iota(shape, axis, dtype) - count(start, dtype), dtype.unsigned)
        if not (surely_at_most(start, 0) and surely_at_most(shape[axis], start + reach)):
            tests.append(distance < count(reach, dtype.unsigned))
        if is_spread:
            tests.append(eq(distance % int(step), 0))
        coordinates.append(Coordinate.along(axis, 0 if is_spread else -start))
        positions.append(distance / int(step) if is_spread else axis)
    spread = [isinstance(position, Value) for position in positions]
    sizes = tuple(x.shape[i] if spread[i] else shape[i] for i in range(len(shape)))
    moved = view(x, sizes, coordinates, padded=bool(tests))
    moved = gather(moved, positions, shape) if any(spread) else moved
    if not tests:
        return moved
    is_uniform = background.op == "const" or (
        background.op == "broadcast" and background.args[0].size == 1
    )
    inside = functools.reduce(operator.and_, tests)
    return combine("pad" if is_uniform else "select", x.dtype, (inside, moved, background))


def pad(x: Value, paddings: Sequence[tuple[int, int]], fill: Value) -> Value:
    """`fill`, a scalar, before and after each axis. Negative padding crops."""
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, paddings, strict=True))
    return place(x, [before for before, _ in paddings], [1] * len(shape), broadcast(fill, shape))


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    shape, dtype = list(pieces[0].shape), pieces[0].dtype
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    pieces = [piece for piece in pieces if piece.size]
    if len(pieces) > _MOST_PIECES:
        parts = [pieces[at : at + _MOST_PIECES] for at in range(0, len(pieces), _MOST_PIECES)]
        return concatenate([stored(concatenate(part, axis)) for part in parts], axis)
    if len(pieces) <= 1:
        return pieces[0] if pieces else const(0, dtype, tuple(shape))
    rank = range(len(shape))
    whole = view(pieces[0], tuple(shape), [Coordinate.along(i) for i in rank], padded=True)
    starts = itertools.accumulate(piece.shape[axis] for piece in pieces)
    for piece, start in zip(pieces[1:], starts, strict=False):
        coordinates = [Coordinate.along(i, -start if i == axis else 0) for i in rank]
        positions = iota(tuple(shape), axis)
        moved = view(piece, tuple(shape), coordinates, padded=True)
        whole = select(positions < count(start, positions.dtype), whole, moved)
    return whole


def columns_of(x: Value) -> list[Value]:
    """Each slice of length 1 along the last axis. If `x` was joined from such, they are those."""
    axis, shape = len(x.shape) - 1, (*x.shape[:-1], 1)

    def piece(moved: Value) -> Value:
        if moved.op == "const":
            return reshape(moved, shape)
        inner = moved.args[0] if moved.op in ("view", "broadcast") else moved
        return reshape(inner, shape) if surely_equal(inner.size, math.prod(shape)) else moved

    rest, pieces = x, list[Value]()
    while rest.op == "select":
        rest, moved = rest.args[1:]
        pieces.insert(0, piece(moved))
    pieces.insert(0, piece(rest))
    if all(surely_same(one.shape, shape) for one in pieces) and concatenate(pieces, axis) is x:
        return pieces
    return [take_span(x, axis, Span(at, 1)) for at in range(x.shape[axis])]


def narrowed(x: Value, dtypes: Container[DType]) -> Value | None:
    """`x` in one of these dtypes, if it is only a tensor of that dtype, widened and moved."""
    moves = []
    while x.op in ("reshape", "broadcast", "view", "pad"):
        moves.append(x)
        x = x.args[x.op == "pad"]
    if (narrow := _unwidened(x, dtypes)) is None:
        return None
    for move in reversed(moves):
        args: tuple[Value, ...] = (narrow,)
        if move.op == "pad":
            if (fill := narrowed(move.args[2], (narrow.dtype,))) is None:
                return None
            args = (move.args[0], narrow, fill)
        narrow = node(move.op, narrow.dtype, args, move.attr, move.shape)
    return narrow


def half_factor(x: Value, half: DType) -> Value:
    """A float32 operand of a product, rounded to a half.

    It is rounded before it is moved or padded, so that the product's kernel loads the half.
    """
    moves = []
    while x.op in ("reshape", "broadcast", "view") or (x.op == "pad" and is_zero(x.args[2])):
        moves.append(x)
        x = x.args[x.op == "pad"]
    is_widened = x.op == "cast" and x.args[0].dtype is half
    role = CAST_FACTOR if is_widened and x.args[0].op == "cast" else HALF_FACTOR
    x = combine("cast", x.dtype, (x.args[0] if is_widened else cast(x, half),), role)
    for move in reversed(moves):
        x = move.with_args((move.args[0], x, move.args[2]) if move.op == "pad" else (x,))
    return x


def _unwidened(x: Value, dtypes: Container[DType]) -> Value | None:
    if x.op == "const" and x.dtype.is_integer:
        fitting = [d for d in (UINT8, INT8) if d in dtypes and d.min <= x.number <= d.max]
        return const(x.number, fitting[0], x.shape) if fitting else None
    return x.args[0] if x.op == "cast" and x.args[0].dtype in dtypes else None


def stored(x: Value, label: int | None = None) -> Value:
    """`x` in a buffer of its own. Copies with different labels have different buffers."""
    return combine("copy", x.dtype, (x,), label)


def is_dense(x: Value) -> bool:
    """Whether it is a tensor in row-major order, at most reshaped or widened from a half."""
    while x.op == "reshape" or (x.op == "cast" and x.args[0].dtype in HALF):
        x = x.args[0]
    return x.op not in ("view", "broadcast", "pad", "const")


def stored_unless_dense(x: Value) -> Value:
    """`x` in row-major order, for a kernel that indexes its buffer. A half is stored as one."""
    if is_dense(x):
        return x
    half = narrowed(x, HALF)
    return stored(x) if half is None else cast(stored(half), x.dtype)


def stored_within(x: Value, part: Value) -> Value:
    """`x`, computed from a stored copy of one of the values that it needs."""
    return substitute([x], {part: stored(part)})[0]


def gather(x: Value, positions: Sequence[int | Value], shape: Shape) -> Value:
    """Elements of `x` at positions that may be computed.

    For each axis of `x`, `positions` has the result's axis that it follows, or a tensor of
    positions that broadcasts to `shape`. A position that is out of range gives some element of the
    axis.
    """
    if math.prod(shape) == 0 or x.size == 0:
        return const(0, x.dtype, shape)
    tensors = [broadcast(at, shape) for at in positions if isinstance(at, Value)]
    axes = tuple(None if isinstance(at, Value) else at for at in positions)
    return node("gather", x.dtype, (x, *tensors), axes, shape)


def wrapped(indices: Value, size: int) -> tuple[Value, Value]:
    """Positions on an axis, counting negative ones from its end, and which are out of range."""
    wide = _widened(indices, size)
    if indices.dtype.kind == "signed":
        wide = select(wide < 0, wide + count(size, wide.dtype), wide)
    return wide, bitcast(wide, wide.dtype.unsigned) >= count(size, wide.dtype.unsigned)


def check(x: Value, is_wrong: Value, fault: Fault = OUT_OF_RANGE) -> Value:
    """`x`, with a test: computing an element where `is_wrong` is true sets the status word."""
    return combine("check", x.dtype, (x, is_wrong), fault)


def clamped(indices: Value, size: int) -> Value:
    wide = _widened(indices, size)
    return minimum(maximum(wide, 0), count(size - 1, wide.dtype))


def _widened(indices: Value, size: int) -> Value:
    fits = indices.dtype.max <= INT32.max and index_dtype(size) is INT32
    return convert(indices, INT32 if fits else UINT64 if indices.dtype is UINT64 else INT64)
